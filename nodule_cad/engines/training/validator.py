"""Scoring a network on the same `dev` patches after each epoch."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from ignite.metrics import Metric
from monai.engines import Evaluator, IterationEvents
from monai.inferers import Inferer
from torch import nn

from data_prep.sampling.patch import Patch
from nodule_cad import options
from nodule_cad.devices import autocast, choose_device, choose_dtype, choose_workers
from nodule_cad.engines.engine import attach_handlers
from nodule_cad.engines.training.dataset import PatchDataset
from nodule_cad.engines.training.patches import Batch
from nodule_cad.engines.training.tasks import Task
from nodule_cad.ranks import from_all_ranks


class MeanLoss(Metric):
    """Over an epoch's steps on all ranks. As a key metric, lower is better."""

    def reset(self) -> None:
        self.losses: list[float] = []

    def iteration_completed(self, engine: Any) -> None:
        self.update(engine.state.output)

    def update(self, output: list[dict[str, Any]]) -> None:
        self.losses.append(float(output[0]["loss"]))

    def compute(self) -> float:
        losses = from_all_ranks(self.losses)
        return sum(losses) / len(losses)


class Validator(Evaluator):
    """An iteration's output has a dictionary for each patch: the batch's `loss`, and a U-Net's `pred` and `label`."""

    def __init__(
        self,
        *,
        network: nn.Module,
        task: Task,
        inferer: Inferer,
        dataset: PatchDataset,
        steps: int,
        batch_size: int,
        seed: int,
        device: object,
        precision: object,
        workers: int | None,
        key_val_metric: dict[str, Metric],
        additional_metrics: dict[str, Metric] | None = None,
        postprocessing: Callable | None = None,
        val_handlers: Sequence[Any] = (),
    ) -> None:
        self.device, steps = choose_device(device), options.whole_number("validation_steps", steps, minimum=0)
        batch_size = options.whole_number("batch_size", batch_size)
        lower_is_better = isinstance(next(iter(key_val_metric.values())), MeanLoss)
        super().__init__(
            self.device,
            dataset.batches(steps, batch_size, choose_workers(workers, self.device), seed, 0),
            postprocessing=postprocessing,
            key_val_metric=key_val_metric,
            additional_metrics=additional_metrics,
            metric_cmp_fn=operator.lt if lower_is_better else operator.gt,
            decollate=False,
        )
        self.network, self.task, self.inferer, self.dataset = network, task, inferer, dataset
        self.dtype = choose_dtype(precision, self.device)
        attach_handlers(self, val_handlers)

    @property
    def has_work(self) -> bool:
        return bool(self.state.epoch_length and self.dataset.stock.cases)

    def run(self, global_epoch: int = 1) -> None:
        if self.has_work:
            super().run(global_epoch)

    @torch.no_grad()
    def _iteration(self, engine: Any, patches: list[Patch]) -> list[dict[str, Any]]:
        with autocast(self.device, self.dtype):
            step = self.task(self.network, Batch(patches, self.device, self.inferer, progress=1.0))
        loss = step.loss.item()
        self.state.batch, self.state.output = [{} for _ in patches], [{"loss": loss} for _ in patches]
        if step.logits is not None and step.label is not None:
            for output, logits, label in zip(self.state.output, step.logits.float(), step.label, strict=True):
                output.update(pred=logits, label=label)
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output
