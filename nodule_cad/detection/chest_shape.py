"""The shape of the air in the lungs. It shows how many lungs there are, and which way up the chest lies.

It asks the lung network only where to look. Tissue that it took for lung, and the sides that it gave, do not count.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

_AERATED_HU, _BONE_HU = -300, 150
_SLIVER_DIP, _MEDIASTINUM_DIP = 0.05, 0.2  # Of the tallest hump. Between two whole lungs, the dip is over 0.5.
_SMALLER_LUNG_SHARE = 0.2
_UPSIDE_DOWN_TAPER = 1.1  # The right way up, whole lungs have 0.6 to 0.9.
_BONE_IN_FRONT, _CLOSER_IN_FRONT = 1.3, 2.0
_SPINE_REACH_MM, _MIDLINE_REACH_MM = 24, 16


@dataclass(frozen=True, eq=False)
class ChestShape:
    """`hu` and the mask `lung` lie on one axial grid with cubic voxels of `step_mm`."""

    hu: np.ndarray
    lung: np.ndarray
    step_mm: float

    @property
    def is_one_piece(self) -> bool:
        """Whether there is not even a sliver of a second lung."""
        return bool(self._dips.max() < _SLIVER_DIP)

    @property
    def has_two_lungs(self) -> bool:
        """Two lungs are two humps of air from right to left, with the mediastinum between them."""
        _, _, i = self._air
        share = np.mean(i < self._dips.argmax())
        return bool(self._dips.max() >= _MEDIASTINUM_DIP and min(share, 1 - share) >= _SMALLER_LUNG_SHARE)

    @property
    def height_mm(self) -> float:
        return float(np.ptp(self._air[0]) * self.step_mm)

    @property
    def is_wider_at_the_top(self) -> bool:
        """The apexes of two lungs lie closer together than their bases."""
        k, _, i = self._air
        low, high = np.quantile(k, (0.15, 0.85))
        from_middle = np.abs(i - self._dips.argmax())
        return bool(from_middle[k >= high].mean() > _UPSIDE_DOWN_TAPER * from_middle[k <= low].mean())

    @property
    def has_spine_in_front(self) -> bool:
        """The spine is bone at every height, and it keeps the lungs further apart than the breastbone does."""
        k, j, i = self._air
        middle, reach = round(np.quantile(i, (0.02, 0.98)).mean()), round(_SPINE_REACH_MM / self.step_mm)
        slab = self.hu[k.min() : k.max() + 1, :, max(middle - reach, 0) : middle + reach + 1]
        bone = ndimage.uniform_filter((slab > _BONE_HU).sum(axis=2).astype(float), (3, 5))
        in_front, behind = np.split(np.quantile(bone, 0.15, axis=0), [int(np.median(j))])
        at_midline = np.abs(i - middle) * self.step_mm <= _MIDLINE_REACH_MM
        front, back = np.quantile(j, (0.1, 0.9))
        # The small constants keep each ratio near 1 where there is next to nothing to compare.
        more_bone = (in_front.sum() + 3) / (behind.sum() + 3)
        closer = (at_midline[j <= front].mean() + 0.003) / (at_midline[j >= back].mean() + 0.003)
        return bool(more_bone > _BONE_IN_FRONT and closer < _CLOSER_IN_FRONT)

    @cached_property
    def _air(self) -> tuple[np.ndarray, ...]:
        """The indices (k, j, i) of the aerated voxels."""
        aerated = self.lung & (self.hu < _AERATED_HU)
        return np.nonzero(aerated if aerated.any() else self.lung)

    @cached_property
    def _dips(self) -> np.ndarray:
        """For each column from right to left, how much less air it has than the humps on both sides of it."""
        air = ndimage.uniform_filter1d(np.bincount(self._air[2], minlength=self.hu.shape[2]).astype(float), 3)
        rims = np.minimum(np.maximum.accumulate(air), np.maximum.accumulate(air[::-1])[::-1])
        return (rims - air) / air.max()
