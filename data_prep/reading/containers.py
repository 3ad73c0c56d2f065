"""Files on disk, and files inside a zip or a tar archive."""

from __future__ import annotations

import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

from data_prep.errors import InputError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


@dataclass(frozen=True, slots=True)
class File:
    """A file on disk, or the `member` of the archive at `path`."""

    path: Path
    member: zipfile.ZipInfo | tarfile.TarInfo | None = field(default=None, repr=False)

    @property
    def location(self) -> Path:
        if self.member is None:
            return self.path
        name = self.member.filename if isinstance(self.member, zipfile.ZipInfo) else self.member.name
        return self.path / name.lstrip("/")

    @property
    def size(self) -> int:
        """In bytes, once unpacked."""
        if self.member is None:
            return self.path.stat().st_size
        return self.member.file_size if isinstance(self.member, zipfile.ZipInfo) else self.member.size


def archive_name(path: Path) -> str | None:
    """The file's name without its extension, or None if it is not an archive."""
    return next((path.name[: -len(end)] for end in ARCHIVE_SUFFIXES if path.name.lower().endswith(end)), None)


class Opener(ExitStack):
    """Opens files as streams. Each archive stays open for as long as the context lasts.

    A compressed tar archive can only be read forwards, so open its members in their order.
    """

    def __init__(self) -> None:
        super().__init__()
        self._zips: dict[Path, zipfile.ZipFile] = {}
        self._tars: dict[Path, tarfile.TarFile] = {}

    def members(self, path: Path) -> Iterator[File]:
        """The files in an archive. Raises if the archive is damaged."""
        if path.suffix.lower() == ".zip":
            members = [member for member in self._zip(path).infolist() if not member.is_dir()]
            if any(member.flag_bits & 1 for member in members):
                raise InputError("the zip is encrypted. Unpack it first.")
            yield from (File(path, member) for member in members)
            return
        archive = self._tar(path)
        yield from (File(path, member) for member in archive if member.isfile())
        while archive.fileobj.read(1 << 20):  # The checksum is only verified at the very end.
            pass

    def open(self, file: File) -> IO[bytes]:
        if file.member is None:
            return file.path.open("rb")
        if isinstance(file.member, zipfile.ZipInfo):
            return self._zip(file.path).open(file.member)
        return cast(IO[bytes], self._tar(file.path).extractfile(file.member))

    def _zip(self, path: Path) -> zipfile.ZipFile:
        if path not in self._zips:
            self._zips[path] = self.enter_context(zipfile.ZipFile(path))
        return self._zips[path]

    def _tar(self, path: Path) -> tarfile.TarFile:
        if path not in self._tars:
            self._tars[path] = self.enter_context(tarfile.open(path))  # noqa: SIM115 (this stack closes it)
        return self._tars[path]
