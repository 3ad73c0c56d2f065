"""A batch of patches on the device, and what the tasks ask of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from custom_nets.cascade.chain import distances_to
from custom_nets.joint3d.loss import IGNORE_MARGIN
from data_prep.errors import InputError
from data_prep.sampling.hard_places import Place
from data_prep.sampling.patch import Patch

_SOFTER = 3.0


@dataclass(frozen=True, eq=False)
class Batch:
    """A task calls its network through `inferer`. `progress` is the share of the run's epochs that are done."""

    patches: Sequence[Patch]
    device: torch.device
    inferer: Callable[..., Any]
    progress: float

    @cached_property
    def images(self) -> Tensor:
        """[batch, depth, height, width]."""
        return torch.stack([patch.image for patch in self.patches]).to(self.device)

    @property
    def images_in_region(self) -> Tensor:
        """Masked by the lungs and their margin, as the candidate network sees them, if the sampler gives those."""
        return self.images * (self.maps("region")[:, 0] > 0.5) if "region" in self.patches[0].maps else self.images

    @cached_property
    def focus(self) -> Tensor:
        return torch.stack([patch.focus for patch in self.patches]).to(self.device)

    def maps(self, name: str) -> Tensor:
        """[batch, channel, depth, height, width], as are the next two."""
        return torch.stack([patch.maps[name] for patch in self.patches]).to(self.device)

    def counted(self) -> Tensor:
        """1 where the loss counts. A nodule overrides an ignored finding at the same place."""
        return (self._clear_of_ignored | ~self._clear_of_nodules).float()

    def background(self) -> Tensor:
        """True where a mark would be a false positive."""
        return self._clear_of_ignored & self._clear_of_nodules

    def focus_is_in(self, spheres: Literal["nodules", "ignored"], margin: float) -> Tensor:
        def holds(rows: Tensor, point: Tensor) -> bool:
            return bool(((rows[:, :3] - point[:3]).norm(dim=1) < rows[:, 3] / 2 + margin).any())

        return torch.tensor([holds(getattr(patch, spheres), patch.focus) for patch in self.patches], device=self.device)

    def mistaken(self, boxes: Tensor, logits: Tensor) -> list[tuple[Place, float]]:
        """From one box and its logit for each patch, to places in the cases."""
        rows = zip(self.patches, boxes.tolist(), logits.float().sigmoid().tolist(), strict=True)
        return [(patch.place(box), probability) for patch, box, probability in rows if probability > 0]

    def disagreement(self, logits: Tensor, usable: Tensor) -> Tensor:
        """The symmetric divergence between the two views of each place, where both are `usable`.

        The logits are softened first, since findings come and go well above an even chance.
        """
        if len(self.patches) % 2 or any(
            a.case != b.case for a, b in zip(self.patches[::2], self.patches[1::2], strict=True)
        ):
            raise InputError("consistency needs an even batch_size, and 2 as the views of each dataset.")
        (first, second), both = logits.float().view(-1, 2).T / _SOFTER, usable.view(-1, 2).all(dim=1)
        divergence = _SOFTER**2 * (first.sigmoid() - second.sigmoid()) * (first - second) / 2
        return (divergence * both).sum() / both.sum().clamp(min=1)

    @cached_property
    def _clear_of_nodules(self) -> Tensor:
        return self._clear_of([patch.nodules for patch in self.patches])

    @cached_property
    def _clear_of_ignored(self) -> Tensor:
        return self._clear_of([patch.ignored for patch in self.patches])

    def _clear_of(self, spheres: Sequence[Tensor]) -> Tensor:
        """It is drawn on the host, since that takes many small steps."""
        clear = torch.ones(self.images.shape, dtype=torch.bool)
        for mask, rows in zip(clear, spheres, strict=True):
            for *center, diameter in rows.tolist():
                radius = diameter / 2 + IGNORE_MARGIN
                box = tuple(slice(max(int(at - radius), 0), max(int(at + radius) + 1, 0)) for at in center)
                local = torch.tensor([[at - part.start for at, part in zip(center, box, strict=True)]])
                mask[box] &= distances_to(local, mask[box][None])[0] > radius
        return clear[:, None].to(self.device)


def middle(maps: Tensor, like: Tensor) -> Tensor:
    """The part in the middle of the last three axes that a network's output covers."""
    for axis in (-3, -2, -1):
        maps = maps.narrow(axis, (maps.shape[axis] - like.shape[axis] + 1) // 2, like.shape[axis])
    return maps
