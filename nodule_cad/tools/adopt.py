"""Putting the results of training runs into a folder of bundles, and calibrating the pipeline again."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from data_prep.errors import InputError
from data_prep.files import copy_file, read_json, write_json
from data_prep.ownership import locked, refuse_in_the_way
from nodule_cad.detection.outline_calibration import OutlineCalibration
from nodule_cad.engines.training.model_cards import update_provenance_files
from nodule_cad.engines.training.run_folder import CONFIG_FILE, MODEL_FILE, is_run
from nodule_cad.store.configs import Config, read_config, spelt_out
from nodule_cad.store.layout import BUNDLES, PARTS, PIPELINE, WEIGHTS, find_bundle, is_bundle
from nodule_cad.store.migration import migrated_as
from nodule_cad.store.networks import cascade_overlays
from nodule_cad.store.trained_on import TrainedOn
from nodule_cad.store.upgrade import upgrade_in_place
from nodule_cad.store.weights import part_of, read_weights, save_weights
from nodule_cad.tools.calibrate import recalibrate
from nodule_cad.tools.ranges import FEWEST_NODULES, measure_ranges


def adopt(runs: Sequence[Path], into: Path, data: Path | None, device: str = "auto") -> dict[str, str]:
    """`into` starts as a copy of the shipped bundles if it has none. It changes only when all has worked.

    Returns what became of each mode's calibration. Without runs or data, it only brings the configs up to date.
    """
    if data is None and runs:
        data = Path(str(_run_config(runs[0]).get("dataset_dir")))
    with locked(into), tempfile.TemporaryDirectory() as temporary:
        is_new = not is_bundle(into / PIPELINE, PIPELINE)
        present = [name for name in BUNDLES if (into / name).exists()]
        refuse_in_the_way([into / name for name in present if is_new or not is_bundle(into / name, name)])
        draft = copy_bundles(Path(temporary), None if is_new else into)
        for run in runs:
            install(run, draft)
        if data and (left := measure_ranges(draft, data, device)):
            needs = f"a whole scan and {FEWEST_NODULES} nodules in train"
            print(f"Left in floating point, which is slower, since int8 needs {needs}: {', '.join(left)}.")
        outcomes = recalibrate(draft, data, every_mode=not runs, device=device) if data else {}
        update_provenance_files(draft / PIPELINE, draft)
        for file in sorted(path for path in draft.rglob("*") if path.is_file()):
            target = into / file.relative_to(draft)
            if not target.is_file() or target.read_bytes() != file.read_bytes():
                target.parent.mkdir(parents=True, exist_ok=True)
                copy_file(file, target)
    return outcomes


def copy_bundles(folder: Path, source: Path | None = None) -> Path:
    for name in BUNDLES:
        shutil.copytree(find_bundle(name, source), folder / name, dirs_exist_ok=True)
        upgrade_in_place(folder / name)
    return folder


def install(run: Path, bundles: Path) -> None:
    """Give each bundle that the run trained its weights, and the network and stage that they were trained as."""
    config, state = _run_config(run), read_weights(run / MODEL_FILE)
    if config["bundle"] == PIPELINE:
        trained = [
            (PARTS[part], part_of(state, part), read_config(bundles / PARTS[part], "inference.json", *overlays))
            for part, overlays in cascade_overlays(config["paper"], config["dense"]).items()
        ]
    else:
        trained = [(config["bundle"], state, config)]
    for name, weights, source in trained:
        root = find_bundle(name, bundles)
        (root / "models").mkdir(exist_ok=True)
        save_weights(weights, root / WEIGHTS)
        TrainedOn.read([run]).write(root / "models")
        if name == PARTS["determiner"]:
            OutlineCalibration.beside(run / MODEL_FILE).write(root / "models")
        for file in (root / "configs" / "inference.json", root / "configs" / "train.json"):
            own = read_json(file)
            changed = own | {key: spelt_out(source, key) for key in ("network_def", "stage")}
            if changed != own:
                write_json(file, changed)


def _run_config(run: Path) -> Config:
    if not is_run(run):
        raise InputError(f"{run} is not a training run: it has no {CONFIG_FILE}. Give the run's output_dir.")
    config = read_json(run / CONFIG_FILE)
    return migrated_as(config, config["bundle"])
