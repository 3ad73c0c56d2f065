"""A piece of a prepared case, read from disk before it is warped."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from data_prep.annotations.tables import Sphere
from data_prep.geometry import Box
from data_prep.training_set.cases import Case, Layer


@dataclass
class Cutout:
    """Every `step`-th voxel of a box. `nodules` and `ignored` are rows of (k, j, i, diameter) in its own voxels."""

    case: Case
    box: Box
    step: int
    hu: Tensor
    nodules: np.ndarray
    ignored: np.ndarray
    mask: Tensor | None

    @classmethod
    def around(cls, case: Case, center_kji: ArrayLike, shape: ArrayLike, step: int, *, with_mask: bool) -> Cutout:
        """The box is cut short at the case's edges."""
        center = np.rint(center_kji).clip(0, np.array(case.shape) - 1).astype(int)
        half = np.broadcast_to(shape, 3) // 2
        start = center - np.minimum(half, center // step) * step
        box = tuple(slice(int(a), int(b), step) for a, b in zip(start, center + half * step + 1, strict=True))

        def rows(spheres: Sequence[Sphere]) -> np.ndarray:
            kji = case.grid.kji_from_lps(np.reshape([sphere.center_lps_mm for sphere in spheres], (-1, 3)))
            return np.column_stack([kji - start, [sphere.diameter_mm for sphere in spheres]]) / step

        mask = _read(case, "nodules", box).div_(255) if with_mask else None
        return cls(case, box, step, _read(case, "image", box), rows(case.nodules), rows(case.excluded), mask)

    @property
    def start_kji(self) -> np.ndarray:
        return np.array([part.start for part in self.box])

    def from_case(self, point_kji: ArrayLike) -> np.ndarray:
        return (np.asarray(point_kji) - self.start_kji) / self.step

    def lung_codes(self) -> Tensor:
        return _read(self.case, "lungs", self.box)


def _read(case: Case, layer: Layer, box: Box) -> Tensor:
    return torch.from_numpy(case.array(layer)[box].astype(np.float32))
