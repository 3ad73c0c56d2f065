"""From one DICOM file to its frames: where each lies, and its Hounsfield units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pydicom import Dataset
from scipy import ndimage

from data_prep.errors import InputError
from data_prep.reading.containers import File
from data_prep.reading.dicom_derived import MATERIAL_MAP, is_hounsfield
from data_prep.reading.dicom_files import damaged, stored_values
from data_prep.reading.dicom_values import number, numbers, text, whole_number
from data_prep.reading.scan import DENSEST_HU, store_hounsfield
from data_prep.volume import AIR_HU

EXPORT_AGAIN = "Export the series again from the scanner or archive."
_FIRST_PIXEL_TAG = 0x7FE00000


@dataclass(frozen=True, eq=False)
class Frame:
    """`number` counts from 1 within its file. `steps_ji_mm` are the LPS vectors to the next row and the next column."""

    header: Dataset
    number: int
    acquisition: int | None
    instance: int | None
    position_lps_mm: np.ndarray
    steps_ji_mm: np.ndarray
    thickness_mm: float
    hu: np.ndarray


def shape_of(file: File, dataset: Dataset) -> tuple[int, int, int]:
    """Frames, rows and columns."""
    if not dataset.get("Rows") or not dataset.get("Columns"):
        raise damaged(file)
    return int(dataset.get("NumberOfFrames") or 1), dataset.Rows, dataset.Columns


def frames_of(file: File, dataset: Dataset, *, pixels: bool) -> Iterator[Frame]:
    """Without `pixels`, each frame's `hu` has the right shape and no content."""
    shape = shape_of(file, dataset)
    if dataset.get("SamplesPerPixel", 1) != 1 or dataset.get("BitsAllocated") == 8:
        raise InputError(f"its images are 8-bit or colour, not Hounsfield units. {EXPORT_AGAIN}")
    stored = stored_values(file, dataset, shape) if pixels else None
    header = Dataset({tag: element for tag, element in dataset.items() if tag < _FIRST_PIXEL_TAG})
    header.file_meta = dataset.file_meta
    for index in range(shape[0]):
        measures, content = (get_functional_group(dataset, index, name) for name in ("PixelMeasures", "FrameContent"))
        cosines = _geometry(
            get_functional_group(dataset, index, "PlaneOrientation"), "ImageOrientationPatient", 6
        ).reshape(2, 3)
        if np.abs(cosines @ cosines.T - np.eye(2)).max() > 0.01:
            raise no_geometry("ImageOrientationPatient is invalid")
        spacing = _geometry(measures, "PixelSpacing", 2)
        if spacing.min() <= 0:
            raise no_geometry("PixelSpacing is not positive")
        yield Frame(
            header=header,
            number=index + 1,
            acquisition=whole_number(content, "FrameAcquisitionNumber") or whole_number(dataset, "AcquisitionNumber"),
            instance=index + 1 if shape[0] > 1 else whole_number(dataset, "InstanceNumber"),
            position_lps_mm=_geometry(get_functional_group(dataset, index, "PlanePosition"), "ImagePositionPatient", 3),
            steps_ji_mm=cosines[::-1] * spacing[:, None],
            thickness_mm=number(measures, "SliceThickness") or 0.0,
            hu=np.broadcast_to(np.False_, shape[1:]) if stored is None else _hounsfield(stored[index], dataset, index),
        )


def no_geometry(cause: str) -> InputError:
    return InputError(f"its header has no usable geometry: {cause}. {EXPORT_AGAIN}")


def get_functional_group(dataset: Dataset, index: int, name: str) -> Dataset:
    """Where a frame's tags of this kind are: in a functional group for Enhanced CT, else at the top level."""
    if "SharedFunctionalGroupsSequence" in dataset or "PerFrameFunctionalGroupsSequence" in dataset:
        for sequence, item in (("PerFrameFunctionalGroupsSequence", index), ("SharedFunctionalGroupsSequence", 0)):
            groups = dataset.get(sequence) or ()
            if item < len(groups) and groups[item].get(f"{name}Sequence"):
                return groups[item].get(f"{name}Sequence")[0]
    return dataset


def _geometry(tags: Dataset, keyword: str, count: int) -> np.ndarray:
    values = np.array(numbers(tags, keyword))
    if keyword == "PixelSpacing" and len(values) == 1:  # Square pixels, as ITK reads them.
        values = values.repeat(2)
    if values.shape != (count,) or not np.isfinite(values).all():
        raise no_geometry(f"{keyword} is missing or invalid")
    return values


def validate_intercepts(frames: Sequence[Frame]) -> None:
    """Check that no frame lacks RescaleIntercept while others need one, which would offset only that frame."""
    rescales = [get_functional_group(frame.header, frame.number - 1, "PixelValueTransformation") for frame in frames]
    intercepts = {number(rescale, "RescaleIntercept") for rescale in rescales}
    if None in intercepts and any(intercepts):
        raise InputError(f"some of its slices have no RescaleIntercept, while others have one. {EXPORT_AGAIN}")


def _get_rescale_value(rescale: Dataset, keyword: str, default: float) -> float:
    """Return `default` for an absent tag. The voxel checks refuse the scan if that gives no Hounsfield units."""
    value = number(rescale, keyword) if text(rescale, keyword) else default
    if value is None:
        raise InputError(f"its {keyword} is not a number. {EXPORT_AGAIN}")
    return value


def _hounsfield(stored: np.ndarray, dataset: Dataset, index: int) -> np.ndarray:
    rescale = get_functional_group(dataset, index, "PixelValueTransformation")
    if not is_hounsfield(text(rescale, "RescaleType")):
        raise InputError(f"it is {MATERIAL_MAP}, not Hounsfield units. Give the study's plain CT series.")
    intercept = _get_rescale_value(rescale, "RescaleIntercept", default=0.0)
    slope = _get_rescale_value(rescale, "RescaleSlope", default=1.0)
    hu = np.empty(stored.shape, np.int16)
    if slope == 1 and intercept.is_integer():
        store_hounsfield(np.add(stored, int(intercept), dtype=np.int32), hu)
    else:
        store_hounsfield(stored * slope + intercept, hu)
    _clear_padding(hu, stored, dataset, slope, intercept)
    return hu


def _clear_padding(hu: np.ndarray, stored: np.ndarray, dataset: Dataset, slope: float, intercept: float) -> None:
    """Turn the declared padding into air."""
    declared = [whole_number(dataset, keyword) for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    ends = [_as_stored(value, dataset) for value in declared if value is not None]
    if not ends or max(end * slope + intercept for end in ends) <= AIR_HU:
        return
    padding = (stored >= min(ends)) & (stored <= max(ends))
    if min(end * slope + intercept for end in ends) <= DENSEST_HU:
        # Tissue has these values too, so only what reaches a corner of the image is padding.
        pieces, _ = ndimage.label(padding)
        corners = pieces[[0, 0, -1, -1], [0, -1, 0, -1]]
        padding = np.isin(pieces, corners[corners > 0])
    hu[padding] = AIR_HU


def _as_stored(value: int, dataset: Dataset) -> int:
    """Writers mix up signed and unsigned here, so 63536 and -2000 are the same 16 bits."""
    span = 1 << int(dataset.get("BitsStored") or 16)
    lowest = -span // 2 if dataset.get("PixelRepresentation") else 0
    return (value - lowest) % span + lowest
