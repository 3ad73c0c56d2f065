"""Reading a label file with its layers and segment names, and validating its geometry against its scan's."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_prep.annotations.dicom_seg import read_dicom_seg
from data_prep.errors import InputError
from data_prep.geometry import Grid
from data_prep.reading.text_headers import NRRD_SUFFIXES, TextHeader
from data_prep.reading.volume_files import read_layered_file, volume_name

SegmentKey = tuple[int, int]  # The layer index and the voxel value.
_LATTICE_TOLERANCE_VOXELS = 0.1


@dataclass(frozen=True, eq=False)
class LabelFile:
    """`layers` holds non-negative integers, indexed [layer, k, j, i]. `names` is empty unless the file has them."""

    layers: np.ndarray
    grid: Grid
    names: dict[SegmentKey, str]


def read_label_file(path: Path, scan_grid: Grid) -> LabelFile:
    """Read a label volume that covers its scan, or a part of it that lies on the scan's voxel lattice.

    A part gets a border of background, so that resampling never extends its edge values.
    """
    try:
        if volume_name(path) is None:
            values, grid, layer_names = read_dicom_seg(path, scan_grid)
        else:
            (values, grid), layer_names = read_layered_file(path), []
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    metadata = TextHeader.read(path).key_values if path.suffix.lower() in NRRD_SUFFIXES else {}
    is_slicer_file = any(key.startswith("Segment") for key in metadata)
    if is_slicer_file and grid.shape == (1, 1, 1):  # 3D Slicer's empty segmentation, whose geometry is arbitrary.
        return LabelFile(np.zeros((1, *scan_grid.shape), np.uint8), scan_grid, {})
    if any(
        metadata.get(f"Segmentation_{word}Representation") == "Fractional labelmap" for word in ("Master", "Source")
    ):
        values = values > 0
    layers = _convert_to_integers(values, path)
    if (
        len(layers) > 1
        and not (is_slicer_file or layer_names)
        and np.array_equal(layers[0] == 0, layers[1:].any(axis=0))
    ):
        layers = layers[1:]  # One-hot encoding, with the background in channel 0.
    if not _has_same_bounds(grid, scan_grid):
        if not _is_on_lattice(grid, scan_grid):
            raise InputError(
                f"{path} does not cover the same space as its scan, nor a part of the scan's voxel grid. "
                "Check that it belongs to this scan, and save it with the scan's geometry."
            )
        layers = np.pad(layers, [(0, 0), (1, 1), (1, 1), (1, 1)])
        grid = Grid.from_steps(layers.shape[1:], grid.lps_from_kji([-1, -1, -1]), grid.kji_to_lps[:3, :3].T)
    names = {(layer, 1): name for layer, name in enumerate(layer_names)} or _parse_segment_names(metadata, len(layers))
    return LabelFile(layers, grid, names)


def _convert_to_integers(values: np.ndarray, path: Path) -> np.ndarray:
    if values.dtype.kind not in "biuf" or (values.dtype.kind == "f" and not np.isfinite(values).all()):
        raise InputError(f"{path} holds colours, NaN or infinite values. Save it as integer labels.")
    values = np.rint(values) if values.dtype.kind == "f" else values
    dtype = np.min_scalar_type(max(int(values.max()), 0))
    return np.ascontiguousarray(values if values.dtype.kind in "bu" else values.clip(min=0), dtype)


def _parse_segment_names(metadata: dict[str, str], layer_count: int) -> dict[SegmentKey, str]:
    """Read 3D Slicer's `SegmentN_` fields. Before version 4.11, segment N was value 1 in layer N."""
    names = {}
    for key, name in metadata.items():
        if match := re.fullmatch(r"Segment(\d+)_Name", key):
            layer = metadata.get(f"Segment{match[1]}_Layer", match[1] if layer_count > 1 else "0")
            value = metadata.get(f"Segment{match[1]}_LabelValue", "1")
            if layer.isdecimal() and value.isdecimal():
                names[int(layer), int(value)] = name
    return names


def _has_same_bounds(grid: Grid, scan_grid: Grid) -> bool:
    return bool(np.abs(grid.bounds_lps_mm - scan_grid.bounds_lps_mm).max() <= scan_grid.spacing_kji_mm.max())


def _is_on_lattice(grid: Grid, scan_grid: Grid) -> bool:
    """Whether `grid` is a cropped, padded or oversampled copy of `scan_grid`.

    Two of the three axes must fit, because converters round the slice step and 3D Slicer can resample it.
    """
    if not np.isfinite(grid.kji_to_lps).all() or not grid.voxel_mm3:
        return False
    if sorted(grid.shape) == sorted(scan_grid.shape):  # A whole volume at another position has lost its origin.
        return False
    if not grid.kji_to_lps[:3, 3].any() and scan_grid.kji_to_lps[:3, 3].any():  # So has a crop at exactly (0, 0, 0).
        return False
    index_map = grid.index_map_to(scan_grid)
    fitting_axis_count = 0
    for steps, size in zip(index_map[:3, :3].T, grid.shape, strict=True):
        scan_axis = int(np.abs(steps).argmax())
        oversampling = max(round(1 / abs(steps[scan_axis])), 1)
        expected_steps = np.eye(3)[scan_axis] * np.sign(steps[scan_axis]) / oversampling
        # An oversampled grid shares either the scan's voxel centres or its voxel edges.
        offset = index_map[scan_axis, 3] * (1 if oversampling == 1 else 2 * oversampling)
        error_voxels = max(np.abs(steps - expected_steps).max() * size, abs(offset - round(offset)))
        fitting_axis_count += bool(error_voxels < _LATTICE_TOLERANCE_VOXELS)
    overlaps = all(scan_grid.crop(scan_grid.box_around(grid.bounds_lps_mm)).shape)
    return fitting_axis_count >= 2 and overlaps
