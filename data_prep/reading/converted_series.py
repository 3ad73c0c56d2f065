"""A DICOM series saved as NIfTI for another program, with the header facts that warnings depend on."""

import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from data_prep.reading.scan import Scan
from data_prep.reading.volume_files import read_description
from data_prep.writing import write_nifti

_DESCRIPTION = re.compile(rb"nodule-cad series slice_mm=(\d+\.\d+) lossy=([01]) resampled=([01])")


class SeriesMetadata(NamedTuple):
    """`is_resampled` is true if the volume's slices do not correspond one to one to the series' images."""

    slice_mm: float
    is_lossy: bool
    is_resampled: bool


def write_converted_series(scan: Scan, image_count: int, path: Path) -> None:
    """Write `scan` as NIfTI. `image_count` counts the series' frames, including repeated and skipped ones."""
    is_resampled = image_count != scan.volume.grid.shape[0]
    description = f"nodule-cad series slice_mm={scan.slice_mm:.4f} lossy={scan.lossy:d} resampled={is_resampled:d}"
    write_nifti(scan.volume.numpy(), scan.volume.grid, path, description.encode())


def read_series_metadata(path: Path) -> SeriesMetadata | None:
    """Return None unless `write_converted_series` wrote the file."""
    match = _DESCRIPTION.search(read_description(path))
    return SeriesMetadata(float(match[1]), match[2] == b"1", match[3] == b"1") if match else None


def restore_series_metadata(scan: Scan, path: Path) -> Scan:
    metadata = read_series_metadata(path)
    return replace(scan, slice_mm=max(scan.slice_mm, metadata.slice_mm), lossy=metadata.is_lossy) if metadata else scan
