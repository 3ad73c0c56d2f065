"""A scan that has been found but not yet read."""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from data_prep.errors import InputError
from data_prep.files import get_file_state
from data_prep.geometry import Grid
from data_prep.reading.containers import File
from data_prep.reading.dicom_files import read_datasets
from data_prep.reading.dicom_series import Datasets, read_series, survey_series
from data_prep.reading.extent import Extent
from data_prep.reading.identity import Identity
from data_prep.reading.in_memory import scan_from_values
from data_prep.reading.scan import Scan
from data_prep.reading.volume_files import data_files, read_grid, read_volume_file
from data_prep.reading.voxel_checks import check_voxels


def short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Source:
    """A volume file, or the `files` of a DICOM series. `refusal` is set when reading it is known to be pointless."""

    id: str
    path: Path
    files: tuple[File, ...] = ()
    refusal: str | None = None
    named_by_uid: bool = False
    identity: Identity = field(default_factory=Identity)

    @property
    def is_dicom(self) -> bool:
        return bool(self.files)

    def datasets(self, *, pixels: bool) -> Datasets:
        return read_datasets(self.files, pixels=pixels)

    def read(self) -> Scan:
        """Read and check the scan. Raises `InputError` with the cause and the remedy."""
        if self.refusal:
            raise InputError(self.refusal)
        if not self.is_dicom:
            return scan_from_values(self.id, *read_volume_file(self.path))
        scan = read_series(self.id, self.datasets(pixels=True), len(self.files))
        check_voxels(scan.volume.numpy())
        return scan

    def survey(self) -> tuple[Grid, str | None]:
        """The grid and the patient id, from the headers alone."""
        if self.refusal:
            raise InputError(self.refusal)
        if not self.is_dicom:
            return read_grid(self.path), None
        stack, patient_id = survey_series(self.datasets(pixels=False), len(self.files))
        return stack.grid, patient_id

    def extent(self) -> Extent:
        if self.refusal or not self.is_dicom:
            return Extent.of_volume(self.survey()[0])
        stack, _ = survey_series(self.datasets(pixels=False), len(self.files))
        return Extent.of(stack.grid, stack.normal, stack.slice_mm)

    def address(self) -> dict[str, Any]:
        """Where to find it again."""
        return {"files": sorted({os.path.abspath(file.path) for file in self.files}) or [os.path.abspath(self.path)]}

    def get_file_states(self) -> dict[str, list[int]]:
        """Stat the first and the last file, as a cheap test for a later move or replacement. Empty if not on disk."""
        if not (paths := self.address().get("files")):
            return {}
        data_paths = [] if self.is_dicom or self.refusal else data_files(self.path)[-1:]
        return {os.path.abspath(path): get_file_state(path) for path in (paths[0], paths[-1], *data_paths)}

    def content_hash(self) -> str | None:
        """Tells a scan that has no UID from its namesakes, wherever it lies."""
        if self.named_by_uid:
            return None
        with self._paths()[-1].open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def fingerprint(self) -> str:
        """Changes whenever one of the scan's files does."""
        states = [(os.path.abspath(path), path.stat()) for path in self._paths()]
        return short_hash([(path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in states], self.refusal)

    def _paths(self) -> list[Path]:
        return sorted({file.path for file in self.files}) or [self.path, *data_files(self.path)]
