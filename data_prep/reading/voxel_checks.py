"""What the voxels themselves show to be wrong with a scan, whatever its format and its header."""

import numpy as np

from data_prep.errors import InputError
from data_prep.volume import AIR_HU

_BLANK_HU = (0, -1000, AIR_HU)  # What zeroed bytes become under the usual rescale intercepts.
_PROJECTION_REPEATS = (0.12, 0.95)  # Plain CT has under 0. Above the range, slices are copies, not slabs.
_ZIGZAG = 1.15
_FEWEST_SLICES = 12  # To judge a pattern across slices.


def check_voxels(hu: np.ndarray) -> None:
    """`hu` is indexed as in the file: [slice, row, column]."""
    check_hounsfield(hu)
    _check_for_blanks(hu)
    if len(hu) >= _FEWEST_SLICES:
        triples = _sample_slices(hu)
        _check_for_projection(triples)
        _check_for_zigzag(triples)


def blank_slices(hu: np.ndarray) -> np.ndarray:
    """Whether each slice holds a single value, of a kind that stands for no data."""
    sample = hu[:, ::7, ::7]
    return (sample.min(axis=(1, 2)) == sample.max(axis=(1, 2))) & np.isin(sample[:, 0, 0], _BLANK_HU)


def check_hounsfield(hu: np.ndarray) -> None:
    """A chest has air, and something much denser. Rescaled, windowed and offset images lack one or the other."""
    step = max(1, round((hu.size / 500_000) ** (1 / 3)))
    sample = hu[::step, ::step, ::step]
    air = np.mean((sample > AIR_HU) & (sample < -400))
    if air < 0.005 or sample.max() < -400:
        raise InputError(
            f"its values ({sample.min()} to {sample.max()}) are not the Hounsfield units of a chest, which has air "
            "near -1000 and tissue near 0. Export the original CT values, with the rescale intercept applied."
        )


def _check_for_blanks(hu: np.ndarray) -> None:
    """A copy that broke off leaves zeros. Padding does too, but only at the ends, and at both alike."""
    blank = blank_slices(hu)
    filled = np.flatnonzero(~blank)
    if not len(filled):
        return
    first, last = filled[0], filled[-1]
    cut_off = hu[-1, 0, 0] == 0 and len(hu) - 1 - last > first + 2
    if cut_off or blank[first:last].any():
        raise InputError(
            f"it is truncated or corrupt: {blank.sum()} of its {len(hu)} slices are blank. Copy or export it again."
        )


def _sample_slices(hu: np.ndarray) -> np.ndarray:
    """Up to 24 sets of three slices in a row, as [set, slice, row, column], with about 64 of their rows."""
    starts = np.unique(np.linspace(0, len(hu) - 3, 24).astype(int))
    rows = hu[:, :: max(1, hu.shape[1] // 64)]
    return rows[starts[:, None] + np.arange(3)]


def _check_for_projection(triples: np.ndarray) -> None:
    """Overlapping slabs of a projection share their extreme, so a voxel often repeats exactly in the next slice."""
    repeats = []
    for first, second, _ in triples:
        tissue = first[:, 1:] > -900
        noisy = tissue & (first[:, 1:] != first[:, :-1])
        change = np.abs(second - first)[:, 1:][noisy]
        if 2 * len(change) > tissue.sum() and change.any():
            # In a smooth image the smallest change is as common as none. Take that share off.
            repeats.append(np.mean(change == 0) - np.mean(change == change[change > 0].min()))
    low, high = _PROJECTION_REPEATS
    if 2 * len(repeats) > len(triples) and low < np.median(repeats) < high:
        raise InputError(
            "it is a minimum or maximum intensity projection: its voxels repeat from slice to slice. "
            "Give the plain CT series."
        )


def _check_for_zigzag(triples: np.ndarray) -> None:
    """In one acquisition, a slice is more like the next than like the one after that."""
    to_next, to_second = (np.abs(triples[:, n] - triples[:, 0]).mean(axis=(1, 2)) for n in (1, 2))
    if np.mean(to_next > _ZIGZAG * to_second) > 0.5:
        raise InputError("its slices alternate between two acquisitions. Export one acquisition per series.")
