"""Proportions with intervals, and the cascade paper's metrics."""

from typing import Any

import numpy as np

RESAMPLES = 1000
_FEWEST_TO_RESAMPLE = 30
_Z_95 = 1.959964


def interval(resampled: np.ndarray) -> list[float]:
    """The middle 95%."""
    return np.quantile(resampled, (0.025, 0.975)).tolist()


def wilson_interval(share: float, total: int) -> list[float]:
    spread = _Z_95**2 / total
    half = _Z_95 * np.sqrt(share * (1 - share) / total + spread / (4 * total))
    return np.abs((share + spread / 2 + np.array([-half, half])) / (1 + spread)).round(9).tolist()


def share_interval(share: float, resampled: np.ndarray, *, drawn: int, nodules: int) -> list[float]:
    """For a share of the nodules. Resampling few scans or crops, or ones that all agree, gives too narrow an interval.

    It is then widened to Wilson's.
    """
    low, high = interval(resampled)
    if drawn >= _FEWEST_TO_RESAMPLE and low < high:
        return [low, high]
    wide = wilson_interval(share, nodules)
    return [min(low, wide[0]), max(high, wide[1])]


def proportion(successes: np.ndarray) -> dict[str, Any]:
    """With Wilson's 95% interval."""
    count, total = int(np.sum(successes)), len(successes)
    limits = wilson_interval(count / total, total) if total else None
    return {"count": count, "of": total, "share": count / total if total else None, "interval": limits}


def counted(part: dict[str, Any]) -> str:
    """A `proportion` in words."""
    return "{count} of {of} ({interval[0]:.2f} to {interval[1]:.2f})".format_map(part)


def area_under_roc(scores: np.ndarray, actual: np.ndarray) -> float:
    """The chance that a positive scores above a negative. A tie counts half."""
    return float(np.mean(np.sign(scores[actual, None] - scores[~actual])) + 1) / 2


def confusion(predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
    """True positives, false positives, false negatives and true negatives."""
    both, marked, wanted = (np.count_nonzero(mask) for mask in (predicted & actual, predicted, actual))
    return np.array([both, marked - both, wanted - both, actual.size - marked - wanted + both])


def rates(counts: np.ndarray) -> dict[str, float | None]:
    tp, fp, fn, tn = counts.tolist()
    fractions = {
        "accuracy": (tp + tn, tp + fp + fn + tn),
        "sensitivity": (tp, tp + fn),
        "specificity": (tn, tn + fp),
        "precision": (tp, tp + fp),
        "dice": (2 * tp, 2 * tp + fp + fn),
    }
    return {name: part / whole if whole else None for name, (part, whole) in fractions.items()}


def precision_recall(positives: np.ndarray, negatives: np.ndarray, total: int) -> dict[str, Any]:
    """From counts at each score, best first. `total` includes the positives that were never marked."""
    true, marked = np.cumsum(positives), np.cumsum(positives + negatives)
    precision, recall = true[marked > 0] / marked[marked > 0], true[marked > 0] / max(total, 1)
    area = float(np.diff(recall, prepend=0) @ precision)
    return {"precision": precision.round(4).tolist(), "recall": recall.round(4).tolist(), "area": area}
