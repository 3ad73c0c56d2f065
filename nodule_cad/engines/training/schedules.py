"""Learning-rate schedules, and keeping whichever scheduler a config lists in step with a resumed run."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from monai.handlers import LrScheduleHandler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from nodule_cad import options


@dataclass(frozen=True)
class HoldThenDecay:
    """A short warm-up, the full rate, and a straight fall to nothing over the last `decay_share` of the run."""

    decay_share: float

    def __call__(self, step: int, steps: int) -> float:
        return min((step + 1) / min(100, 1 + steps / 20), 1.0, (steps - step) / max(steps * self.decay_share, 1))


@dataclass(frozen=True)
class Milestones:
    """A tenth of the rate after each of these shares of the run."""

    shares: Sequence[float]

    def __call__(self, step: int, steps: int) -> float:
        return 0.1 ** sum(step >= share * steps for share in self.shares)


class ScheduledRate(LRScheduler):
    """Scales the learning rate by `schedule(step, steps)`. It leaves the optimiser alone until the run starts."""

    by_epoch = False

    def __init__(
        self, optimizer: Optimizer, schedule: Callable[[int, int], float], epochs: int, steps_per_epoch: int
    ) -> None:
        self.schedule, self.has_begun = schedule, False
        self.steps = options.whole_number("epochs", epochs) * options.whole_number("steps_per_epoch", steps_per_epoch)
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        if not self.has_begun:
            return [group["lr"] for group in self.optimizer.param_groups]
        return [rate * self.schedule(self.last_epoch, self.steps) for rate in self.base_lrs]

    def begin(self) -> None:
        self.has_begun = True
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate


def without_overruled_schedule(handlers: Sequence[Any]) -> list[Any]:
    """A scheduler that an overlay adds takes the place of the shipped one, which would overwrite its rates."""
    scheduling = [handler for handler in handlers if isinstance(handler, LrScheduleHandler)]
    shipped = [handler for handler in scheduling if isinstance(handler.lr_scheduler, ScheduledRate)]
    return [handler for handler in handlers if len(scheduling) == 1 or handler not in shipped[:1]]


class Schedulers:
    """Most schedulers are brought to a step by repeating their steps, so a run can be lengthened as it resumes.

    One that follows a metric cannot, so its state is saved.
    """

    def __init__(self, handlers: Sequence[Any]) -> None:
        scheduling = [handler for handler in handlers if isinstance(handler, LrScheduleHandler)]
        self.stateful = [h.lr_scheduler for h in scheduling if isinstance(h.lr_scheduler, ReduceLROnPlateau)]
        self.repeatable = [h for h in scheduling if not isinstance(h.lr_scheduler, ReduceLROnPlateau)]

    def advance(self, epochs: int, steps_per_epoch: int) -> None:
        for handler in self.repeatable:
            if isinstance(handler.lr_scheduler, ScheduledRate):
                handler.lr_scheduler.begin()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for handler in self.repeatable:
                for _ in range(epochs if handler.epoch_level else epochs * steps_per_epoch):
                    handler.lr_scheduler.step()

    def state_dict(self) -> dict[str, list]:
        return {"states": [scheduler.state_dict() for scheduler in self.stateful]}

    def load_state_dict(self, state: dict[str, list]) -> None:
        for scheduler, own in zip(self.stateful, state["states"], strict=True):
            scheduler.load_state_dict(own)
