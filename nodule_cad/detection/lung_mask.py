"""The lungs of one scan, and what can be asked of them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import ndimage

from data_prep.geometry import Grid, Point, bounding_box, cube_bounds
from data_prep.lung_codes import LEFT, MARGIN_MM, RIGHT, with_margin
from data_prep.volume import Volume
from nodule_cad.detection.chest_shape import ChestShape

_INSIDE = 0.5


@dataclass(frozen=True, eq=False)
class Lungs:
    """`field` is the probability of lung, negative for the left one, on a coarse axial grid on the host.

    `chest` is the whole scan in Hounsfield units, at half that resolution, to check the network against.
    """

    field: Volume
    chest: Volume

    @cached_property
    def codes(self) -> np.ndarray:
        return _codes(self.field.data).numpy()

    @cached_property
    def coarse_codes(self) -> np.ndarray:
        """`codes` on the grid of `chest`."""
        codes = Volume(torch.from_numpy(self.codes), self.field.grid)
        return codes.resample(self.chest.grid, nearest=True, fill=0).numpy()

    @cached_property
    def shape(self) -> ChestShape:
        return ChestShape(self.chest.numpy(), self.coarse_codes > 0, float(self.chest.grid.spacing_kji_mm[0]))

    @cached_property
    def with_margin(self) -> Volume:
        """1 in and just around the lungs, else 0."""
        near = with_margin(self.codes, self.field.grid.spacing_kji_mm) > 0
        return Volume(torch.from_numpy(near), self.field.grid)

    def litres(self, side: int) -> float:
        return np.count_nonzero(self.codes == side) * self.field.grid.voxel_mm3 / 1e6

    @cached_property
    def bounds_by_side(self) -> dict[int, np.ndarray]:
        """The corners of the box around each lung and its margin."""
        masks = {side: mask for side in (RIGHT, LEFT) if (mask := self.codes == side).any()}
        margin = np.array([[-MARGIN_MM], [MARGIN_MM]])
        return {side: self.field.grid.crop(bounding_box(mask)).bounds_lps_mm + margin for side, mask in masks.items()}

    @property
    def bounds_lps_mm(self) -> list[np.ndarray]:
        return list(self.bounds_by_side.values())

    def on(self, grid: Grid) -> np.ndarray:
        """1 for the right lung and 2 for the left, on any grid."""
        mask = np.zeros(grid.shape, np.uint8)
        for bounds in self.bounds_lps_mm:
            box = grid.box_around(bounds)
            for start in range(box[0].start, box[0].stop, 16):
                slab = (slice(start, min(start + 16, box[0].stop)), *box[1:])
                mask[slab] = _codes(self.field.resample(grid.crop(slab), fill=0)).numpy()
        return mask

    def side_within(self, center_lps_mm: Point, reach_mm: float) -> int:
        """The lung that has most voxels within reach, or 0."""
        box = self.field.grid.box_around(cube_bounds(center_lps_mm, reach_mm))
        codes = self.codes[box]
        if not codes.any():
            return 0
        near = np.linalg.norm(self.field.grid.crop(box).points_lps_mm() - center_lps_mm, axis=-1) <= reach_mm
        counts = np.bincount(codes[near], minlength=3)[1:]
        return int(counts.argmax()) + 1 if counts.any() else 0

    def touches(self, center_lps_mm: Point, reach_mm: float) -> bool:
        kji = np.rint(self.field.grid.kji_from_lps(center_lps_mm)).astype(int).clip(0, np.array(self.codes.shape) - 1)
        return bool(self.codes[tuple(kji)] or self.side_within(center_lps_mm, reach_mm))

    def depth_mm(self, points_lps_mm: np.ndarray, side: int) -> float:
        """The least distance from the points to the lung's surface; 0 if one is outside."""
        kji = self.field.grid.kji_from_lps(points_lps_mm)
        surface = self._surfaces[side]
        if not ndimage.map_coordinates(self.codes, kji.T, order=0, mode="nearest").all() or not len(surface):
            return 0.0
        points = torch.from_numpy(kji[:: max(1, len(kji) // 200)]).float()
        voxels = torch.cdist(points, surface).min().item() - 0.5
        return max(0.0, voxels * float(self.field.grid.spacing_kji_mm[0]))

    @cached_property
    def _surfaces(self) -> dict[int, torch.Tensor]:
        """The voxels just outside each lung."""
        surfaces = {}
        for side in (RIGHT, LEFT):
            lung = self.codes == side
            grown = lung.copy()
            for axis in range(3):
                target, source = np.moveaxis(grown, axis, 0), np.moveaxis(lung, axis, 0)
                target[1:] |= source[:-1]
                target[:-1] |= source[1:]
            surfaces[side] = torch.from_numpy(grown & ~lung).nonzero().float()
        return surfaces


def _codes(field: torch.Tensor) -> torch.Tensor:
    return (field < -_INSIDE).view(torch.uint8).mul_(LEFT).add_((field > _INSIDE).view(torch.uint8), alpha=RIGHT)
