"""Reading a DICOM Segmentation object as label layers."""

from pathlib import Path

import numpy as np
import pydicom
from pydicom.uid import SegmentationStorage

from data_prep.errors import InputError
from data_prep.geometry import Grid
from data_prep.reading.dicom_frames import get_functional_group
from data_prep.reading.dicom_values import numbers, text, whole_number
from data_prep.reading.scan import validate_voxel_count


def read_referenced_series_uid(path: Path) -> str | None:
    """Return the UID of the series that a DICOM SEG segments, or None for any other file."""
    try:
        header = pydicom.dcmread(
            path, specific_tags=["SOPClassUID", "ReferencedSeriesSequence"], stop_before_pixels=True
        )
        if text(header, "SOPClassUID") == SegmentationStorage:
            return text(header.ReferencedSeriesSequence[0], "SeriesInstanceUID")
    except Exception:  # pydicom raises many types for a file that is not DICOM.
        pass
    return None


def read_dicom_seg(path: Path, scan_grid: Grid) -> tuple[np.ndarray, Grid, list[str]]:
    """Read a binary or fractional SEG whose frames lie on the scan's slices.

    Returns:
        A boolean layer for each segment, indexed [segment, k, j, i]; the layers' grid; and the segments' names.
    """
    try:
        return _stack_frames(pydicom.dcmread(path), scan_grid)
    except InputError:
        raise
    except Exception as error:  # pydicom and its decoders raise many types for a damaged file.
        raise InputError("the DICOM SEG is truncated or corrupt. Copy or export it again.") from error


def _stack_frames(seg: pydicom.Dataset, scan_grid: Grid) -> tuple[np.ndarray, Grid, list[str]]:
    frame_count = whole_number(seg, "NumberOfFrames") or 1
    validate_voxel_count((frame_count, seg.Rows, seg.Columns))
    threshold = (whole_number(seg, "MaximumFractionalValue") or 1) / 2
    frames = seg.pixel_array.reshape(frame_count, seg.Rows, seg.Columns) >= threshold
    cosines = np.reshape(numbers(get_functional_group(seg, 0, "PlaneOrientation"), "ImageOrientationPatient"), (2, 3))
    steps_ji_mm = (
        cosines[::-1] * np.array(numbers(get_functional_group(seg, 0, "PixelMeasures"), "PixelSpacing"))[:, None]
    )
    positions = [
        numbers(get_functional_group(seg, n, "PlanePosition"), "ImagePositionPatient") for n in range(frame_count)
    ]
    # A SEG omits empty frames, so the slice step is the scan's.
    steps = [scan_grid.kji_to_lps[:3, 0], *steps_ji_mm]
    first_frame_grid = Grid.from_steps(1, positions[0], steps)
    offsets_kji = first_frame_grid.kji_from_lps(positions)
    slice_indices = np.rint(offsets_kji[:, 0]).astype(int)
    if np.abs(offsets_kji - slice_indices[:, None] * [1, 0, 0]).max() > 0.25:
        raise InputError("the frames of the DICOM SEG do not lie on the scan's slices. Export it as NRRD or NIfTI.")
    segment_numbers = [int(segment.SegmentNumber) for segment in seg.SegmentSequence]
    shape = (len(segment_numbers), int(np.ptp(slice_indices)) + 1, seg.Rows, seg.Columns)
    validate_voxel_count(shape)
    layers = np.zeros(shape, bool)
    for index, frame in enumerate(frames):
        number = int(get_functional_group(seg, index, "SegmentIdentification").ReferencedSegmentNumber)
        layers[segment_numbers.index(number), slice_indices[index] - slice_indices.min()] |= frame
    grid = Grid.from_steps(shape[1:], first_frame_grid.lps_from_kji([slice_indices.min(), 0, 0]), steps)
    return layers, grid, [str(segment.get("SegmentLabel", "")) for segment in seg.SegmentSequence]
