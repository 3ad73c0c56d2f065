"""Replacing or deleting only what nodule-cad wrote, and keeping two runs out of one folder."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data_prep.errors import InputError, some
from data_prep.files import PRIVATE_FOLDER, make_private_directory, read_json_object, write_json


@contextmanager
def locked(folder: Path, patience_seconds: float = 0) -> Iterator[None]:
    """Make the folder, and hold it against other runs. The system frees the lock if the process dies."""
    lock = FileLock(make_private_directory(folder) / "lock")
    try:
        lock.acquire(timeout=patience_seconds)
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait for it to end, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def staging(folder: Path, name: str) -> Iterator[Path]:
    """An empty, private place to write files in, from where they can be moved into `folder` at once."""
    place = folder / PRIVATE_FOLDER / "staging" / name
    shutil.rmtree(place, ignore_errors=True)
    place.mkdir(parents=True)
    try:
        yield place
    finally:
        shutil.rmtree(place, ignore_errors=True)


def refuse_in_the_way(paths: Sequence[Path], hint: str = "") -> None:
    if paths:
        raise InputError(
            f"{some(list(map(str, paths)))} would be replaced, but nodule-cad did not write it, or it was changed "
            f"since. Nothing was done. {hint or 'Move it away, or write to another place.'}"
        )


@dataclass(frozen=True)
class Ledger:
    """The private `record` of what was written into `folder`, with a checksum of each file.

    `recognizes` judges a file that the record does not list: one from version 0.1, or from a copy of the folder.
    """

    folder: Path
    record: Path
    recognizes: Callable[[Path], bool]

    @property
    def notes(self) -> dict[str, Any]:
        """What the last complete `replace` was given to keep."""
        return read_json_object(self.record).get("notes", {})

    def in_the_way(self, names: Iterable[str]) -> list[Path]:
        """Those of the named files that exist and are not ours."""
        stamps = self._stamps()
        present = (self.folder / name for name in names if os.path.lexists(self.folder / name))
        return [path for path in present if not self._is_ours(path, stamps.get(path.name))]

    def remove(self, names: Iterable[str]) -> None:
        """Delete those of the named files that are ours."""
        stamps, paths = self._stamps(), (self.folder / name for name in names)
        for path in [path for path in paths if self._is_ours(path, stamps.get(path.name))]:
            path.unlink()

    def replace(
        self, staged: Sequence[Path], outdated: Iterable[str] = (), notes: dict[str, Any] | None = None
    ) -> None:
        """Remove the `outdated` files that are ours, then move the staged ones in, in their order."""
        refuse_in_the_way(self.in_the_way(path.name for path in staged))
        old, new = self._stamps(), {path.name: [_stamp(path)] for path in staged}
        self.record.parent.mkdir(parents=True, exist_ok=True)
        self.folder.mkdir(exist_ok=True)
        # Until the end both versions of a file are listed, so that a killed run leaves nothing that looks foreign.
        replaced = {
            path.name: [_stamp(self.folder / path.name)] for path in staged if (self.folder / path.name).exists()
        }
        both = {name: replaced.get(name, []) + stamps for name, stamps in new.items()}
        write_json(self.record, {"files": old | both, "notes": {**(notes or {}), "unfinished": True}})
        self.remove(outdated)
        for path in staged:
            os.replace(path, self.folder / path.name)
        left = {name: stamps for name, stamps in old.items() if (self.folder / name).exists()}
        write_json(self.record, {"files": left | new, "notes": notes or {}})

    def _stamps(self) -> dict[str, list[dict[str, Any]]]:
        return read_json_object(self.record).get("files", {})

    def _is_ours(self, path: Path, stamps: list[dict[str, Any]] | None) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        if stamps is None:
            return self.recognizes(path)
        state = path.stat()
        untouched = any((state.st_size, state.st_mtime_ns) == (stamp["size"], stamp["time"]) for stamp in stamps)
        return untouched or not state.st_size or _stamp(path)["sha256"] in (stamp["sha256"] for stamp in stamps)


def ledger_of(folder: Path, job: str, recognizes: Callable[[Path], bool]) -> Ledger:
    """For the files that a job writes at the top of its output folder."""
    return Ledger(folder, folder / PRIVATE_FOLDER / f"{job}.json", recognizes)


@contextmanager
def replacing(folder: Path, job: str, names: Collection[str], recognizes: Callable[[Path], bool]) -> Iterator[Path]:
    """Lock the folder, and yield a place to write the named files in. They replace the earlier ones on success."""
    ledger = ledger_of(folder, job, recognizes)
    with locked(folder), staging(folder, job) as place:
        refuse_in_the_way(ledger.in_the_way(names))
        yield place
        ledger.replace(sorted(place.iterdir()), outdated=names)


def _stamp(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        checksum = hashlib.file_digest(file, "sha256").hexdigest()
    return {"size": path.stat().st_size, "time": path.stat().st_mtime_ns, "sha256": checksum}
