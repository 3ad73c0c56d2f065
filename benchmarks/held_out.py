"""False positives on the read training scans, each searched by a 3D detector that was trained without its patient."""

import argparse
from pathlib import Path

import torch

from data_prep.training_set.cases import Case, load_cases, write_manifest
from nodule_cad.engines.chain import Chain, pipeline_config
from nodule_cad.scoring.detection import detection_figures
from nodule_cad.scoring.statistics import counted
from nodule_cad.scoring.trials import trials_of
from nodule_cad.store.configs import build, read_config
from nodule_cad.store.layout import PARTS
from nodule_cad.tools.adopt import copy_bundles, install
from nodule_cad.tools.cross_validation import SCRATCH_RATE

CROPS_FOUND = 0.9  # Each detector's threshold is where it finds this share of the development crops.


def trained_without(held_out: list[Case], prepared: Path, folder: Path, epochs: int) -> Path:
    """It starts from scratch, since the shipped weights have seen every training scan."""
    patients, data = {case.patient for case in held_out}, folder / "prepared"
    if not data.exists():
        data.mkdir(parents=True)
        (data / "cases").symlink_to((prepared / "cases").absolute())
    write_manifest(data, [case for case in load_cases(prepared) if case.patient not in patients])
    bundles = copy_bundles(folder / "bundles")
    config = read_config(bundles / PARTS["detector"], "train.json")
    config |= {"dataset_dir": data, "output_dir": folder / "run", "epochs": epochs, "val_interval": epochs}
    torch.manual_seed(0)
    build(config | {"from_scratch": True, "learning_rate": SCRATCH_RATE}, "train::trainer").run()
    install(folder / "run", bundles)
    return bundles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prepared", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--folds", type=int, default=2)
    parser.add_argument("--only", type=int, help="one fold, to run them side by side")
    parser.add_argument("--epochs", type=int, default=120)
    given = parser.parse_args()
    dev = load_cases(given.prepared, "dev")
    read = [c for c in load_cases(given.prepared, "train") if not c.is_crop and c.patient.startswith("LIDC")]
    for fold in range(given.folds) if given.only is None else [given.only]:
        held_out = read[fold :: given.folds]
        bundles = trained_without(held_out, given.prepared, given.output / f"fold{fold}", given.epochs)
        chain = Chain.of(pipeline_config(bundles, mode="joint3d", threshold=1))
        trials = {"dev": list(trials_of(chain, dev)), "held out": list(trials_of(chain, held_out))}
        hits = sorted(trial.score.hits[0] for trial in trials["dev"] if trial.is_crop)
        threshold = hits[round((1 - CROPS_FOUND) * len(hits))]
        for name, own in trials.items():
            scans = detection_figures(own, threshold)["scans"]
            found, false = counted(scans["sensitivity"]["all"]), scans["false_positives"]
            print(
                f"fold {fold}, {name}: {found} nodules, {false} false positives in {scans['count']} scans", flush=True
            )


if __name__ == "__main__":
    main()
