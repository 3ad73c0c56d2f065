"""Finding the same place in two scans of one patient, by the pattern of the lungs' vessels."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.geometry import Grid, Point, as_point
from data_prep.volume import Volume
from nodule_cad.clinical.block_matching import best_shift, block_shifts, blurred, pattern, weighted_blur
from nodule_cad.clinical.coverage import without_blank_ends
from nodule_cad.detection.lung_mask import Lungs

_STEP_MM, _FIELD_STEP_MM, _MARGIN_MM = 2.0, 8.0, 12.0
_CLIP_HU = (-1000, -100)  # The chest wall is all one value, since the lungs slide along the ribs.
_WINDOW_MM = 9.0  # The deviation of the Gaussian within which two scans' vessels are compared.
_NO_DETAIL = 0.006  # In thousands of HU: about what noise leaves in lung without vessels.


class _Level(NamedTuple):
    """Voxels are `coarser` times 2 mm. The rest is for `block_shifts`."""

    coarser: int
    every: int
    side: int
    reach: int


_LEVELS = (_Level(3, 4, 9, 7), _Level(2, 4, 9, 5), _Level(2, 4, 7, 4), _Level(1, 7, 11, 4), _Level(1, 6, 9, 3))


@dataclass(frozen=True, eq=False)
class LungImage:
    """A scan's lungs at 2 mm. `channels` are its density, 1 in the lungs, and 1 where the scan has data."""

    channels: Tensor
    grid: Grid
    scanned: Grid
    _patterns: dict[int, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, volume: Volume, lungs: Lungs | None) -> LungImage:
        corners = np.concatenate(lungs.bounds_lps_mm) if lungs else volume.grid.bounds_lps_mm
        grid = Grid.covering(np.stack([corners.min(0) - _MARGIN_MM, corners.max(0) + _MARGIN_MM]), _STEP_MM, 6)
        fine = Grid.centered(np.multiply(grid.shape, 2), grid.bounds_lps_mm.mean(axis=0), _STEP_MM / 2)
        density = _pooled(volume.resample(fine).clamp_(*_CLIP_HU), 2).sub_(_CLIP_HU[1]).div_(1000)
        scanned = without_blank_ends(volume)
        in_view = Volume(torch.ones(()).expand(scanned.shape), scanned).resample(grid, nearest=True, fill=0)
        lung = in_view
        if lungs:
            lung = Volume(torch.from_numpy(lungs.codes > 0), lungs.field.grid).resample(grid, nearest=True, fill=0)
            density *= (blurred(lung.float(), 2) * 5).clamp_(max=1)  # The windpipe and the bowel would mislead.
        return cls(torch.stack([density, lung * in_view, in_view]), grid, scanned)

    def pattern_at(self, coarser: int) -> tuple[Tensor, Tensor]:
        """Its detail and its lungs, on voxels that are so many times larger."""
        if coarser not in self._patterns:
            density, lung, in_view = _pooled(self.channels, coarser)
            self._patterns[coarser] = pattern(density, in_view), lung
        return self._patterns[coarser]


