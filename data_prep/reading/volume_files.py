"""NIfTI, MetaImage and NRRD files."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

import nibabel as nib
import numpy as np
from isal import igzip

from data_prep.errors import InputError
from data_prep.geometry import Grid
from data_prep.reading.scan import check_grid, check_size, validate_voxel_count
from data_prep.reading.text_headers import METAIMAGE_SUFFIXES, MM_PER_UNIT, NRRD_SUFFIXES, TextHeader, no_geometry
from data_prep.reading.voxel_data import find_data_files, read_voxel_data

SUFFIXES = (".nii.gz", ".nii", *METAIMAGE_SUFFIXES, *NRRD_SUFFIXES)
SLICER_SEGMENTATION_SUFFIXES = (".seg.nrrd", ".seg.nhdr")
OUR_MASK = b"nodule-cad mask"
_FORMS_APART_MM = 1.0
_SCANNER_CODE = 1  # With this sform code, ITK ignores the qform, as nibabel always does.
_GZIP_MAGIC = b"\x1f\x8b"

Opened = tuple[Grid, Callable[[], np.ndarray]]  # The loader returns [channel, k, j, i].
ShapeValidator = Callable[[tuple[int, ...]], None]  # It takes the sizes of i, j, k and any further axes.


def volume_name(path: Path) -> str | None:
    """The file's name without its extension, or None if it is not a volume file."""
    return next((path.name[: -len(end)] for end in SUFFIXES if path.name.lower().endswith(end)), None)


def is_our_mask(path: Path) -> bool:
    return OUR_MASK in read_description(path)


def read_description(path: Path) -> bytes:
    """Return the `descrip` field of a gzip-compressed NIfTI-1 file, and no bytes for a file that is not gzip."""
    try:
        with igzip.open(path) as file:
            return bytes(file.read(348)[148:228])
    except Exception:  # Whatever is wrong with it is reported when it is read as a scan.
        return b""


def data_files(path: Path) -> list[Path]:
    """Return the existing files that hold the voxels of a detached header."""
    if not _has_text_header(path):
        return []
    return [data_file for data_file in find_data_files(TextHeader.read(path)) if os.path.isfile(data_file)]


def read_volume_file(path: Path) -> tuple[np.ndarray, Grid]:
    """The stored values, indexed [k, j, i], and their grid."""
    with _refusing_damage():
        grid, load = _open(path, _validate_scan_shape)
        check_grid(grid)
        return load()[0], grid


def read_grid(path: Path) -> Grid:
    with _refusing_damage():
        grid, _ = _open(path, _validate_scan_shape)
        check_grid(grid)
        return grid


def read_layered_file(path: Path) -> tuple[np.ndarray, Grid]:
    """Read a label file, which may have several layers or channels, or a single slice.

    Returns:
        The stored values, indexed [layer, k, j, i], and their grid, which is not validated.
    """
    with _refusing_damage():
        grid, load = _open(path, _validate_label_shape)
        return load(), grid


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError("the file, or the one that holds its voxels, is missing. Copy it again.") from error
    except Exception as error:  # The libraries raise many types for a damaged file.
        raise InputError("the file is truncated or corrupt. Copy or export it again.") from error


def _has_text_header(path: Path) -> bool:
    return path.suffix.lower() in (*METAIMAGE_SUFFIXES, *NRRD_SUFFIXES)


def _open(path: Path, validate_shape: ShapeValidator) -> Opened:
    return (_open_text_format if _has_text_header(path) else _open_nifti)(path, validate_shape)


def _validate_scan_shape(shape: tuple[int, ...]) -> None:
    check_size(shape[:3] if math.prod(shape[3:]) == 1 else shape)


def _validate_label_shape(shape: tuple[int, ...]) -> None:
    if len(shape) < 3:
        raise no_geometry("it is a 2D image, which has no slice position")
    validate_voxel_count(shape)


def _open_stream(path: Path) -> IO[bytes]:
    """Detect gzip by content, since a `.gz` suffix is often added or lost in transfer."""
    with path.open("rb") as file:
        is_gzip = file.read(2) == _GZIP_MAGIC
    return cast(IO[bytes], igzip.open(path)) if is_gzip else path.open("rb")


