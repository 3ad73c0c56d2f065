"""What a run must share with an earlier one to continue it."""

import json
from collections.abc import Mapping
from typing import Any

from data_prep.reading.sources import short_hash
from nodule_cad.store.configs import Config, spelt_out
from nodule_cad.store.migration import with_new_names

_ITEMS_OF_VERSION_1 = ("network_def", "sampler", "task", "loss", "optimizer", "schedule")
_ITEMS = (*_ITEMS_OF_VERSION_1, "lr_scheduler", "train::preprocessing", "train::inferer", "validate::key_metric")
_FREE = ("bundle_root", "dataset_dir", "output_dir", "device", "epochs", "train::trainer::max_epochs")


def recipe_of(config: Config) -> dict[str, str]:
    """A hash of each item with its references followed, so that a changed option shows wherever it is used."""
    items = {item: spelt_out(config, item, _FREE) for item in _ITEMS}
    handlers = config.get("train", {}).get("handlers", [])
    items["train::handlers"] = [
        spelt_out(config, f"train::handlers::{index}::lr_scheduler", _FREE)
        for index, handler in enumerate(handlers)
        if isinstance(handler, dict) and handler.get("lr_scheduler", "@lr_scheduler") != "@lr_scheduler"
    ]
    return {item: short_hash(json.dumps(value, sort_keys=True)) for item, value in items.items()}


def changes(saved: Mapping[str, str], recipe: Mapping[str, str]) -> list[str]:
    return [name for name, value in saved.items() if recipe.get(name, value) != value]


def changes_since_version_1(
    saved: Mapping[str, str], recipe: Mapping[str, str], saved_config: Config, config: Config
) -> list[str]:
    """Its hashes of config items were of unresolved text, so the config that it saved is compared instead."""
    unusable = set(_ITEMS_OF_VERSION_1)
    if all(one.get("weights") is None for one in (saved_config, config)):
        unusable.add("weights")  # The shipped weights that it started from may since have been replaced.
    changed = changes({name: value for name, value in saved.items() if name not in unusable}, recipe)
    old, new = (
        {item: with_new_names(spelt_out(one, item, _FREE)) for item in (*_ITEMS_OF_VERSION_1, "from_scratch")}
        for one in (saved_config, config)
    )
    for step in spelt_out(config, "train::preprocessing::transforms", _FREE) or ():  # The sampler had their settings.
        new["sampler"] = {**step, **new["sampler"]}
    return changed + [item for item in old if _differ(old[item], new[item])]


def _differ(old: Any, new: Any) -> bool:
    """In the settings that both have. An expression stands for what other settings already say."""
    if isinstance(old, dict) and isinstance(new, dict):
        return any(_differ(old[key], new[key]) for key in old.keys() & new.keys())
    return str(old).lower() != str(new).lower() and old != new and not str(old).startswith("$")
