"""A scan that an earlier run was given, found again through the register."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from data_prep.errors import InputError, MissingImagesError, Unavailable
from data_prep.geometry import Grid
from data_prep.reading.discovery import discover, with_path_in_id
from data_prep.reading.extent import Extent
from data_prep.reading.scan import Scan
from data_prep.reading.sources import Source
from nodule_cad.store.register import Entry, Register

_REMEDY = "Restore them, or run 'nodule-cad detect' on their new path."
Value = TypeVar("Value")


@dataclass(frozen=True, kw_only=True)
class Remembered(Source):
    """Its files are not looked at until its images are needed."""

    entry: Entry
    register: Register = field(repr=False)

    @classmethod
    def of(cls, entry: Entry, register: Register) -> Remembered:
        known = (entry.id, Path(entry.path), (), entry.refusal, entry.named_by_uid, entry.identity)
        return cls(*known, entry=entry, register=register)

    def read(self) -> Scan:
        scan = self._access(lambda source: source.read())
        expected = self.register.get_checksum(self.entry) if self.entry.checksum is None else self.entry.checksum
        if expected and expected != scan.checksum:
            raise MissingImagesError(
                "its images are no longer those that were searched. Run 'nodule-cad detect' on it again."
            )
        return scan

    def survey(self) -> tuple[Grid, str | None]:
        return self._found.survey()

    def extent(self) -> Extent:
        return self._access(lambda source: source.extent())

    def content_hash(self) -> str | None:
        return None if self.named_by_uid else self._found.content_hash()

    def fingerprint(self) -> str:
        return self.entry.fingerprint

    def _access(self, operation: Callable[[Source], Value]) -> Value:
        """A PACS reports a deleted series with a plain `InputError`."""
        try:
            return operation(self._found)
        except InputError as error:
            if isinstance(error, Unavailable) or self.refusal or not self.register.is_in_pacs(self.entry):
                raise
            raise MissingImagesError(str(error)) from error

    @cached_property
    def _found(self) -> Source:
        if self.refusal:
            raise InputError(self.refusal)
        if "archive" in (address := self.register.kept("addresses", self.id)):
            from data_prep.reading.archive_series import ArchiveSeries

            return ArchiveSeries.at(address, self.id, self.path, self.register.folder)
        return rediscover_source(self.entry, self.register)


def rediscover_source(entry: Entry, register: Register) -> Source:
    """Read the headers of the files that were registered for `entry`, and return their source with its id.

    Raises:
        MissingImagesError: If a file is missing, or the files now hold another series.
    """
    paths = list(map(Path, register.kept("addresses", entry.id).get("files", ())))
    if not paths or not all(path.exists() for path in paths):
        raise MissingImagesError(f"its files are no longer where they were. {_REMEDY}")
    # The first slice is tried alone, because many entries may share the file names of one reused directory.
    for subset in (paths[:1], paths) if entry.named_by_uid and len(paths) > 1 else (paths,):
        sources = discover(*subset).sources  # A zip may hold several series.
        is_sole_unnamed = len(sources) == 1 and not (entry.named_by_uid or sources[0].named_by_uid)
        matches = [source for source in sources if is_sole_unnamed or has_base_id(entry.id, get_base_id(source))]
        if not matches:
            raise MissingImagesError(f"its files have changed. {_REMEDY}")
    return replace(matches[0], id=entry.id)


def get_base_id(source: Source) -> str:
    """Return the id of `source` without the suffix of `with_path_in_id`."""
    return source.id.removesuffix(with_path_in_id(replace(source, id="")).id)


def remove_path_suffix(scan_id: str) -> str:
    return re.sub("(-[0-9a-f]{8})$", "", scan_id)


def has_base_id(scan_id: str, base_id: str) -> bool:
    return base_id in (scan_id, remove_path_suffix(scan_id))
