"""A training patch on its way through the transforms."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from data_prep.errors import InputError
from data_prep.sampling.cutout import Cutout
from data_prep.sampling.hard_places import Place
from data_prep.sampling.stock import Stock
from data_prep.sampling.warp import Warp

Data = dict[str, Any]


@dataclass(kw_only=True, eq=False)
class Draft:
    """A cutout of the stock's case number `case`, about the point `focus`. That and `diameter` are in its voxels.

    `maps` names what is wanted beside the image: `nodules`, `region`, `lobes`, or `lungs`, which holds the right and
    the left. With `wants_lesion`, a lesion is to be inserted at the focus. All chance comes from `rng`, except that
    a second view of one place has an `own_rng` for how it is shown.
    """

    stock: Stock
    rng: np.random.Generator
    case: int
    cutout: Cutout
    focus: np.ndarray
    diameter: float
    maps: Sequence[str]
    wants_lesion: bool = False
    lungs: Tensor | None = None
    lobes: Tensor | None = None
    replayed: Place | None = None
    own_rng: np.random.Generator | None = None

    @property
    def view_rng(self) -> np.random.Generator:
        return self.own_rng or self.rng

    @staticmethod
    def of(data: Data) -> Draft:
        if "warp" in data:
            raise InputError("A transform that changes the draft is listed after the warp. List it before.")
        return data["draft"]

    def warped(self, warp: Warp) -> Data:
        """`image`, in Hounsfield units, and the maps, each as [channel, k, j, i]. The first map is called `label`."""
        image = warp.apply(self.cutout.hu, sharp=self.cutout.step == 1)
        maps = [torch.stack([warp.apply(channel) for channel in self._map(name)]) for name in self.maps]
        return {"warp": warp, "image": image[None], **dict(zip(self.map_keys, maps, strict=True))}

    @property
    def map_keys(self) -> list[str]:
        return ["label", *self.maps[1:]] if self.maps else []

    def _map(self, name: str) -> Tensor:
        if name == "lungs" and self.lungs is not None:
            return self.lungs
        assert self.cutout.mask is not None
        if name == "region":
            return (self.cutout.lung_codes() > 0).float().maximum(self.cutout.mask.ceil())[None]
        return self.cutout.mask[None]


class Sampler(Protocol):
    def draw(self, stock: Stock, rng: np.random.Generator) -> Draft: ...
