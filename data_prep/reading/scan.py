"""A scan as read, and the checks that every format shares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from isal import isal_zlib

from data_prep.errors import InputError
from data_prep.geometry import Grid
from data_prep.volume import AIR_HU, Volume

if TYPE_CHECKING:
    from pydicom import Dataset

MAX_VOXELS = 1 << 30
MAX_LITRES = 1000
SPACING_RANGE_MM = (0.05, 15.0)
DENSEST_HU = 3071


@dataclass(frozen=True, eq=False)
class DicomOrigin:
    """What results need of their DICOM source.

    For each slice: its header, its frame number in that file, the number that a viewer shows, and its true place.
    `all_headers` has one for each file, also for those whose slices were repeats.
    """

    headers: Sequence[Dataset]
    frame_numbers: Sequence[int]
    slice_numbers: Sequence[int]
    positions_lps_mm: np.ndarray
    all_headers: Sequence[Dataset]


@dataclass(frozen=True, eq=False)
class Scan:
    """A CT volume in Hounsfield units (int16), on the grid that it was stored on."""

    id: str
    volume: Volume
    slice_mm: float
    patient_id: str | None = None
    study_date: date | None = None
    dicom: DicomOrigin | None = None
    lossy: bool = False

    @cached_property
    def checksum(self) -> str:
        """Of its voxels and their places."""
        grid, hu = self.volume.grid, np.ascontiguousarray(self.volume.numpy())
        place = repr((grid.shape, (grid.kji_to_lps.round(2) + 0).tolist()))
        return f"{isal_zlib.crc32(hu.data):08x}{isal_zlib.crc32(place.encode()):08x}"


def check_size(shape: Sequence[int]) -> None:
    """Refuse from the header alone, before any voxel is allocated."""
    size = " x ".join(map(str, shape))
    if len(shape) > 3:
        raise InputError(f"it holds several volumes or channels ({size}). Save one 3D volume per file.")
    if len(shape) < 3 or min(shape) < 2:
        raise InputError("it is a single slice. Give the whole series or volume.")
    validate_voxel_count(shape)


def validate_voxel_count(shape: Sequence[int]) -> None:
    if math.prod(shape) > MAX_VOXELS:
        size = " x ".join(map(str, shape))
        raise InputError(f"it has {size} voxels, past the limit of {MAX_VOXELS:,}. Crop it to the chest.")


def check_grid(grid: Grid) -> None:
    remedy = "Export it again from the original DICOM."
    spacing = grid.spacing_kji_mm
    if not np.isfinite(grid.kji_to_lps).all() or grid.voxel_mm3 <= 0.5 * spacing.prod():
        raise InputError(f"its header has no usable geometry: the axes are missing or nearly parallel. {remedy}")
    low, high = SPACING_RANGE_MM
    if spacing.min() < low or spacing.max() > high:
        found = " x ".join(f"{step:.3g}" for step in spacing[::-1])
        raise InputError(f"its header has no usable geometry: voxels of {found} mm, not {low} to {high:g} mm. {remedy}")
    litres = np.ptp(grid.bounds_lps_mm, axis=0).prod() / 1e6
    if litres > MAX_LITRES:
        raise InputError(f"it spans {litres:,.0f} litres, past the limit of {MAX_LITRES:,}. Crop it to the chest.")


def check_not_placeholder(grid: Grid) -> None:
    """An array that was saved without its scan's geometry gets 1 mm voxels at the origin, such as from np.eye(4)."""
    lengths = np.sort(np.abs(grid.kji_to_lps[:3]), axis=1)
    if np.array_equal(lengths, [[0, 0, 0, 1]] * 3) and not grid.kji_to_lps[:3, 3].any():
        raise InputError(
            "its header has no usable geometry: 1 mm voxels at the origin are what an array gets when it is saved "
            "without any, so its sides and sizes are unknown. Save it with the scan's own affine."
        )


def as_hounsfield(values: np.ndarray) -> np.ndarray:
    """An int16 copy of a volume, made a slice at a time to spare memory."""
    hu = np.empty(values.shape, np.int16)
    for plane, out in zip(values, hu, strict=True):
        store_hounsfield(plane, out)
    return hu


def store_hounsfield(values: np.ndarray, out: np.ndarray) -> None:
    """Round into an int16 array. Padding of any value below air becomes air."""
    if values.dtype.kind == "f":
        if not np.isfinite(values).all():
            raise InputError("it holds NaN or infinite values. Export it again, with air as -1024.")
        values = np.rint(values)
    elif values.dtype.kind not in "iu":
        raise InputError(f"its voxels are {values.dtype}, not Hounsfield units. Export the original CT values.")
    elif values.dtype.kind == "u" or values.dtype.itemsize == 1:
        values = values.astype(np.int64)
    np.clip(values, AIR_HU, DENSEST_HU, out=out, casting="unsafe")
