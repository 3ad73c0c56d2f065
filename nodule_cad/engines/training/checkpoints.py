"""Saving a run after each epoch, and taking it up again.

MONAI's `CheckpointSaver` writes in place, so a kill at the wrong moment would leave nothing to resume from.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from nodule_cad.devices import rank
from nodule_cad.engines.training.run_folder import LAST_FILE, MODEL_FILE, RunFolder
from nodule_cad.engines.training.schedules import Schedulers
from nodule_cad.engines.training.validator import Validator
from nodule_cad.store.weights import save_weights


@dataclass(kw_only=True, eq=False)
class Checkpoints:
    """`others` are further things with a `state_dict`, by name."""

    folder: RunFolder
    network: nn.Module
    average: nn.Module
    optimizer: Optimizer
    schedulers: Schedulers
    validator: Validator | None
    steps_per_epoch: int
    others: Mapping[str, Any]
    _saved: dict[str, Any] | None = None

    def open(self) -> int:
        """The number of epochs that are done."""
        self._saved = self.folder.open()
        if self._saved and not rank():  # The kill may have come between the checkpoint and the weights.
            self._save_weights(self._saved["average"], is_best=self._saved["is_best"])
        return self._saved["epoch"] if self._saved else 0

    def restore(self) -> None:
        saved, self._saved = self._saved, None
        self.schedulers.advance(saved["epoch"] if saved else 0, self.steps_per_epoch)
        if not saved:
            return
        scheduled = [{**group, "params": None} for group in self.optimizer.param_groups]
        for name, part in self._parts().items():
            if saved[name] or name != "scaler":  # A run in another precision has no scale to go on from.
                part.load_state_dict(saved[name])
        if not self.schedulers.stateful:
            for group, own in zip(self.optimizer.param_groups, scheduled, strict=True):
                group.update({**own, "params": group["params"]})
        if self.validator:
            self.validator.state.best_metric = saved["best_metric"]
            self.validator.state.best_metric_epoch = saved["best_epoch"]

    def save(self, epoch: int) -> None:
        """Until something has been validated, the latest weights are the best."""
        if rank():
            return
        best_metric, best_epoch = -1.0, -1
        if self.validator:
            best_metric, best_epoch = float(self.validator.state.best_metric), self.validator.state.best_metric_epoch
        is_best = best_epoch in (-1, epoch) or not (self.validator and self.validator.has_work)
        state = {name: part.state_dict() for name, part in self._parts().items()}
        self.folder.save(
            {**state, "epoch": epoch, "best_metric": best_metric, "best_epoch": best_epoch, "is_best": is_best}
        )
        self._save_weights(state["average"], is_best=is_best)

    def _save_weights(self, weights: Mapping[str, Any], *, is_best: bool) -> None:
        for name in (LAST_FILE, MODEL_FILE) if is_best else (LAST_FILE,):
            save_weights(weights, self.folder.path / name)

    def _parts(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("network", "average", "optimizer", "schedulers")}
        return {**own, **self.others}