def _read_nifti_header(path: Path) -> nib.Nifti1Header:
    with _open_stream(path) as file:
        block = file.read(nib.Nifti2Header.sizeof_hdr)
    header_class = nib.Nifti2Header if nib.Nifti2Header.may_contain_header(block) else nib.Nifti1Header
    header = header_class(block[: header_class.sizeof_hdr], check=False)
    # The standard takes a smaller offset for the end of the header. nibabel would read the header as voxels.
    header["vox_offset"] = max(header["vox_offset"], header.single_vox_offset)
    if not np.isfinite(header["scl_inter"]):
        header["scl_inter"] = 0
    header.check_fix()
    return header


def _open_nifti(path: Path, validate_shape: ShapeValidator) -> Opened:
    header = _read_nifti_header(path)
    shape = header.get_data_shape()
    validate_shape(shape)

    def load() -> np.ndarray:
        with _open_stream(path) as file:
            values = np.asanyarray(nib.arrayproxy.ArrayProxy(file, header))
            while isinstance(file, igzip.IGzipFile) and file.read(1 << 20):  # The checksum is verified at the end.
                pass
        return values.reshape((*shape[:3], -1), order="F").T

    return _get_nifti_grid(header, shape[:3]), load


def _get_nifti_grid(header: nib.Nifti1Header, shape: tuple[int, ...]) -> Grid:
    """Use the sform or else the qform. A form whose code is set but whose fields were never filled in is ignored."""
    unit = str(nib.nifti1.unit_codes.label.get(int(header["xyzt_units"]) % 8, ""))
    to_mm = np.diag([*[MM_PER_UNIT.get(unit, 1.0)] * 3, 1])
    has_sform = header["sform_code"] and header.get_sform()[:3, :3].any()
    is_qform_blank = not any(header[name] for name in header if name.startswith(("quatern_", "qoffset_")))
    has_qform = header["qform_code"] and not (is_qform_blank and has_sform and header["sform_code"] == _SCANNER_CODE)
    affines = ([header.get_sform()] if has_sform else []) + ([header.get_qform()] if has_qform else [])
    grids = [Grid.from_nifti(shape, to_mm @ affine) for affine in affines]
    if not grids:
        raise no_geometry("neither sform nor qform is set")
    if len(grids) == 2:
        _check_forms_agree(*grids)
    return grids[0]


def _check_forms_agree(sform: Grid, qform: Grid) -> None:
    """Programs differ in which of the two they take. A qform cannot hold shear, so then only the origins can agree."""
    if np.linalg.det(sform.kji_to_lps) * np.linalg.det(qform.kji_to_lps) < 0:
        raise no_geometry("its sform and qform disagree on left and right")
    distances = np.linalg.norm(sform.corners_lps_mm - qform.corners_lps_mm, axis=1)
    apart_mm = distances[0] if sform.is_sheared else distances.max()
    if apart_mm > _FORMS_APART_MM:
        raise no_geometry(f"its sform and qform lie up to {apart_mm:.0f} mm apart")


def _open_text_format(path: Path, validate_shape: ShapeValidator) -> Opened:
    header = TextHeader.read(path)
    image_io = header.read_image_information()
    shape = tuple(image_io.GetDimensions(axis) for axis in range(image_io.GetNumberOfDimensions()))
    channel_count = image_io.GetNumberOfComponents()
    validate_shape(shape if channel_count == 1 or len(shape) < 3 else (*shape, channel_count))
    header.check_geometry_is_stated()
    to_mm = np.array(header.mm_per_unit())
    steps = [to_mm * image_io.GetDirection(axis)[:3] * image_io.GetSpacing(axis) for axis in (2, 1, 0)]
    origin = to_mm * [image_io.GetOrigin(axis) for axis in range(3)]

    def load() -> np.ndarray:
        values = read_voxel_data(header, header.get_dtype(image_io), channel_count * math.prod(shape))
        file_shape = (*shape[: header.channel_axis], channel_count, *shape[header.channel_axis :])
        values = np.moveaxis(values.reshape(file_shape, order="F"), header.channel_axis, -1)
        return values.reshape((*shape[:3], -1), order="F").T

    return Grid.from_steps(shape[2::-1], origin, steps), load
