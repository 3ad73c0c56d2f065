"""The shapes that are rare among the annotated nodules: lobed, drawn out, spiculated and hollow."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.sampling.degrade import noise
from data_prep.sampling.lesions import Lesion

_HOLLOW_FROM_VOXELS, _SPICULES_FROM_VOXELS = 9, 8
_SPICULE_HU = 600


def made_irregular(lesion: Lesion, rng: np.random.Generator, *, fine: bool) -> Lesion:
    """Spicules are drawn only on a `fine` grid, since a coarse one would not show them."""
    lesion = _bent(lesion, rng)
    if lesion.diameter > _HOLLOW_FROM_VOXELS and rng.random() < (0.2 if fine else 0.6):
        lesion = _hollowed(lesion, rng)
    if fine and lesion.diameter > _SPICULES_FROM_VOXELS and rng.random() < 0.5:
        lesion = _spiculated(lesion, rng)
    return lesion


def _bent(lesion: Lesion, rng: np.random.Generator) -> Lesion:
    """Stretched along one direction at the same volume, and rippled."""
    side = len(lesion.mask) + 2 * round(0.15 * lesion.diameter)
    along, stretch = _direction(rng), 1.6 ** rng.random()
    matrix = np.sqrt(stretch) * np.eye(3) + (1 / stretch - np.sqrt(stretch)) * np.outer(along, along)
    ripples = _smooth_noise(rng, 3, int(rng.integers(4, 8)), side).movedim(0, -1) * rng.uniform(0.06, 0.2)
    points = _offsets(side) @ torch.from_numpy(matrix).float() + ripples * lesion.diameter
    both = torch.stack([lesion.contrast, lesion.mask])[None]
    contrast, mask = F.grid_sample(both, points[None] * 2 / len(lesion.mask), align_corners=False)[0]
    return Lesion(contrast, mask)


def _hollowed(lesion: Lesion, rng: np.random.Generator) -> Lesion:
    """The cavity stays part of the outline, as radiologists draw it."""
    side, radius = len(lesion.mask), lesion.diameter / 2
    distance = (_offsets(side) - torch.from_numpy(rng.normal(0, 0.12 * radius, 3)).float()).norm(dim=-1)
    cavity = (radius * (rng.uniform(0.3, 0.75) + 0.12 * _smooth_noise(rng, 1, 6, side)[0]) - distance).clamp(0, 1)
    return Lesion(lesion.contrast * (1 - 1.1 * cavity), lesion.mask)


def _spiculated(lesion: Lesion, rng: np.random.Generator) -> Lesion:
    """Thin strands that fade outwards. They are no part of the outline."""
    points, radius = _offsets(len(lesion.mask)), lesion.diameter / 2
    directions = torch.from_numpy(np.array([_direction(rng) for _ in range(rng.integers(6, 24))])).float()
    along = (points @ directions.T).amax(dim=-1)
    across_squared = points.square().sum(dim=-1) - along.square()
    strands = torch.exp(-across_squared / rng.uniform(0.5, 1.5)) * (1.8 - along / radius).clamp(0, 1)
    outside = strands * (along > 0.7 * radius) * min(_SPICULE_HU, float(lesion.contrast.max()))
    return Lesion(lesion.contrast.maximum(outside), lesion.mask)


def _direction(rng: np.random.Generator) -> np.ndarray:
    vector = rng.normal(size=3)
    return vector / np.linalg.norm(vector)


def _offsets(side: int) -> Tensor:
    """Of each voxel of a cube from its middle, as [k, j, i, 3]. The last axis is in `grid_sample`'s order."""
    steps = torch.arange(side) - (side - 1) / 2
    return torch.stack(torch.meshgrid(steps, steps, steps, indexing="ij")[::-1], dim=-1)


def _smooth_noise(rng: np.random.Generator, channels: int, knots: int, side: int) -> Tensor:
    return F.interpolate(noise(rng, (1, channels, knots, knots, knots)), side, mode="trilinear")[0]
