"""The composite CPM: sensitivity from crops, at the false-positive rates of whole scans. It is not LUNA16's score."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from data_prep.volume import Volume
from nodule_cad.scoring.froc import RATES
from nodule_cad.scoring.statistics import RESAMPLES, share_interval

_MOST_CUT = 6


def cut_at_random(crop: Volume, rng: np.random.Generator) -> Volume:
    """Take up to 6 voxels off each face, so that the nodule is not in the middle."""
    cuts = rng.integers(0, _MOST_CUT + 1, (3, 2)).tolist()
    return crop.crop(tuple(slice(a, size - b) for (a, b), size in zip(cuts, crop.grid.shape, strict=True)))


def composite_cpm(crop_hits: np.ndarray, false_by_scan: Sequence[np.ndarray]) -> dict[str, Any]:
    """`crop_hits` has each crop's score, or -inf. The interval resamples both the crops and the scans."""
    rng, scans = np.random.default_rng(0), len(false_by_scan)
    resampled = [
        compute_sensitivities(
            rng.choice(crop_hits, len(crop_hits)), [false_by_scan[n] for n in rng.integers(scans, size=scans)], scans
        ).mean()
        for _ in range(RESAMPLES)
    ]
    shares = compute_sensitivities(crop_hits, false_by_scan, scans)
    return {
        "composite_cpm": float(shares.mean()),
        "interval": share_interval(shares.mean(), np.array(resampled), drawn=len(crop_hits), nodules=len(crop_hits)),
        "sensitivity": shares.tolist(),
        "crops": len(crop_hits),
        "scans": scans,
    }


def compute_sensitivities(
    nodule_scores: np.ndarray, false_positive_scores: Sequence[np.ndarray], scan_count: float
) -> np.ndarray:
    """Compute the sensitivity at each of `RATES`, without interpolation.

    Args:
        nodule_scores: The best score on each nodule, or -inf for a missed one, shape (N,).
        false_positive_scores: The scores of the false positives, one array for each volume.
        scan_count: The number of scans that the volumes count as.
    """
    ranked = np.append(np.sort(np.concatenate(false_positive_scores))[::-1], -np.inf)
    thresholds = ranked[np.minimum(np.floor(np.array(RATES) * scan_count).astype(int), len(ranked) - 1)]
    return (nodule_scores > thresholds[:, None]).mean(axis=1)
