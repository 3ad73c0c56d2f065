"""The files of one training run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.tensorboard import SummaryWriter

from data_prep.errors import InputError
from data_prep.files import atomic, read_json_object
from data_prep.ownership import refuse_in_the_way
from nodule_cad.detection.outline_calibration import CALIBRATION_FILE
from nodule_cad.engines.training.recipe import changes, changes_since_version_1
from nodule_cad.store.configs import Config
from nodule_cad.store.layout import BUNDLES
from nodule_cad.store.trained_on import LIST_FILES

CHECKPOINT_VERSION = 2
MODEL_FILE, LAST_FILE, CONFIG_FILE, CHECKPOINT_FILE = "model.pt", "last.pt", "config.json", "checkpoint.pt"


def is_run(folder: Path) -> bool:
    return read_json_object(folder / CONFIG_FILE).get("bundle") in BUNDLES


def refuse_bundle(folder: Path) -> None:
    has_weights = (folder / MODEL_FILE).exists() or (folder / "configs" / "metadata.json").exists()
    if has_weights and not (folder / CHECKPOINT_FILE).is_file():
        raise InputError(f"{folder} holds weights or a bundle, not a run to resume. Choose another output_dir.")


@dataclass(frozen=True)
class RunFolder:
    """`recipe` names all that a run of this `config` must share with an earlier one to continue it."""

    path: Path
    config: Config
    recipe: Mapping[str, str]

    def open(self) -> dict[str, Any] | None:
        """The state to resume from, if there is one. Nothing of another run is ever overwritten."""
        file = self.path / CHECKPOINT_FILE
        self.path.mkdir(exist_ok=True)
        if not file.is_file():
            names = (LAST_FILE,) if is_run(self.path) else (LAST_FILE, CONFIG_FILE, CALIBRATION_FILE, *LIST_FILES)
            refuse_in_the_way([self.path / name for name in names if (self.path / name).exists()])
            return None
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises many types for a damaged file.
            raise InputError(f"{file} is corrupt. Choose another output_dir to start again.") from error
        if not isinstance(state, dict) or "recipe" not in state:
            refuse_in_the_way([file])
        if state["format_version"] > CHECKPOINT_VERSION:
            raise InputError(f"{file} has format version {state['format_version']}. Upgrade nodule-cad to resume it.")
        saved_config = read_json_object(self.path / CONFIG_FILE)
        if _start_from_one_bundle(saved_config, self.config):
            state["recipe"].pop("weights", None)  # An upgrade may have replaced that bundle's.
        if state["format_version"] == 1:
            changed = changes_since_version_1(state["recipe"], self.recipe, saved_config, self.config)
            state = _from_version_1(state)
        else:
            changed = changes(state["recipe"], self.recipe)
        if changed:
            raise InputError(
                f"{self.path} holds a run with other settings ({', '.join(changed)}). Repeat that run's command to "
                "resume it, or choose another output_dir."
            )
        return state

    def save(self, state: Mapping[str, Any]) -> None:
        with atomic(self.path / CHECKPOINT_FILE) as temporary:
            torch.save({**state, "format_version": CHECKPOINT_VERSION, "recipe": dict(self.recipe)}, temporary)


class RunLog:
    """The `summary_writer` of MONAI's TensorBoard handlers. It writes only once the trainer has opened it.

    So a refused run leaves no file, and only the first rank logs.
    """

    def __init__(self) -> None:
        self._writer: SummaryWriter | None = None

    def open(self, folder: Path, from_epoch: int) -> None:
        self._writer = SummaryWriter(folder / "logs", purge_step=from_epoch)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._writer, name) if self._writer else lambda *_, **__: None


def _start_from_one_bundle(one: Config, other: Config) -> bool:
    def uses_its_weights(config: Config) -> bool:
        return config.get("weights") is None and str(config.get("from_scratch")).lower() != "true"

    return uses_its_weights(one) and uses_its_weights(other) and one.get("bundle_root") == other.get("bundle_root")


def _from_version_1(state: dict[str, Any]) -> dict[str, Any]:
    """It kept the best loss, but not the epoch that gave it."""
    best_epoch = -1 if state["best_loss"] == math.inf else state["epoch"] * state["is_best"]
    return {**state, "best_metric": state["best_loss"], "best_epoch": best_epoch, "schedulers": {"states": []}}
