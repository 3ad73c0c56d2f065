"""Reporting the parts of a user's table that had no effect."""

import sys
from collections.abc import Iterable
from functools import cache

_MAX_RANGES = 20


@cache
def report_unused(message: str) -> None:
    """Print `message` to stderr once, because a command may read a table several times."""
    print(message, file=sys.stderr)


def format_lines(lines: Iterable[int]) -> str:
    """Format line numbers as ranges, such as `lines 2-4, 7`."""
    numbers = set(lines)
    starts = sorted(number for number in numbers if number - 1 not in numbers)
    ends = sorted(number for number in numbers if number + 1 not in numbers)
    ranges = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    suffix = f", ... ({len(numbers)} in all)" if len(ranges) > _MAX_RANGES else ""
    return f"{'line' if len(numbers) == 1 else 'lines'} {', '.join(ranges[:_MAX_RANGES])}{suffix}"
