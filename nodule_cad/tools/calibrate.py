"""Calibrating a folder of bundles on prepared data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from data_prep.training_set.cases import Case, load_cases
from nodule_cad.detection.calibration import JUDGES, Calibration, read_calibration, write_calibrations
from nodule_cad.engines.chain import Chain, pipeline_config
from nodule_cad.engines.training.model_cards import update_provenance_files
from nodule_cad.scoring.fitting import FEWEST_NODULES, FEWEST_SCANS, fit_calibration, is_enough, refit_is_better
from nodule_cad.scoring.trials import trials_of
from nodule_cad.store.layout import CALIBRATION, PIPELINE
from nodule_cad.store.networks import seen_by_pipeline


def recalibrate(bundles: Path, data: Path, *, every_mode: bool, device: str = "auto") -> dict[str, str]:
    """Each mode keeps its calibration unless the dev split gives a better one. Returns what became of each.

    Without `every_mode`, a mode is not looked at while its calibration is that of its present weights.
    """
    file = bundles / PIPELINE / CALIBRATION
    calibrations, outcomes = {mode: read_calibration(file, mode) for mode in JUDGES}, {}
    for mode, present in calibrations.items():
        chain = _chain(bundles, mode, device)
        pipeline = chain.pipeline
        weights = {judge: pipeline.weights[judge] for judge in JUDGES[mode]}
        if weights == present.fitted_to and not every_mode:
            outcomes[mode] = "kept, since its networks have not changed"
        elif not is_enough(cases := load_cases(data, "dev")):
            outcomes[mode] = (
                f"kept, since a new fit needs {FEWEST_SCANS} whole scans and {FEWEST_NODULES} nodules in dev"
            )
        else:
            _refuse_seen(bundles, cases, data)
            trials = list(trials_of(chain, cases))
            if refit_is_better(pipeline, trials):
                calibrations[mode], outcomes[mode] = fit_calibration(pipeline, trials), "fitted anew"
            else:
                calibrations[mode], outcomes[mode] = (
                    replace(present, fitted_to=weights),
                    "kept, since a new fit is no better",
                )
    if any(one != read_calibration(file, mode) for mode, one in calibrations.items()):
        write_calibrations(file, calibrations)
    return {mode: f"{outcomes[mode]}; threshold {one.threshold:g}" for mode, one in calibrations.items()}


def calibrate_afresh(bundles: Path, data: Path, fold: int, device: str = "auto") -> None:
    """Fit every mode on a fold's dev split alone. The shipped calibration has seen patients of every fold."""
    cases, file = load_cases(data, "dev", fold), bundles / PIPELINE / CALIBRATION
    _refuse_seen(bundles, cases, data)
    write_calibrations(file, {mode: Calibration.plain(mode) for mode in JUDGES})
    chains = {mode: _chain(bundles, mode, device) for mode in JUDGES}
    fitted = {mode: fit_calibration(chain.pipeline, list(trials_of(chain, cases))) for mode, chain in chains.items()}
    write_calibrations(file, fitted)
    update_provenance_files(bundles / PIPELINE, bundles)


def _chain(bundles: Path, mode: str, device: str) -> Chain:
    return Chain.of(pipeline_config(bundles, mode=mode, device=device))


def _refuse_seen(bundles: Path, cases: Sequence[Case], data: Path) -> None:
    seen_by_pipeline(bundles / PIPELINE).refuse_seen(cases, related=load_cases(data))
