"""The error for input that the user can put right."""

from collections.abc import Sequence


class InputError(ValueError):
    """A scan, table, option or checkpoint that cannot be used. The message gives the cause and the remedy."""


class Unavailable(InputError):
    """Something that may well work when it is tried again, such as fetching from an archive that is down."""


class MissingImagesError(InputError):
    """The images of a scan that an earlier run was given have been moved, deleted or replaced."""


class NoLungsError(InputError):
    """The images show no lungs, as in a head CT."""


def one_line(error: BaseException) -> str:
    """An error's message on one line, for tables and logs."""
    text = " ".join(str(error).split())
    return text if isinstance(error, InputError) else f"{type(error).__name__}: {text}"[:300]


def some(names: Sequence[str]) -> str:
    """The first few of a list, for a message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
