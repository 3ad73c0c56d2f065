"""LUNA16's ten-fold protocol: each subset is searched by networks that were trained without it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from data_prep.errors import InputError
from data_prep.files import write_json
from data_prep.ownership import refuse_in_the_way, replacing
from data_prep.training_set.cases import load_cases
from nodule_cad.engines.chain import Chain, pipeline_config
from nodule_cad.engines.evaluator import FIGURES, is_earlier_result
from nodule_cad.scoring.froc import Froc
from nodule_cad.scoring.plots import plot_froc
from nodule_cad.scoring.trials import trials_of
from nodule_cad.store.configs import build, read_config
from nodule_cad.store.layout import PARTS, PIPELINE, find_bundle, is_bundle
from nodule_cad.store.networks import seen_by_pipeline
from nodule_cad.tools.adopt import copy_bundles, install
from nodule_cad.tools.calibrate import calibrate_afresh
from nodule_cad.writers.tables import write_marks

# In this order, since the determiner learns from the other networks' mistakes.
EPOCHS = {"lung": 20, "candidate": 40, "detector": 120, "determiner": 40}
SCRATCH_RATE = 0.003


def cross_validate(
    data: Path, output: Path, *, start: Path | None, train: bool, settings: Mapping[str, Any], device: str = "auto"
) -> dict[str, Any]:
    """Trains from scratch, or from the bundles in `start`. Without `train`, it scores those bundles as they are."""
    cases = load_cases(data)
    folds = sorted({case.fold for case in cases if case.fold is not None})
    if not folds:
        raise InputError(f"{data} was not prepared from LUNA16's folders subset0 to subset9. Prepare it from those.")
    if start or not train:
        pipeline = find_bundle(PIPELINE, start)
        in_folds = [case for case in cases if case.fold is not None]
        seen_by_pipeline(pipeline).refuse_seen(in_folds, related=cases)
    with replacing(output, "cross-validate", (FIGURES, "candidates.csv", "froc.png"), is_earlier_result) as staged:
        bundles = dict.fromkeys(folds, start)
        if train:
            _check_fold_folders([output / f"fold{fold}" for fold in folds])
            for fold in folds:
                bundles[fold] = _trained(data, output / f"fold{fold}", fold, start, {**settings, "device": device})
        return _scored(data, bundles, device, staged)


def _check_fold_folders(folders: Sequence[Path]) -> None:
    copies = [folder / "bundles" for folder in folders if (folder / "bundles").exists()]
    refuse_in_the_way([copy for copy in copies if not is_bundle(copy / PARTS["lung"], PARTS["lung"])])


def _scored(data: Path, bundles_by_fold: Mapping[int, Path | None], device: str, output: Path) -> dict[str, Any]:
    marks, scores = {}, []
    for fold, bundles in bundles_by_fold.items():
        cases = load_cases(data, "test", fold)
        for case, trial in zip(cases, trials_of(Chain.of(pipeline_config(bundles, device=device)), cases), strict=True):
            marks[case.seriesuid] = trial.marks
            scores.append(trial.score)
    summary = {"folds": list(bundles_by_fold), **(froc := Froc(scores)).summary()}
    write_marks(output / "candidates.csv", marks)
    plot_froc(froc, output / "froc.png")
    write_json(output / FIGURES, summary)
    return summary


def _trained(data: Path, folder: Path, fold: int, start: Path | None, settings: Mapping[str, Any]) -> Path:
    bundles = copy_bundles(folder / "bundles", start)
    for part, epochs in EPOCHS.items():
        config = read_config(bundles / PARTS[part], "train.json")
        config |= {"dataset_dir": data, "output_dir": folder / part, "fold": fold, "epochs": epochs}
        config |= {**({} if start else {"from_scratch": True, "learning_rate": SCRATCH_RATE}), **settings}
        torch.manual_seed(config["seed"])
        build(config, "train::trainer").run()
        install(folder / part, bundles)
    calibrate_afresh(bundles, data, fold, settings["device"])
    return bundles
