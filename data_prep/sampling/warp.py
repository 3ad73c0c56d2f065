"""Affine warps of a cutout, as two 2D passes. That is several times faster on a processor than one 3D pass."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.geometry import Shape


@dataclass(frozen=True)
class Warp:
    """Puts the source's point `focus` at the output's point `at`.

    The source's axes are taken in `order`. They are turned by `spin` about the first, and then by `tilt` about the
    last. `steps` are the source voxels per output voxel, negative for a flip.
    """

    shape: Shape
    focus: np.ndarray
    at: np.ndarray
    steps: np.ndarray
    spin: float = 0.0
    tilt: float = 0.0
    order: tuple[int, ...] = (0, 1, 2)

    @property
    def _in_plane(self) -> np.ndarray:
        return _rotation(self.spin) * self.steps[1:]

    @property
    def _across(self) -> np.ndarray:
        return _rotation(self.tilt) * np.array([self.steps[:1], [1.0]])

    @property
    def to_source(self) -> np.ndarray:
        """The 4x4 matrix from output indices to source indices."""
        first, second, matrix = np.eye(3), np.eye(3), np.eye(4)
        first[1:, 1:], second[:2, :2] = self._in_plane, self._across
        matrix[list(self.order), :3] = first @ second
        matrix[:3, 3] = self.focus - matrix[:3, :3] @ self.at
        return matrix

    def apply(self, source: Tensor, *, sharp: bool = False) -> Tensor:
        """Points outside the source repeat its edge. `sharp` makes the first pass cubic."""
        focus, across = self.focus[list(self.order)], self._across
        ends = np.array([[0, 0], self.shape[:2]]) - self.at[:2]
        reach = np.sort(ends * across[1], axis=0).sum(axis=1)
        middle = np.array([-reach[0], self.at[2]])
        plane = (int(np.ceil(reach[1] - reach[0])) + 1, self.shape[2])
        turned = _sample(source.permute(self.order), plane, self._in_plane, focus[1:], middle, sharp)
        pivot = np.array([focus[0], middle[0]])
        return _sample(turned.permute(2, 0, 1), self.shape[:2], across, pivot, self.at[:2], False).permute(1, 2, 0)


def _rotation(angle: float) -> np.ndarray:
    return np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])


def _sample(
    planes: Tensor, shape: tuple[int, ...], matrix: np.ndarray, focus: np.ndarray, at: np.ndarray, sharp: bool
) -> Tensor:
    unit = 2 / np.maximum(np.array(planes.shape[1:]) - 1, 1)
    rows, columns = ((np.arange(shape[axis]) - at[axis])[:, None] * matrix[:, axis] * unit for axis in range(2))
    first, second = (np.ascontiguousarray(line[:, ::-1], np.float32) for line in (rows + focus * unit - 1, columns))
    grid = torch.from_numpy(first[:, None] + second)
    return F.grid_sample(planes[None], grid[None], "bicubic" if sharp else "bilinear", "border", True)[0]
