"""Whether one scan can serve as another's prior."""

import numpy as np

from data_prep.errors import InputError
from data_prep.geometry import Grid
from data_prep.reading.dicom_values import is_uid, text
from data_prep.reading.identity import is_placeholder_date, validate_same_patient
from data_prep.reading.scan import Scan
from data_prep.volume import AIR_HU, Volume

_ROUNDING_HU = 2
_SLAB_SLICES = 8


def days_between(scan: Scan, prior: Scan) -> int:
    """Also refuses a pair that cannot be compared."""
    validate_same_patient(scan, prior)
    dates = {"scan_date": scan.study_date, "prior_date": prior.study_date}
    missing = [name for name, day in dates.items() if day is None or is_placeholder_date(day)]
    if missing or scan.study_date is None or prior.study_date is None:
        raise InputError(
            f"follow-up needs dates, and one is missing or a placeholder. Set {' and '.join(missing)}, as YYYY-MM-DD."
        )
    if prior.study_date >= scan.study_date:
        raise InputError("the prior is not dated before it. Swap the two, or set scan_date and prior_date.")
    check_other_images(scan, prior)
    return (scan.study_date - prior.study_date).days


def check_other_images(scan: Scan, prior: Scan) -> None:
    if _same_values(scan.volume, prior.volume) or _same_where_they_overlap(scan.volume, prior.volume):
        raise InputError("the prior has the same images, so every nodule would look stable. Give an earlier scan.")
    if (study := _study(scan)) and study == _study(prior):
        raise InputError("the prior is of the same study, whatever date it was given. Give an earlier scan.")


def _study(scan: Scan) -> tuple[str, str] | None:
    """With its date, since some anonymisers give all of a patient's studies one UID."""
    if scan.dicom is None:
        return None
    uid, day = (text(scan.dicom.headers[0], keyword) for keyword in ("StudyInstanceUID", "StudyDate"))
    return (uid, day) if is_uid(uid) else None


def _same_values(one: Volume, other: Volume) -> bool:
    """In whatever order the axes are stored, and wherever the headers put them."""
    if sorted(one.grid.shape) != sorted(other.grid.shape) or one.numpy().sum() != other.numpy().sum():
        return False
    ours, theirs = (np.sort(volume.numpy(), axis=None, kind="stable") for volume in (one, other))
    return np.array_equal(ours, theirs)


def _same_where_they_overlap(one: Volume, other: Volume) -> bool:
    """As when one was cropped from the other, or lacks some of its slices."""
    coarse, fine = sorted((one, other), key=lambda volume: -volume.grid.voxel_mm3)
    shared = coarse.crop(_inside(coarse.grid, fine.grid))
    if not shared.data.numel() or not (shared.data > AIR_HU).any():
        return False
    for start in range(0, len(shared.data), _SLAB_SLICES):
        slab = shared.crop((slice(start, start + _SLAB_SLICES), slice(None), slice(None)))
        if (fine.resample(slab.grid) - slab.data).abs().max() > _ROUNDING_HU:
            return False
    return True


def _inside(grid: Grid, other: Grid) -> tuple[slice, ...]:
    """The voxels of `grid` that lie between the other's first and last."""
    corners = grid.kji_from_lps(other.corners_lps_mm).round(2)
    starts = np.clip(np.ceil(corners.min(axis=0)), 0, grid.shape).astype(int)
    stops = np.clip(np.floor(corners.max(axis=0)) + 1, 0, grid.shape).astype(int)
    return tuple(map(slice, starts.tolist(), stops.tolist()))
