"""Real nodules lifted out of their scans, made-up ones, and blending either into another lung."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from data_prep.geometry import equivalent_diameter_mm
from data_prep.sampling.cutout import Cutout
from data_prep.sampling.degrade import noise
from data_prep.training_set.cases import Case

_LUNG_HU, _TISSUE_HU = -850.0, 40.0
_OTHER_AXES = ((1, 2), (0, 2), (0, 1))
_SOLID = _TISSUE_HU - _LUNG_HU


@dataclass(frozen=True)
class Lesion:
    """A cube with the lesion in its middle: how much denser than lung it is, in HU, and its share of each voxel."""

    contrast: Tensor
    mask: Tensor

    @classmethod
    def ellipsoid(cls, rng: np.random.Generator, diameter: float) -> Lesion:
        radii = diameter / 2 * np.exp(rng.uniform(-0.3, 0.3, 3))
        side = 2 * int(radii.max()) + 5
        points = (np.moveaxis(np.indices((side,) * 3), 0, -1) - side // 2) @ Rotation.random(None, rng).as_matrix()
        level = np.linalg.norm(points / radii, axis=-1)
        depth = (1 - level) * (level + 1e-6) / (np.linalg.norm(points / radii**2, axis=-1) + 1e-6)
        mask = torch.from_numpy((depth + 0.5).clip(0, 1)).float()
        return cls(_blurred(mask, rng.uniform(0.2, 0.7)) * _SOLID, mask)

    def flipped(self, rng: np.random.Generator) -> Lesion:
        axes = [axis for axis in range(3) if rng.random() < 0.5]
        return Lesion(self.contrast.flip(axes), self.mask.flip(axes))

    def faded(self, rng: np.random.Generator) -> Lesion:
        """As ground glass, at times with a solid core."""
        haze = _blurred(self.contrast, rng.uniform(0.5, 1.2)) * rng.uniform(0.2, 0.5)
        if rng.random() < 0.4:
            margin = round(len(haze) * rng.uniform(0.15, 0.33))
            core = F.interpolate(self.contrast[None, None], len(haze) - 2 * margin, mode="trilinear")[0, 0]
            haze = haze.maximum(F.pad(core, [margin] * 6))
        return Lesion(haze, self.mask)

    def as_mass(self, rng: np.random.Generator, diameter: float) -> Lesion:
        """Its shape at another size, filled with soft tissue."""
        side = max(3, round(len(self.mask) * diameter / self.diameter))
        mask = F.interpolate(self.mask[None, None], size=side, mode="trilinear")[0, 0]
        mask = mask.sub_(0.5).mul_(max(1.0, side / len(self.mask))).add_(0.5).clamp_(0, 1)
        return Lesion(mask * (_SOLID + rng.uniform(-25, 25) + noise(rng, mask.shape) * rng.uniform(5, 40)), mask)

    @property
    def diameter(self) -> float:
        return equivalent_diameter_mm(float(self.mask.sum()))

    def blend(self, into: Cutout, center: np.ndarray, where: Tensor | None = None) -> np.ndarray:
        """Fill what is air with the lesion, and leave vessels and walls as they are, so that there is no seam.

        Returns the centre and diameter of the part that shows.
        """
        corner = np.rint(center).astype(int) - len(self.mask) // 2
        low = corner.clip(0, into.hu.shape)
        high = np.maximum((corner + len(self.mask)).clip(0, into.hu.shape), low)
        there, here = tuple(map(slice, low, high)), tuple(map(slice, low - corner, high - corner))
        air = ((_TISSUE_HU - into.hu[there]) / _SOLID).clamp_(0, 1.2)
        into.hu[there] += self.contrast[here] * (air if where is None else air * where[there])
        shown = self.mask[here] * (air * 3 - 0.5).clamp_(0, 1)
        if into.mask is not None:
            into.mask[there] = torch.maximum(into.mask[there], shown)
        if (volume := float(shown.sum())) < 1:
            return np.append(center, 0.0)
        middle = [shown.sum(others).numpy() @ np.arange(shown.shape[axis]) for axis, others in enumerate(_OTHER_AXES)]
        return np.append(low + np.array(middle) / volume, equivalent_diameter_mm(volume))


@lru_cache(maxsize=1024)
def lift(case: Case, nodule: int) -> Lesion:
    sphere = case.nodules[nodule]
    side = 2 * int(0.7 * sphere.diameter_mm) + 7
    center = case.grid.kji_from_lps(sphere.center_lps_mm)
    cutout = Cutout.around(case, center, side, 1, with_mask=True)
    assert cutout.mask is not None
    before = side // 2 - np.rint(cutout.from_case(center)).astype(int).clip(0, side // 2)
    widths = [(lead, side - lead - size) for lead, size in zip(before, cutout.hu.shape, strict=True)]
    mask = torch.from_numpy(np.pad(cutout.mask.numpy(), widths))
    contrast = torch.from_numpy(np.pad((cutout.hu - _LUNG_HU).clamp(min=0).numpy(), widths))
    return Lesion(contrast * (_blurred(mask, 0.8) * 3).clamp(max=1), mask)


def _blurred(values: Tensor, sigma: float) -> Tensor:
    return torch.from_numpy(ndimage.gaussian_filter(values.numpy(), sigma, truncate=2.5))
