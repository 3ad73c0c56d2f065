"""The figures of a set of trials."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from data_prep.annotations.tables import Sphere
from nodule_cad.scoring.composite import composite_cpm
from nodule_cad.scoring.froc import Froc
from nodule_cad.scoring.statistics import confusion, precision_recall, proportion, rates
from nodule_cad.scoring.trials import Trial

GROUPS: dict[str, Callable[[Sphere], bool]] = {
    "all": lambda nodule: True,
    "under 6 mm": lambda nodule: nodule.diameter_mm < 6,
    "6 to under 10 mm": lambda nodule: 6 <= nodule.diameter_mm < 10,
    "10 mm or more": lambda nodule: nodule.diameter_mm >= 10,
    "solid": lambda nodule: nodule.texture is not None and nodule.texture >= 4.5,
    "subsolid": lambda nodule: nodule.texture is not None and nodule.texture <= 3,
}


def froc_of(trials: Sequence[Trial]) -> Froc | None:
    scans = [trial.score for trial in trials if not trial.is_crop]
    return Froc(scans) if any(len(scan.hits) for scan in scans) else None


def detection_figures(trials: Sequence[Trial], threshold: float) -> dict[str, Any]:
    crops, scans = ([trial for trial in trials if trial.is_crop == wanted] for wanted in (True, False))
    false = [trial.score.false_scores for trial in scans if trial.is_searched_scan]
    figures: dict[str, Any] = {"threshold": threshold, "refused": [t.refusal for t in trials if t.refusal]}
    if froc := froc_of(trials):
        figures["froc"] = froc.summary()
    if crops and false:
        figures["composite"] = composite_cpm(_hits(crops), false)
    for name, chosen in (("scans", scans), ("crops", crops)):
        if chosen:
            nodules, hits = [nodule for trial in chosen for nodule in trial.nodules], _hits(chosen)
            figures[name] = {
                "count": len(chosen),
                "marks_each": float(np.mean([len(trial.marks) for trial in chosen])),
                "marked_at_any_score": proportion(np.isfinite(hits)),
                "sensitivity": {
                    group: proportion(hits[np.array([belongs(nodule) for nodule in nodules], bool)] >= threshold)
                    for group, belongs in GROUPS.items()
                },
            }
    if false:
        figures["scans"]["false_positives"] = int((np.concatenate(false) >= threshold).sum())
        figures["per_candidate"] = _per_candidate(_hits(scans), np.concatenate(false), threshold)
    return figures


def _hits(trials: Sequence[Trial]) -> np.ndarray:
    return np.concatenate([trial.score.hits for trial in trials])


def _per_candidate(hits: np.ndarray, false: np.ndarray, threshold: float) -> dict[str, Any]:
    """The paper's metrics over the whole scans' marks. A false mark under the threshold is a true negative."""
    scores, actual = np.append(hits, false), np.arange(len(hits) + len(false)) < len(hits)
    marked = np.isfinite(scores)
    levels = np.unique(-scores[marked], return_inverse=True)[1]
    curve = precision_recall(np.bincount(levels, actual[marked]), np.bincount(levels, ~actual[marked]), len(hits))
    return {**rates(confusion(scores >= threshold, actual)), "precision_recall": curve}
