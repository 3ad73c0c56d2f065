"""The lobes of one scan, and what can be asked of them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from scipy.special import softmax

from data_prep.geometry import Grid
from data_prep.lung_codes import LOBES, LOBES_OF
from data_prep.volume import Volume

_MOST_POINTS = 500


class Location(NamedTuple):
    """`other_lobe` is where it may lie instead, if it is too near a fissure to be sure."""

    lobe: str
    other_lobe: str | None
    fissure_distance_mm: float | None


@dataclass(frozen=True, eq=False)
class DividedLung:
    """The `logits` of the upper, middle and lower lobe on a `grid` about one lung, which is `inside`."""

    grid: Grid
    logits: np.ndarray
    inside: np.ndarray

    @cached_property
    def ranks(self) -> np.ndarray:
        """0 for the upper lobe, 1 for the middle and 2 for the lower, also beyond the lung."""
        upper, middle, lower = self.logits
        return np.where(lower > np.maximum(upper, middle), np.uint8(2), (middle > upper).view(np.uint8))

    @cached_property
    def fissures(self) -> KDTree:
        """The points, in LPS millimetres, between two voxels of different lobes."""
        points = []
        for axis, step in enumerate(np.eye(3)):
            before, after = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None)))
            differ = (self.ranks[before] != self.ranks[after]) & self.inside[before] & self.inside[after]
            points.append(np.transpose(np.unravel_index(np.flatnonzero(differ), differ.shape)) + step / 2)
        return KDTree(self.grid.lps_from_kji(np.concatenate(points)))

    def probabilities(self, points_lps_mm: np.ndarray) -> np.ndarray:
        """Of each lobe, as a mean over the points. Those outside the lung hardly count."""
        kji = np.rint(self.grid.kji_from_lps(points_lps_mm)).astype(int).clip(0, np.array(self.grid.shape) - 1)
        k, j, i = kji.T
        return np.average(softmax(self.logits[:, k, j, i], axis=0), axis=1, weights=self.inside[k, j, i] + 1e-3)


@dataclass(frozen=True, eq=False)
class Lobes:
    """`lungs` are by side. The other two are the stage's."""

    lungs: dict[int, DividedLung]
    sure_from_mm: float
    sure_from_probability: float

    def on(self, grid: Grid, lung_mask: np.ndarray) -> np.ndarray:
        """1 to 5, within a mask of the two lungs on any grid."""
        mask = np.zeros(grid.shape, np.uint8)
        for side, lung in self.lungs.items():
            labels = np.array([LOBES[name] for name in LOBES_OF[side]], np.uint8)[lung.ranks]
            box = grid.box_around(lung.grid.bounds_lps_mm)
            fine = Volume(torch.from_numpy(labels), lung.grid).resample(grid.crop(box), nearest=True)
            np.copyto(mask[box], fine.numpy(), where=lung_mask[box] == side)
        return mask

    def locate(self, points_lps_mm: np.ndarray, side: int) -> Location:
        """The lobe of most of the points. The distance is that of the nearest one, or None with no fissure in view."""
        lung, points = self.lungs[side], points_lps_mm[:: 1 + len(points_lps_mm) // _MOST_POINTS]
        probabilities = lung.probabilities(points)
        _, second, best = np.argsort(probabilities)
        from_center_mm = lung.fissures.query(points.mean(axis=0))[0]
        is_sure = from_center_mm >= self.sure_from_mm and probabilities[best] >= self.sure_from_probability
        names, distance_mm = LOBES_OF[side], lung.fissures.query(points)[0].min()
        other = None if is_sure else names[second if names[second] != names[best] else 2]
        return Location(names[best], other, round(float(distance_mm), 1) if np.isfinite(distance_mm) else None)
