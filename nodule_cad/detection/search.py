"""One scan on the device, with the views of it that the stages share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from data_prep.geometry import Box, Grid
from data_prep.sampling.stock import MASS_FROM_MM
from data_prep.volume import Volume, normalize
from nodule_cad.detection.lung_mask import Lungs
from nodule_cad.detection.marks import Fusion, Mark
from nodule_cad.detection.runtime import retrying_smaller

_MULTIPLE = 16  # Suits every network, at the papers' sizes too.
_SLAB_VOXELS = 1 << 20


@dataclass(eq=False)
class Search:
    """Without `lungs`, the whole volume is searched. `by_part` is for networks with their own preprocessing.

    `volume` is on the device. Small pieces are cut from its twin on the `host`, and sent over together.
    """

    volume: Volume
    host: Volume
    lungs: Lungs | None
    dtype: torch.dtype
    fusion: Fusion
    is_part: bool = False
    by_part: dict[str, Search] = field(default_factory=dict)
    _views: dict[float, Volume] = field(default_factory=dict)

    def for_part(self, part: str) -> Search:
        return self.by_part.get(part, self)

    def view(self, step_mm: float) -> Volume:
        """The network's input over the region to search, on an axial grid."""
        if step_mm not in self._views:
            corners = np.concatenate(self._bounds(step_mm))
            grid = Grid.covering(np.stack([corners.min(0), corners.max(0)]), step_mm, _MULTIPLE)
            self._views[step_mm] = self._sample(grid.snapped_to(self.volume.grid))
        return self._views[step_mm]

    def forget_views(self) -> None:
        """They are large, and are made again if they are needed."""
        for search in (self, *self.by_part.values()):
            search._views.clear()

    def boxes(self, step_mm: float, multiple: int) -> list[Box]:
        """The parts of the view that hold a lung each, widened to multiples of `multiple`."""
        grid = self.view(step_mm).grid
        boxes = [grid.box_around(bounds) for bounds in self._bounds(step_mm)]
        return [tuple(slice(s.start - s.start % multiple, s.stop + -s.stop % multiple) for s in box) for box in boxes]

    def cubes(self, marks: Sequence[Mark], shape: ArrayLike, steps_mm: Sequence[float]) -> tuple[list[Grid], Tensor]:
        """The network's input about each mark, as [mark, k, j, i]."""
        places = zip(marks, steps_mm, strict=True)
        grids = [Grid.centered(shape, mark.center_lps_mm, step).snapped_to(self.host.grid) for mark, step in places]
        images = torch.stack([normalize(self.host.resample(grid)).to(self.dtype) for grid in grids])
        return grids, images.to(self.volume.data.device)

    def within(self, bounds_lps_mm: np.ndarray) -> Search:
        """The part between two corners. Its views cover all of that, though the lungs still mask them."""
        box = self.volume.grid.box_around(bounds_lps_mm)
        return Search(self.volume.crop(box), self.host.crop(box), self.lungs, self.dtype, self.fusion, is_part=True)

    def accepts(self, mark: Mark) -> bool:
        """Whether a mark lies in the scan, reaches a lung, and is of a size for the view that it was seen in."""
        if (mark.step_mm > 1 and mark.diameter_mm < MASS_FROM_MM) or not self.volume.grid.contains(mark.center_lps_mm):
            return False
        return self.lungs is None or self.lungs.touches(
            mark.center_lps_mm, mark.diameter_mm / 2 + self.fusion.beyond_lung_mm
        )

    def _bounds(self, step_mm: float) -> list[np.ndarray]:
        if self.lungs is None or self.is_part:
            return [self.volume.grid.bounds_lps_mm]
        if step_mm == 1:
            return self.lungs.bounds_lps_mm
        corners = np.concatenate(self.lungs.bounds_lps_mm)  # A mass may lie mostly outside the aerated lung.
        return [np.stack([corners.min(0) - MASS_FROM_MM, corners.max(0) + MASS_FROM_MM])]

    def _sample(self, grid: Grid) -> Volume:
        def in_slabs(depth: int) -> Volume:
            image = torch.empty(grid.shape, dtype=self.dtype, device=self.volume.data.device)
            for start in range(0, len(image), depth):
                slab = (slice(start, start + depth), slice(None), slice(None))
                image[slab] = normalize(self.volume.resample(grid.crop(slab)))
            return Volume(image, grid)

        in_cache = max(1, _SLAB_VOXELS // (grid.shape[1] * grid.shape[2]))
        return retrying_smaller(in_slabs, in_cache if self.volume.data.is_cpu else grid.shape[0])
