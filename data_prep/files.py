"""Writing files so that a reader never sees half of one."""

import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from data_prep.errors import InputError

PARTIAL_PREFIX = ".partial-"
PRIVATE_FOLDER = ".nodule-cad"  # In an output folder: what is not meant to be shared.


def is_partial(path: Path) -> bool:
    """Whether the name is that of a file that `atomic` has not finished."""
    return bool(re.fullmatch(rf"{re.escape(PARTIAL_PREFIX)}[0-9a-f]{{8}}(\..*)?", path.name))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and move the file written there into place on success."""
    temporary = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}{''.join(path.suffixes[-2:])}")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, allow_nan=False, default=str) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_json_object(path: Path) -> dict[str, Any]:
    """Empty if the file is not there, or holds something else."""
    try:
        content = read_json(path)
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def copy_file(source: Path, target: Path) -> None:
    with atomic(target) as temporary:
        shutil.copyfile(source, temporary)


def get_file_state(path: str | Path) -> list[int]:
    """Return the size, mtime and ctime of `path`, or an empty list if it cannot be accessed."""
    try:
        state = os.stat(path)
    except OSError:
        return []
    return [state.st_size, state.st_mtime_ns, state.st_ctime_ns]


def move_files(paths: Iterable[Path], target_directory: Path) -> None:
    """Move the existing `paths` into `target_directory`, except for those whose names are in use there."""
    for path in list(paths):
        if os.path.lexists(path) and not os.path.lexists(target_directory / path.name):
            target_directory.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target_directory / path.name)


def remove_empty_directory(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


def make_output_folder(folder: Path, named: Path | None = None) -> None:
    """Create the folder and prove that it takes files. A refusal speaks of `named`, if that is given."""
    probe = folder / f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:8]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe.write_bytes(b"0")
        probe.unlink()
    except OSError as error:
        raise InputError(
            f"Cannot write to {named or folder} ({error.strerror}). Choose another output folder."
        ) from error


def make_private_directory(output_directory: Path) -> Path:
    """Create `output_directory/.nodule-cad`, or restrict an existing one, and return its path.

    Other users lose all access. The group keeps its access only if it may write, as in a team's shared directory.
    """
    directory = output_directory / PRIVATE_FOLDER
    make_output_folder(directory, named=output_directory)
    mode = stat.S_IMODE(directory.stat().st_mode)
    with suppress(OSError):  # The directory belongs to another user, or the file system has no permission bits.
        directory.chmod(mode & ~(stat.S_IRWXO if mode & stat.S_IWGRP else stat.S_IRWXO | stat.S_IRWXG))
    return directory


def safe_name(text: str) -> str:
    """An id that is one plain folder name, and that no spreadsheet takes for a formula."""
    name = re.sub(r'[\x00-\x1f\x7f\ud800-\udfff/\\:*?"<>|]', "_", text.strip())
    name = re.sub(r"^[.=+\-@]|\.$", "_", name)
    return name.encode()[:180].decode(errors="ignore") or "_"
