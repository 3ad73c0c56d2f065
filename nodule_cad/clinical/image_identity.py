"""Deciding from a stored checksum whether a scan contains the images that a correction was made on."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, combinations, product

import numpy as np
from isal import isal_zlib

from data_prep.geometry import Grid
from data_prep.reading.scan import Scan
from data_prep.volume import Volume

_SLICE_STRIDES = (1, 2, 3, 4)  # Missing slices may lie at the ends of a series, or be interleaved.
_POSITION_ERROR_MM = 1e-3


def contains_images(scan: Scan, checksum: str) -> bool:
    """Return whether `checksum` is the `Scan.checksum` of `scan`, or of an evenly spaced subset of its slices."""
    if checksum == scan.checksum:
        return True
    for indices in _find_slice_ranges(scan.volume.numpy(), voxel_crc=checksum[:8]):
        voxels = scan.volume.data[indices]
        for grid in _make_subset_grids(scan.volume.grid, indices, len(voxels)):
            if replace(scan, volume=Volume(voxels, grid)).checksum == checksum:
                return True
    return False


def _find_slice_ranges(hu: np.ndarray, voxel_crc: str) -> Iterator[slice]:
    """Yield the slice ranges whose CRC-32 is `voxel_crc`. A range's CRC follows from those of two prefixes."""
    slice_crcs = [isal_zlib.crc32(np.ascontiguousarray(plane).data) for plane in hu]
    slice_bytes = hu[0].nbytes
    for stride in _SLICE_STRIDES:
        for offset in range(stride):
            prefix_crcs = list(
                accumulate(
                    slice_crcs[offset::stride],
                    lambda prefix, crc: isal_zlib.crc32_combine(prefix, crc, slice_bytes),
                    initial=0,
                )
            )
            for start, stop in combinations(range(len(prefix_crcs)), 2):
                crc = isal_zlib.crc32_combine(prefix_crcs[start], prefix_crcs[stop], (stop - start) * slice_bytes)
                if f"{crc:08x}" == voxel_crc:
                    yield slice(offset + start * stride, offset + stop * stride, stride)


def _make_subset_grids(grid: Grid, indices: slice, slice_count: int) -> Iterator[Grid]:
    """Yield the grid of the selected slices, once for each way in which the checksum may have rounded its affine."""
    affine = grid.kji_to_lps.copy()
    affine[:3, 3] = grid.lps_from_kji([indices.start, 0, 0])
    affine[:3, 0] *= indices.step
    errors = (-_POSITION_ERROR_MM, _POSITION_ERROR_MM)
    roundings = [{np.round(value + error, 2) for error in errors} for value in affine.ravel()]
    for values in product(*roundings):
        yield replace(grid, shape=(slice_count, *grid.shape[1:]), kji_to_lps=np.reshape(values, (4, 4)))
