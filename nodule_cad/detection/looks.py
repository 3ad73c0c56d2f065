"""The 3D detector's second look at a mark: a small cube about it, flipped and shifted in several ways."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

SPARE_VOXELS = 3  # A cube is this much wider than a look, which leaves room for every shift.


class Sighting(NamedTuple):
    """A box in the voxels of a mark's cube, and its logit."""

    center_kji: np.ndarray
    side: float
    logit: float

    @classmethod
    def mean(cls, sightings: Sequence[Sighting]) -> Sighting:
        centers, sides, logits = zip(*sightings, strict=True)
        return cls(np.mean(centers, axis=0), float(np.mean(sides)), float(np.mean(logits)))


@dataclass(frozen=True)
class Look:
    """The cube is cut from `shift_kji` on, then flipped along `flips`, and then its rows and columns may be swapped."""

    flips: tuple[int, ...]
    swap: bool
    shift_kji: tuple[int, int, int]

    def view(self, cube: Tensor, side: int) -> Tensor:
        flipped = cube[tuple(slice(start, start + side) for start in self.shift_kji)].flip(self.flips)
        return flipped.transpose(1, 2) if self.swap else flipped

    def view_from_cube(self, point_kji: np.ndarray, side: int) -> np.ndarray:
        return self._swapped(self._flipped(point_kji - self.shift_kji, side))

    def cube_from_view(self, point_kji: np.ndarray, side: int) -> np.ndarray:
        return self._flipped(self._swapped(point_kji), side) + self.shift_kji

    def _flipped(self, point_kji: np.ndarray, side: int) -> np.ndarray:
        return np.array([side - 1 - value if axis in self.flips else value for axis, value in enumerate(point_kji)])

    def _swapped(self, point_kji: np.ndarray) -> np.ndarray:
        return point_kji[[0, 2, 1]] if self.swap else point_kji


LOOKS = (
    Look((), False, (1, 1, 1)),
    Look((0, 1, 2), True, (1, 1, 1)),
    Look((1,), True, (0, 2, 3)),
    Look((0, 2), False, (1, 3, 2)),
    Look((2,), False, (2, 0, 2)),
    Look((0, 1), True, (3, 2, 0)),
    Look((1, 2), False, (3, 3, 0)),
    Look((0,), True, (2, 0, 3)),
)
