"""The training engine of every bundle."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from monai.engines import IterationEvents, Workflow
from monai.engines import Trainer as MonaiTrainer
from monai.handlers import ValidationHandler
from monai.inferers import Inferer
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from custom_nets.layers import to_channels_last
from data_prep.errors import InputError
from data_prep.files import write_json
from data_prep.ownership import locked
from data_prep.reading.sources import short_hash
from data_prep.sampling.hard_places import Place
from data_prep.sampling.patch import Patch
from data_prep.sampling.stock import Stock
from nodule_cad import options
from nodule_cad.devices import autocast, choose_device, choose_dtype, choose_workers, rank, world_size
from nodule_cad.engines.engine import attach_handlers
from nodule_cad.engines.training.checkpoints import Checkpoints
from nodule_cad.engines.training.dataset import PatchDataset
from nodule_cad.engines.training.deploy import deploy_run
from nodule_cad.engines.training.patches import Batch
from nodule_cad.engines.training.recipe import recipe_of
from nodule_cad.engines.training.run_folder import CONFIG_FILE, MODEL_FILE, RunFolder, RunLog, refuse_bundle
from nodule_cad.engines.training.schedules import Schedulers, without_overruled_schedule
from nodule_cad.engines.training.start import Start
from nodule_cad.engines.training.tasks import Step, Task
from nodule_cad.engines.training.validator import MeanLoss, Validator
from nodule_cad.ranks import first_rank_first, from_all_ranks, on_first_rank, process_group, share_buffers
from nodule_cad.store.configs import current_config
from nodule_cad.store.layout import bundle_name
from nodule_cad.store.networks import locate
from nodule_cad.store.trained_on import TrainedOn
from nodule_cad.store.weights import weights_hash

AVERAGE_DECAY = 0.995
_DIVERGED = "Lower learning_rate, or use precision fp32."


class Trainer(MonaiTrainer):
    """Each patch is seeded by its place in the run, so that a run resumed from its last epoch goes on exactly.

    The weights that are saved are those of `average`, a moving average of the network's. `first_hard_places` finds
    false positives to start from. With `deploy_to`, each run gets a folder of its own and its result is copied there,
    as MONAI Label expects. An iteration's output is `[{"loss": value}]`.
    """

    def __init__(
        self,
        *,
        network: nn.Module,
        average: nn.Module,
        start: Start,
        task: Task,
        inferer: Inferer,
        optimizer: torch.optim.Optimizer,
        dataset: PatchDataset,
        summary_writer: RunLog,
        output_dir: object,
        max_epochs: int,
        steps_per_epoch: int,
        batch_size: int,
        seed: int,
        device: object,
        precision: object,
        workers: int | None,
        distributed: object,
        first_hard_places: Callable[[Stock], list[tuple[Place, float]]] | None = None,
        deploy_to: str | None = None,
        train_handlers: Sequence[Any] = (),
    ) -> None:
        self.device, epochs = choose_device(device), options.whole_number("epochs", max_epochs)
        steps = options.whole_number("steps_per_epoch", steps_per_epoch)
        super().__init__(self.device, epochs, self._batches(), steps, decollate=False)
        self.network, self.average, self.start, self.task = network, average, start, task
        self.inferer, self.optimizer, self.dataset, self.log = inferer, optimizer, dataset, summary_writer
        self.output_dir, self.deploy_to, self.first_hard_places = output_dir, deploy_to, first_hard_places
        self.batch_size, self.seed = options.whole_number("batch_size", batch_size), seed
        self.dtype, self.workers = choose_dtype(precision, self.device), choose_workers(workers, self.device)
        self.distributed, self.config = options.flag("distributed", distributed), current_config()
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

        handlers = without_overruled_schedule(train_handlers)
        validators = [handler.validator for handler in handlers if isinstance(handler, ValidationHandler)]
        self.validator = next((one for one in validators if isinstance(one, Validator)), None)
        self.schedulers = Schedulers(handlers)
        MeanLoss().attach(self, "train/loss")
        self.add_event_handler(Events.EPOCH_STARTED, self._begin_epoch)
        self.add_event_handler(Events.EPOCH_COMPLETED, self._end_epoch)
        attach_handlers(self, handlers)
        # These come after the config's handlers, which may load weights, validate or change the rate.
        self.add_event_handler(Events.STARTED, lambda: self.checkpoints.restore())
        self.add_event_handler(Events.EPOCH_COMPLETED, lambda: self.checkpoints.save(self.state.epoch))

    def run_job(self) -> None:
        self.run()

    def run(self) -> None:
        output = options.path("output_dir", self.output_dir)
        refuse_bundle(output)
        if world_size() > 1 and not self.distributed:
            raise InputError(
                "Several processes would each train alone. Add configs/multi_gpu_train.json to config_file."
            )
        with process_group(self.device), ExitStack() as held:
            on_first_rank(lambda: held.enter_context(locked(output)))
            with first_rank_first():
                folder = self._set_up(output)
            if self.state.epoch < self.state.max_epochs:
                self._train(folder)
            elif not rank():
                print(f"The run already has {self.state.epoch} epochs, so nothing was trained.")
            if not rank():
                if self.deploy_to:
                    deploy_run(folder, Path(str(self.deploy_to)), locate(self.start.bundle_root))
                print(f"The weights are in {folder / MODEL_FILE}")

    def _set_up(self, output: Path) -> Path:
        """Returns the run's folder."""
        cases = self.dataset.stock.cases
        if not cases:
            raise InputError("The data has no case in the train split. Prepare it again with some.")
        held_out = self.validator.dataset.stock.cases if self.validator else ()
        if shared := {case.patient for case in cases} & {case.patient for case in held_out}:
            raise InputError(f"Patient {min(shared)} is in both training and validation. Keep each patient in one.")
        earlier, recipe = self.start.load(self.network), self._recipe()
        folder = RunFolder(output / short_hash(recipe) if self.deploy_to else output, self.config, recipe)
        self.average.load_state_dict(self.network.state_dict())
        for network in (self.network, self.average.eval().requires_grad_(False)):
            to_channels_last(network.to(self.device))
        for helper in vars(self.task).values():  # Such as a loss with its VGG.
            if isinstance(helper, nn.Module):
                helper.to(self.device)
        self.checkpoints = Checkpoints(
            folder=folder,
            network=self.network,
            average=self.average,
            optimizer=self.optimizer,
            schedulers=self.schedulers,
            validator=self.validator,
            steps_per_epoch=self.state.epoch_length,
            others={"scaler": self.scaler, "hard_places": self.dataset.hard},
        )
        self.state.epoch = self.checkpoints.open()
        self.state.iteration = self.state.epoch * self.state.epoch_length
        if self.first_hard_places and not self.state.epoch:
            self.dataset.hard.update([], self.first_hard_places(self.dataset.stock))
        if not rank() and not self.state.epoch:
            write_json(
                folder.path / CONFIG_FILE, {**self.config, "bundle": bundle_name(locate(self.start.bundle_root))}
            )
            TrainedOn.union([earlier, TrainedOn.of(cases)]).write(folder.path)
            if calibration := self.start.outline_calibration():
                calibration.write(folder.path)
        return folder.path

    def _recipe(self) -> dict[str, str]:
        groups = self.optimizer.param_groups
        settings = {
            "learning_rate": [options.number("learning_rate", g.get("initial_lr", g["lr"]), 0, 10) for g in groups],
            "seed": self.seed,
            "batch_size": self.batch_size,
            "steps_per_epoch": self.state.epoch_length,
            "data": [case.fingerprint for case in self.dataset.stock.cases],
        }
        hashes = {name: short_hash(value) for name, value in settings.items()}
        return {**hashes, "weights": weights_hash(self.network), **recipe_of(self.config)}

    def _train(self, folder: Path) -> None:
        self.module: nn.Module = _TaskModule(self.network, self.task)
        if world_size() > 1:
            self.module = DistributedDataParallel(self.module, find_unused_parameters=True)
        if not rank():
            self.log.open(folder, from_epoch=self.state.epoch + 1)
        total = self.state.max_epochs * self.state.epoch_length
        self.bar = tqdm(total=total, initial=self.state.iteration, desc="train", unit="step", disable=rank() > 0)
        with self.bar, closing(self.log):
            Workflow.run(self)  # MONAI's trainer would put a scaler of its own in place of ours.

    def _batches(self) -> Iterator[list[Patch]]:
        while True:
            began, steps = time.perf_counter(), self.state.epoch_length
            for patches in self.dataset.batches(steps, self.batch_size, self.workers, self.seed, self.state.epoch):
                self.loading_seconds += time.perf_counter() - began
                yield patches
                began = time.perf_counter()

    def _begin_epoch(self) -> None:
        self.shown: list[Place] = []
        self.mistaken: list[tuple[Place, float]] = []
        self.loading_seconds, self.began = 0.0, time.perf_counter()

    def _iteration(self, engine: Any, patches: list[Patch]) -> list[dict[str, float]]:
        number, progress = self.state.iteration - 1, (self.state.epoch - 1) / self.state.max_epochs
        torch.manual_seed(int(short_hash(self.seed, number, rank()), 16))
        self.module.train().zero_grad()
        with autocast(self.device, self.dtype):
            step: Step = self.module(Batch(patches, self.device, self.inferer, progress))
        self.state.output = [{"loss": step.loss.item()}]
        if not math.isfinite(self.state.output[0]["loss"]):
            raise InputError(f"The loss is not finite at step {number}. {_DIVERGED}")
        self.fire_event(IterationEvents.FORWARD_COMPLETED)
        self.fire_event(IterationEvents.LOSS_COMPLETED)
        self.scaler.scale(step.loss).backward()
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._update_average(min(AVERAGE_DECAY, number / (number + 10)))
        self.shown += [patch.replayed for patch in patches if patch.replayed]
        self.mistaken += step.mistaken
        self.bar.update()
        self.fire_event(IterationEvents.MODEL_COMPLETED)
        return self.state.output

    @torch.no_grad()
    def _update_average(self, decay: float) -> None:
        mean, now = (
            [t for t in (*n.parameters(), *n.buffers()) if t.is_floating_point()] for n in (self.average, self.network)
        )
        torch.optim.swa_utils.get_ema_multi_avg_fn(decay)(mean, now, None)

    def _end_epoch(self) -> None:
        self.state.metrics["train/loading_share"] = self.loading_seconds / (time.perf_counter() - self.began)
        self.dataset.hard.update(from_all_ranks(self.shown), from_all_ranks(self.mistaken))
        share_buffers(self.network, self.average)
        if not all(weight.isfinite().all() for weight in self.average.parameters()):
            raise InputError(f"The weights are no longer finite. {_DIVERGED}")
        self.bar.clear()  # The handlers print next.


class _TaskModule(nn.Module):
    """A task as one `forward`, which is what DistributedDataParallel needs."""

    def __init__(self, network: nn.Module, task: Task) -> None:
        super().__init__()
        self.network, self.task = network, task

    def forward(self, batch: Batch) -> Step:
        return self.task(self.network, batch)
