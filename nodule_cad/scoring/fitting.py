"""Fitting a mode's probability curve and threshold to annotated data."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special

from data_prep.errors import InputError
from data_prep.training_set.cases import Case
from nodule_cad.detection.calibration import JUDGES, Calibration
from nodule_cad.detection.pipeline import Pipeline
from nodule_cad.scoring.trials import Trial

NODULES_A_SCAN = 1186 / 888  # LUNA16's, for data whose nodules come mostly from crops.
FALSE_POSITIVES_A_SCAN = 0.75  # Under the 1 that is promised, since a few scans give only a rough rate.
THRESHOLD_RANGE = (0.2, 0.5)
FEWEST_SCANS, FEWEST_NODULES = 5, 30  # To replace a calibration.
_PULL, _FOLDS = 1.0, 5


def logistic_fit(
    cues: np.ndarray,
    actual: np.ndarray,
    weights: np.ndarray,
    prior: np.ndarray,
    pull: ArrayLike,
    lowest: ArrayLike = -np.inf,
) -> np.ndarray:
    """The slopes, none under `lowest`, and then the bias. `pull` draws them to `prior`, which steadies a small fit."""

    def cost(values: np.ndarray) -> float:
        logits = cues @ values[:-1] + values[-1]
        return _weighted_loss(logits, actual, weights) + (pull * (values[:-1] - prior) ** 2).sum()

    bounds = optimize.Bounds(np.append(np.broadcast_to(lowest, len(prior)), -np.inf))
    return optimize.minimize(cost, np.append(prior, 0), bounds=bounds).x


def labelled_cues(trials: Sequence[Trial], names: Sequence[str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each judged mark's cues, whether it is a nodule, and its weight: crops stand in for the scans' nodules."""
    scans = sum(trial.is_searched_scan for trial in trials)
    true = [trial.judged[mark.probability] for trial in trials for mark in trial.hitting() if mark]
    false = [trial.judged[mark.probability] for trial in trials for mark in trial.false()]
    if not true or not scans:
        raise InputError(
            "Calibration needs whole scans, and nodules that the networks find. Add them to the dev split."
        )
    nodules = sum(len(trial.nodules) for trial in trials)
    weight = NODULES_A_SCAN * scans / nodules if any(trial.is_crop for trial in trials) else 1.0
    cues = np.array([[getattr(mark, name) for name in names] for mark in (*true, *false)])
    actual = np.arange(len(cues)) < len(true)
    return cues, actual, np.where(actual, weight, 1.0)


def fit_calibration(pipeline: Pipeline, trials: Sequence[Trial]) -> Calibration:
    """The threshold is the lowest in `THRESHOLD_RANGE` that keeps to `FALSE_POSITIVES_A_SCAN`."""
    judges = JUDGES[pipeline.mode]
    names, prior = (*judges, "size"), np.append(np.full(len(judges), 1 / len(judges)), 0)
    cues, actual, weights = labelled_cues(trials, names)
    *slopes, bias = (
        logistic_fit(cues, actual, weights, prior, _PULL * (prior + 0.1), lowest=prior / 5).round(3).tolist()
    )
    false = np.sort(special.expit(cues[~actual] @ slopes + bias))[::-1]
    allowed = int(FALSE_POSITIVES_A_SCAN * sum(trial.is_searched_scan for trial in trials))
    threshold = np.ceil(np.append(false, np.zeros(allowed + 1))[allowed] * 100) / 100
    fitted_to = {judge: pipeline.weights[judge] for judge in judges}
    return Calibration(
        dict(zip(names, slopes, strict=True)), bias, float(np.clip(threshold, *THRESHOLD_RANGE)), fitted_to
    )


def is_enough(cases: Sequence[Case]) -> bool:
    nodules = sum(1 if case.is_crop else len(case.nodules) for case in cases)
    return sum(not case.is_crop for case in cases) >= FEWEST_SCANS and nodules >= FEWEST_NODULES


def refit_is_better(pipeline: Pipeline, trials: Sequence[Trial]) -> bool:
    """Whether new fits predict the cases left out of them better than the pipeline's own calibration does."""
    assert pipeline.calibration is not None
    ordered, gain = sorted(trials, key=lambda trial: trial.is_searched_scan), 0.0
    for fold in range(_FOLDS):
        held_out, rest = ordered[fold::_FOLDS], [trial for n, trial in enumerate(ordered) if n % _FOLDS != fold]
        with suppress(InputError):  # A fold in which no nodule was found says nothing.
            gain += _log_loss(pipeline.calibration, held_out) - _log_loss(fit_calibration(pipeline, rest), held_out)
    return gain > 0


def _log_loss(calibration: Calibration, trials: Sequence[Trial]) -> float:
    cues, actual, weights = labelled_cues(trials, list(calibration.slopes))
    return _weighted_loss(cues @ list(calibration.slopes.values()) + calibration.bias, actual, weights)


def _weighted_loss(logits: np.ndarray, actual: np.ndarray, weights: np.ndarray) -> float:
    return float(-weights @ special.log_expit(np.where(actual, logits, -logits)))
