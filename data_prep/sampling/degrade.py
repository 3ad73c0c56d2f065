"""Simulating other scanners: thicker slices, softer or sharper kernels, and a lower dose."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_NOISE_BANK = 1 << 22


def degrade(hu: Tensor, rng: np.random.Generator, voxel_mm: float, thickest_mm: float) -> Tensor:
    if rng.random() < 0.5:
        hu = hu + noise(rng, hu.shape) * (90 * rng.random() ** 2)
    if rng.random() < 0.5:
        strength = rng.uniform(-0.25, 0.15) / voxel_mm
        hu = _kernel(hu.shape[1], strength) @ hu @ _kernel(hu.shape[2], strength)
    if rng.random() < 0.3 and thickest_mm > voxel_mm:
        thickness = 1 + (thickest_mm / voxel_mm - 1) * rng.random() ** 1.5
        hu = thicken(hu, thickness, rng.random())
    return hu.mul(gain := rng.uniform(0.94, 1.06)).add_(rng.uniform(-25, 25) + 500 * (gain - 1))


def thicken(hu: Tensor, thickness: float, phase: float) -> Tensor:
    """Average into slices that are this many voxels thick, and interpolate back."""
    fine = np.arange(len(hu))
    thick = (np.arange(-1, len(hu) / thickness + 1) + phase) * thickness
    distance = np.abs(thick[:, None] - fine)
    average = ((thickness + 1) / 2 - distance).clip(0, 1)
    matrix = (1 - distance / thickness).clip(0).T @ average
    matrix /= matrix.sum(axis=1, keepdims=True)
    return (torch.from_numpy(matrix).float() @ hu.flatten(1)).view(hu.shape)


def noise(rng: np.random.Generator, shape: Sequence[int]) -> Tensor:
    """White noise of deviation 1. Reading it from a fixed bank is several times faster than drawing it."""
    count = int(np.prod(shape))
    if count >= _NOISE_BANK:
        return torch.from_numpy(rng.standard_normal(tuple(shape), np.float32))
    start = int(rng.integers(_NOISE_BANK - count))
    return _noise_bank()[start : start + count].view(*shape)


def patchy(rng: np.random.Generator, slab: Tensor, most_patches: int) -> Tensor:
    """Smooth noise, the same on each slice."""
    return F.interpolate(noise(rng, (1, 1, *rng.integers(4, most_patches, 2))), slab.shape[1:], mode="bicubic")[0]


@cache
def _noise_bank() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(_NOISE_BANK, np.float32))


def _kernel(size: int, strength: float) -> Tensor:
    """A symmetric matrix that blurs when `strength` is positive and sharpens when it is negative."""
    neighbours = np.eye(size, k=1, dtype=np.float32) + np.eye(size, k=-1, dtype=np.float32)
    return torch.from_numpy(strength * neighbours + np.diag(1 - strength * neighbours.sum(axis=1))).float()
