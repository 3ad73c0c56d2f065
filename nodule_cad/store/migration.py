"""Reading the configs that earlier releases left in users' bundle folders and runs.

Their options, networks, stages and recipes are kept. What only wired those together is taken from the shipped config.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser

from data_prep.files import read_json
from nodule_cad.store.layout import BUNDLES, bundle_name, find_bundle

Config = dict[str, Any]

_TASKS = ("CandidateTask", "CascadeTask", "DetectorTask", "DeterminerTask", "LungTask")
_STAGES = ("CandidateStage", "DetectorStage", "DeterminerStage", "LungStage")
_SCHEDULES = ("HoldThenDecay", "Milestones")
_TRAINING_PARTS = (
    "optimizers.Muon",
    "vgg.load_vgg",
    "upstream.UpstreamMistakes",
    *(f"tasks.{task}" for task in _TASKS),
)
_RENAMED = {
    "custom_nets.JointLoss": "custom_nets.SegmentationLoss",
    "nodule_cad.bundling.parts.trained": "nodule_cad.store.networks.trained",
    "nodule_cad.inference.transforms.LoadScand": "nodule_cad.engines.loading.LoadScand",
    **{f"nodule_cad.stages.{stage}": f"nodule_cad.detection.{stage}" for stage in _STAGES},
    **{f"nodule_cad.training.{name}": f"nodule_cad.engines.training.{name}" for name in _TRAINING_PARTS},
    **{f"nodule_cad.training.optimizers.{n}": f"nodule_cad.engines.training.schedules.{n}" for n in _SCHEDULES},
}

# The item by which each old config is known, with its old class; then the items that only wired it together.
_OLD_FILES = {
    "inference.json": ("inferer", "nodule_cad.inference.inferer.PipelineInferer"),
    "train.json": ("train::trainer", "nodule_cad.training.trainer.Trainer"),
    "evaluate.json": ("evaluator", "nodule_cad.scoring.evaluator.Evaluator"),
}
_WIRING = {
    "inference.json": ("inferer", "detector", "dataset", "evaluator"),
    "train.json": ("train::trainer", "train::dataset", "validate::dataset"),
    "evaluate.json": ("evaluator",),
}
_BARE_RATING = {"_target_": "nodule_cad.engines.clinical_steps.RateExamd"}
_CONSTANTS = {"more_looks_from_logit": -3.0, "second_opinions": None}  # Those that have changed since.
_WARP_SETTINGS = {"scale": None, "shift": 0.0, "rotate": True, "nodule_voxels": None}  # With their old defaults.


def migrated(config: Config, root: Path) -> Config:
    """A config of the bundle at `root`, with any overlays laid over it. One of this release comes back as it is."""
    current = migrated_as(config, bundle_name(root)) if _is_old(config) else config
    return _with_cohort_options(_with_advice_options(current))


def migrated_as(config: Config, bundle: str) -> Config:
    if not _is_old(config) or bundle not in BUNDLES:
        return config
    old = ConfigParser(with_new_names(config))
    shipped = {name: read_json(find_bundle(bundle) / "configs" / name) for name in _OLD_FILES}
    files = [name for name, (item, target) in _OLD_FILES.items() if old.get(f"{item}::_target_") == target]
    base: Config = {}
    for name in files:
        base |= shipped[name]
    wired = ConfigParser(base)
    new = ConfigParser({**base, **{key: value for key, value in old.get().items() if key not in ("train", "validate")}})
    for item in (item for name in files for item in _WIRING[name] if item in wired):
        new[item] = _rewired(wired[item], old.get(item) or {})
    if "train.json" in files:
        new["train::handlers"] = [*wired["train::handlers"], *old.get("train::handlers", [])]
    else:
        new.get().update({key: old[key] for key in ("train", "validate") if key in old})
    for item, defaults in (("stage", shipped["inference.json"]), ("task", shipped["train.json"])):
        if item in new and new[item].get("_target_") == defaults.get(item, {}).get("_target_"):
            new[item] = _added_settings(defaults[item], new[item])
    if "fusion" in new and "fusion" not in old:
        new["fusion"] = _added_settings(new["fusion"], {})
    if "train.json" in files:
        _move_augmentation(new)
    return new.get()


def with_new_names(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: with_new_names(part) for key, part in value.items()}
    if isinstance(value, list):
        return list(map(with_new_names, value))
    return _RENAMED.get(value, value) if isinstance(value, str) else value


def _with_advice_options(config: Config) -> Config:
    """A step that rates findings, and names no guideline or patients of its own, takes the config's."""
    listed = config.get("postprocessing")
    steps = listed.get("transforms") if isinstance(listed, dict) else None
    if "threshold" not in config or not isinstance(steps, list) or _BARE_RATING not in steps:
        return config
    wired = {**_BARE_RATING, "guideline": "@guideline", "patients": "@patients"}
    postprocessing = {**config["postprocessing"], "transforms": [wired if s == _BARE_RATING else s for s in steps]}
    return {"guideline": "lung-rads", "patients": None, **config, "postprocessing": postprocessing}


def _with_cohort_options(config: Config) -> Config:
    """An evaluator that takes a prior takes a cohort too."""
    evaluator = config.get("evaluator")
    if not isinstance(evaluator, dict) or "prior" not in evaluator or "follow_up" in evaluator:
        return config
    wired = {**evaluator, "follow_up": "@follow_up", "header_ids": "@header_ids"}
    return {"follow_up": False, "header_ids": None, "int8": False, **config, "evaluator": wired}


def _is_old(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_old, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and (value in _RENAMED or any(value == old for _, old in _OLD_FILES.values()))


def _rewired(shipped: Config, old: Config) -> Config:
    """The shipped item, with those of the old one's values that it still takes and that refer to nothing."""

    def is_value(key: str) -> bool:
        is_reference = isinstance(old[key], str) and old[key].startswith("@")
        return key not in ("_target_", "start") and not is_reference

    return {key: old[key] if key in old and is_value(key) else value for key, value in shipped.items()}


def _added_settings(shipped: Config, old: Config) -> Config:
    """What were constants then are settings of the shipped config now. A left-out `mosaic` meant 1."""
    return {**{key: _CONSTANTS.get(key, value) for key, value in shipped.items() if key != "mosaic"}, **old}


def _move_augmentation(config: ConfigParser) -> None:
    """The nodule sampler used to augment by itself."""
    sampler = dict(config["sampler"])
    if "scale" not in sampler:
        return
    warp = {name: sampler.pop(name, default) for name, default in _WARP_SETTINGS.items()}
    config["warp"] = {**config["warp"], **warp}
    config["simulate_scanner"] = {**config["simulate_scanner"], "thickest_mm": sampler.pop("thickest_mm", None)}
    config["sampler"] = sampler