@dataclass(frozen=True, eq=False)
class Registration:
    """`field` is how far each voxel of `grid` lies from its place in the target, as [3, k, j, i] in LPS millimetres."""

    source: LungImage
    target: LungImage
    grid: Grid
    field: Tensor

    @classmethod
    def between(cls, source: LungImage, target: LungImage) -> Registration:
        """A shift of the whole, and then of ever smaller blocks."""
        fixed, moving = (
            pattern(hu, view, sigma=4) for hu, _, view in (_pooled(one.channels, 3) for one in (source, target))
        )
        first = target.grid.lps_from_kji(3 * best_shift(fixed, moving).numpy())
        grid = Grid.covering(np.add(source.grid.bounds_lps_mm, [[-_FIELD_STEP_MM], [_FIELD_STEP_MM]]), _FIELD_STEP_MM)
        shift = torch.from_numpy(first - source.grid.lps_from_kji([0, 0, 0])).float()
        registration = cls(source, target, grid, shift[:, None, None, None].expand(3, *grid.shape))
        for level in _LEVELS:
            registration = registration._improved(level)
        return registration

    def forward(self, point_lps_mm: Point) -> Point:
        return as_point(point_lps_mm + self._moved_by(point_lps_mm))

    def backward(self, point_lps_mm: Point) -> Point:
        guess = point_lps_mm - self.field.mean(dim=(1, 2, 3)).numpy()
        for _ in range(12):
            guess = 0.3 * guess + 0.7 * (point_lps_mm - self._moved_by(as_point(guess)))
        return as_point(guess)

    @cached_property
    def agreement(self) -> float:
        """The correlation of the two scans at 6 mm, once lined up, where both have data."""
        (ours, _, our_view), (theirs, _, their_view) = (_pooled(one, 3) for one in (self.source.channels, self._warped))
        shared = (our_view > 0.9) & (their_view > 0.9)
        return float(torch.corrcoef(torch.stack([ours[shared], theirs[shared]]))[0, 1]) if shared.sum() > 1 else 0.0

    def likeness(self, point_lps_mm: Point, apart_from_mm: float = 0) -> float:
        """How alike the vessels about a place of the source are in both: 1 if the same, and near 0 if unrelated.

        What lies within `apart_from_mm` of the place does not count, since a nodule may have changed.
        """
        window_mm = _WINDOW_MM + apart_from_mm / 2
        box = self.source.grid.box_around(np.add(point_lps_mm, [[-2.5 * window_mm], [2.5 * window_mm]]))
        distance = torch.from_numpy(np.linalg.norm(self.source.grid.crop(box).points_lps_mm() - point_lps_mm, axis=-1))
        weights = torch.exp(-((distance / window_mm) ** 2) / 2) * (distance > apart_from_mm)
        return float(_likeness((self._products[(slice(None), *box)] * weights).sum(dim=(1, 2, 3))))

    @cached_property
    def usual_likeness(self) -> float:
        """The median over the lungs that both scans show. Two people's lungs can be lined up, but not their vessels."""
        sums = blurred(_pooled(self._products, 3), _WINDOW_MM / 3 / _STEP_MM)
        return float(_likeness(sums[:, sums[3] > 0.3]).median().nan_to_num())

    def _improved(self, level: _Level) -> Registration:
        ours, lung = self.source.pattern_at(level.coarser)
        theirs, their_view = _pooled(self._warp(self.target.channels[::2]), level.coarser)
        settings = {"every": level.every, "side": level.side, "reach": level.reach}
        shifts = block_shifts(ours, pattern(theirs, their_view), lung * their_view, **settings)
        step_mm, first = level.coarser * _STEP_MM, self.source.grid.lps_from_kji([(level.coarser - 1) / 2] * 3)
        lattice = Grid.axial(shifts.shape[1:], first, level.every * step_mm)
        added = torch.stack([Volume(part, lattice).resample(self.grid) for part in shifts.flip(0) * step_mm])
        field = added + _sampled(self.field, self.grid, _points(self.grid) + added)
        return Registration(self.source, self.target, self.grid, field)

    @cached_property
    def _warped(self) -> Tensor:
        return self._warp(self.target.channels)

    def _warp(self, channels: Tensor) -> Tensor:
        """From the target's grid to the source's."""
        coarse = _points(self.grid) + self.field
        places = torch.stack([Volume(part, self.grid).resample(self.source.grid) for part in coarse])
        return _sampled(channels, self.target.grid, places, outside="zeros")

    @cached_property
    def _products(self) -> Tensor:
        """Of the two scans' fine detail well inside the lungs: their product, their squares, and 1 where it counts."""
        inside = (blurred(self.source.channels[1] * self._warped[1], 1) > 0.9).float()
        both = torch.stack([self.source.channels[0], self._warped[0]])
        ours, theirs = (weighted_blur(both, inside, 0.7) - weighted_blur(both, inside, 2)) * inside
        return torch.stack([ours * theirs, ours * ours, theirs * theirs, inside])

    def _moved_by(self, point_lps_mm: Point) -> np.ndarray:
        place = torch.tensor(point_lps_mm, dtype=torch.float32).view(3, 1, 1, 1)
        return _sampled(self.field, self.grid, place).flatten().numpy()


def _likeness(sums: Tensor) -> Tensor:
    """A correlation that tends to 1 where neither scan has any detail to disagree about."""
    product, ours, theirs, weight = sums
    floor = _NO_DETAIL**2 * weight
    return (product + floor) / ((ours * theirs).sqrt() + floor + 1e-12)


def _pooled(values: Tensor, factor: int) -> Tensor:
    """Means over cubes of the last three axes, whose sides are multiples of `factor`."""
    for axis in (-3, -2, -1) if factor > 1 else ():
        first, *others = values.unflatten(axis, (-1, factor)).unbind(axis)
        values = sum(others, first) / factor
    return values


def _points(grid: Grid) -> Tensor:
    return torch.from_numpy(grid.points_lps_mm()).float().movedim(-1, 0)


def _sampled(channels: Tensor, grid: Grid, places_lps_mm: Tensor, outside: str = "border") -> Tensor:
    """From [channel, k, j, i] on an axial grid, at places given as [3, k, j, i]."""
    low, high = torch.from_numpy(grid.bounds_lps_mm).float()
    unit = (places_lps_mm.movedim(0, -1) - low).mul_(2 / (high - low)).sub_(1)
    return F.grid_sample(channels[None], unit[None], padding_mode=outside, align_corners=True)[0]
