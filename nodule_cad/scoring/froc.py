"""LUNA16's scoring rules, which differ from those of `monai.metrics.froc`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from data_prep.annotations.tables import Sphere
from nodule_cad.scoring.statistics import RESAMPLES, share_interval
from nodule_cad.store.results import MAX_MARKS

RATES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)


@dataclass(frozen=True, eq=False)
class ScanScore:
    """`hits` has each reference nodule's best score, or -inf. `false` indexes the marks, whose `scores` are given.

    A scan that was not `searched` misses its nodules, and does not count towards the false positives a scan.
    """

    hits: np.ndarray
    false: np.ndarray
    scores: np.ndarray
    marks: int
    on_excluded: int
    repeated: int
    searched: bool

    @property
    def false_scores(self) -> np.ndarray:
        return self.scores[self.false]


def score_scan(
    marks: np.ndarray, nodules: Sequence[Sphere], excluded: Sequence[Sphere] = (), *, searched: bool = True
) -> ScanScore:
    """`marks` are rows of x, y, z and score."""
    marks = np.reshape(marks, (-1, 4))
    scores = marks[:, 3]
    kept = scores > np.sort(scores)[-MAX_MARKS - 1] if len(marks) > MAX_MARKS else np.ones(len(marks), bool)
    on_nodule = _inside(marks, nodules) & kept
    left = kept & ~on_nodule.any(axis=0)
    on_excluded = left & _inside(marks, excluded).any(axis=0)
    return ScanScore(
        hits=np.where(on_nodule, scores, -np.inf).max(axis=1, initial=-np.inf),
        false=np.flatnonzero(left & ~on_excluded),
        scores=scores,
        marks=int(kept.sum()),
        on_excluded=int(on_excluded.sum()),
        repeated=int((on_nodule.sum(axis=1) - 1).clip(0).sum()),
        searched=searched,
    )


def _inside(marks: np.ndarray, spheres: Sequence[Sphere]) -> np.ndarray:
    centers = np.reshape([sphere.center_lps_mm for sphere in spheres], (-1, 1, 3))
    radii = np.reshape([sphere.diameter_mm / 2 for sphere in spheres], (-1, 1))
    return ((centers - marks[:, :3]) ** 2).sum(axis=-1) < radii**2


class Froc:
    """The curve over a list of scans, those without nodules or marks included."""

    def __init__(self, scans: Sequence[ScanScore]) -> None:
        self.scans = scans
        self.nodules = np.array([len(scan.hits) for scan in scans])
        self.searched = np.array([scan.searched for scan in scans])
        found = [scan.hits[np.isfinite(scan.hits)] for scan in scans]
        groups = [*found, *(scan.false_scores for scan in scans)]
        scores = np.concatenate(groups)
        order = np.argsort(-scores, kind="stable")
        self._owner = np.repeat(np.arange(len(groups)) % len(scans), list(map(len, groups)))[order]
        self._is_hit = (np.arange(len(scores)) < sum(map(len, found)))[order]
        self._ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
        self.thresholds = scores[order][self._ends]

    def curve(self, counts: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """False positives a scan and sensitivity, from 0 and then at each of `thresholds`. `counts` repeats scans."""
        counts = np.ones(len(self.scans), int) if counts is None else counts
        weights = counts[self._owner]
        hits = np.append(0, np.cumsum(weights * self._is_hit)[self._ends])
        false = np.append(0, np.cumsum(weights)[self._ends]) - hits
        return false / max(counts @ self.searched, 1), hits / max(counts @ self.nodules, 1)

    def resampled(self, rates: Sequence[float] | np.ndarray, seed: int = 0) -> np.ndarray:
        """The sensitivity at each rate, for each resample of the scans that holds a nodule."""
        count = len(self.scans)
        draws = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        return np.array([np.interp(rates, *self.curve(counts)) for counts in draws if counts @ self.nodules])

    def interval(self, sensitivity: float, resampled: np.ndarray) -> list[float]:
        return share_interval(sensitivity, resampled, drawn=(self.nodules > 0).sum(), nodules=self.nodules.sum())

    def summary(self) -> dict[str, Any]:
        sensitivity, resampled = np.interp(RATES, *self.curve()), self.resampled(RATES)
        found = int(self._is_hit.sum())
        return {
            "cpm": float(sensitivity.mean()),
            "cpm_interval": self.interval(sensitivity.mean(), resampled.mean(axis=1)),
            "false_positives_per_scan": list(RATES),
            "sensitivity": sensitivity.tolist(),
            "sensitivity_intervals": list(map(self.interval, sensitivity, resampled.T)),
            "true_positives": found,
            "false_positives": len(self._is_hit) - found,
            "false_negatives": int(self.nodules.sum()) - found,
            "scans": int(self.searched.sum()),
            "scans_not_searched": int((~self.searched).sum()),
            "nodules": int(self.nodules.sum()),
            "marks": sum(scan.marks for scan in self.scans),
            "marks_on_excluded": sum(scan.on_excluded for scan in self.scans),
            "repeated_hits": sum(scan.repeated for scan in self.scans),
        }


def describe(summary: Mapping[str, Any]) -> str:
    low, high = summary["cpm_interval"]
    rows = zip(RATES, summary["sensitivity"], summary["sensitivity_intervals"], strict=True)
    return "\n".join(
        (
            f"CPM {summary['cpm']:.3f} (95% interval {low:.3f} to {high:.3f}) on {summary['scans']} scans",
            "{true_positives} of {nodules} nodules hit, {false_positives} false positives".format_map(summary),
            "false positives a scan  sensitivity",
            *(f"{rate:>22g}  {value:.3f} ({a:.3f} to {b:.3f})" for rate, value, (a, b) in rows),
        )
    )
