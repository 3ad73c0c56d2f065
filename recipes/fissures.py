"""Finding a fissure without labels: a filter for thin sheets, and the smooth surface that collects most of them."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.interpolate import RBFInterpolator
from torch import Tensor

from data_prep.geometry import Grid
from data_prep.volume import Volume

_ALONG_MM = 2  # The grid's step along the fissure. Across it, the step is 1 mm.
_REACH_MM = 65  # How far a fissure may lie from the plane where it is expected.
_VESSEL_HU, _SIDE_MM = 220, 3
_PLATE = range(-4, 5)
_SLOPES = np.arange(-0.9, 0.91, 0.3)
_KNOT_STEP = 4


@dataclass(frozen=True)
class Surface:
    """`height` is the first index of `grid` at which it lies. A sheet shows over `seen_cm2` of it."""

    grid: Grid
    height: np.ndarray
    seen_cm2: float

    def above_mm(self, points_lps_mm: np.ndarray) -> np.ndarray:
        k, j, i = self.grid.kji_from_lps(points_lps_mm).T
        return k - ndimage.map_coordinates(self.height, [j, i], order=1, mode="nearest")


def find_fissure(hu: Volume, lung: Volume, region: Volume, tilt_degrees: float, share_below: float) -> Surface:
    """It is expected near the plane, tilted up towards the back, that has `share_below` of the `region` under it.

    In the rest of the `lung`, beyond another fissure, it may run anywhere.
    """
    grid = _grid_about_plane(region, np.radians(tilt_degrees), share_below)
    in_lung = _blurred(lung.resample(grid, fill=0), (2, 1, 1)) > 0.9
    inside = in_lung & (region.resample(grid, fill=0) > 0.5)
    contrast, vessels = _contrast(hu, grid, inside)
    sheets = _sheets(contrast, inside)
    from_plane = (torch.arange(grid.shape[0]) / _REACH_MM - 1)[:, None, None]
    score = 0.08 * sheets - 0.18 * torch.where(inside, vessels, 0.1) - 0.15 * from_plane**2
    score[in_lung & ~inside] = 0.06  # About what a surface collects from noise.
    height = _smoothed(_best_heights(score, stiffness=0.06), score, inside)
    for reach in (20, 8):  # Along a surface that is nearly right, the fissure is nearly flat and stands out more.
        levels = torch.from_numpy(height).round().long() + torch.arange(-reach, reach + 1)[:, None, None]
        levels = levels.clamp(0, grid.shape[0] - 1)
        best = _best_heights(score.gather(0, levels), stiffness=0.1)
        height = _smoothed(levels.gather(0, best[None])[0], score, inside)
    on_it = torch.from_numpy(height).round().long().clamp(0, grid.shape[0] - 1)[None]
    seen = (_within(sheets, 1).gather(0, on_it)[inside.gather(0, on_it)] - 3).clamp(0, 1).numpy()
    slant = np.sqrt(1 + np.sum(np.square(np.gradient(height, _ALONG_MM)), axis=0))[inside.gather(0, on_it)[0].numpy()]
    return Surface(grid, height, float(seen @ slant) * _ALONG_MM**2 / 100)


def _grid_about_plane(region: Volume, tilt: float, share_below: float) -> Grid:
    axes = np.array([[0, -np.sin(tilt), np.cos(tilt)], [0, np.cos(tilt), np.sin(tilt)], [1, 0, 0]])
    points = region.grid.lps_from_kji(3 * np.argwhere(region.numpy()[::3, ::3, ::3])) @ axes.T
    low, high = points.min(axis=0), points.max(axis=0)
    low[0], high[0] = np.quantile(points[:, 0], share_below) + np.array([-_REACH_MM, _REACH_MM])
    steps = np.array([1, _ALONG_MM, _ALONG_MM])
    return Grid.from_steps(((high - low) / steps).astype(int) + 1, low @ axes, axes * steps[:, None])


def _contrast(hu: Volume, grid: Grid, inside: Tensor) -> tuple[Tensor, Tensor]:
    """From -1 to 1, how much denser a voxel is than the lung about it; and from 0 to 1, how near vessels are."""
    shifts = itertools.product([0], *[(-0.25, 0.25)] * 2)
    steps = grid.kji_to_lps[:3, :3].T
    values = sum(hu.resample(Grid.from_steps(grid.shape, grid.lps_from_kji(shift), steps)) for shift in shifts) / 4
    vessel = (_blurred(values, (0.7, 0.3, 0.3)) > values[inside].median() + _VESSEL_HU) & inside
    clear = (inside & ~vessel).float()
    residual = values - _blurred(values * clear, (3, 1.5, 1.5)) / _blurred(clear, (3, 1.5, 1.5)).clamp(min=1e-3)
    contrast = (residual / (1.5 * residual[clear > 0].abs().median())).clamp(-1, 1) * clear
    near = _blurred(vessel.float(), (3, 3, 3))
    return _blurred(contrast, (0.6, 0, 0)), (near / (2 * near[inside].mean())).clamp(max=1)


def _sheets(contrast: Tensor, inside: Tensor) -> Tensor:
    """How much denser a small plate about each voxel is than both its sides, at its best slope, in deviations."""

    def along(values: Tensor, axis: int, slope: float) -> Tensor:
        return sum(values.roll((round(slope * _ALONG_MM * n), n), (0, axis)) for n in _PLATE)

    best = torch.zeros_like(contrast)
    for first in _SLOPES:
        sticks = along(contrast, 1, first)
        for second in _SLOPES:
            plates = along(sticks, 2, second)
            best = best.maximum(plates - plates.roll(_SIDE_MM, 0).maximum(plates.roll(-_SIDE_MM, 0)))
    best -= best[inside].median()
    return (best / (1.5 * best[inside].abs().median())).clamp(-1, 6) * inside


def _best_heights(score: Tensor, stiffness: float) -> Tensor:
    """Semi-global matching: the best paths from four sides, where each millimetre up or down costs `stiffness`."""

    def swept(planes: Tensor) -> Tensor:
        total = planes.clone()
        for row in range(1, planes.shape[1]):
            before = F.pad(total[:, row - 1], (0, 0, 3, 3), value=-torch.inf).unfold(0, 7, 1)
            reached = (before - stiffness * torch.arange(-3, 4).abs() ** 1.5).amax(dim=-1)
            total[:, row] += reached - reached.amax(dim=0)
        return total

    def both_ways(planes: Tensor) -> Tensor:
        return swept(planes) + swept(planes.flip(1)).flip(1)

    first = both_ways(score) + both_ways(score.mT).mT
    spread = (first - first.amax(dim=0)).clamp(min=-8) * 0.03 + score  # A second round joins rows and columns.
    return (both_ways(spread) + both_ways(spread.mT).mT).argmax(dim=0)


def _smoothed(heights: Tensor, score: Tensor, inside: Tensor) -> np.ndarray:
    """A thin plate through the heights. It keeps to those with a clear sheet, and lets go of outliers."""
    strength, usable = (values.gather(0, heights[None])[0].numpy() for values in (score, inside))
    everywhere = np.argwhere(np.ones(heights.shape))
    knots = np.argwhere(usable[::_KNOT_STEP, ::_KNOT_STEP]) * _KNOT_STEP
    values, trust = heights.numpy()[tuple(knots.T)], strength[tuple(knots.T)].clip(0.06, 0.4) ** 2
    weights = trust
    for smoothing in (300, 100, 30, 10):
        plate = RBFInterpolator(knots, values, smoothing=smoothing / weights)
        weights = trust / (1 + ((plate(knots) - values) / 3) ** 2)
    return plate(everywhere).reshape(heights.shape)


def _within(values: Tensor, reach: int) -> Tensor:
    return torch.stack([values.roll(shift, 0) for shift in range(-reach, reach + 1)]).amax(dim=0)


def _blurred(values: Tensor, sigma: tuple[float, ...]) -> Tensor:
    return torch.from_numpy(ndimage.gaussian_filter(values.numpy(), sigma))
