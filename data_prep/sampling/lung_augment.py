"""The transforms that teach the lung network what is lung and what is not. Each changes a draft of axial slices."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from data_prep.errors import InputError
from data_prep.sampling.degrade import noise, patchy
from data_prep.sampling.draft import Data, Draft
from data_prep.volume import AIR_HU

_BODY_FROM_HU = -500


@dataclass(frozen=True, kw_only=True)
class _LungTransform:
    """Acts on the share `prob` of the drafts."""

    prob: float = 1.0

    def __call__(self, data: Data) -> Data:
        draft = Draft.of(data)
        if draft.lungs is None:
            raise InputError(f"{type(self).__name__} needs whole slices, which only LungSampler gives.")
        if draft.rng.random() < self.prob:
            self.change(draft, draft.cutout.hu, draft.lungs, draft.rng)
        return data

    def change(self, draft: Draft, hu: Tensor, lungs: Tensor, rng: np.random.Generator) -> None:
        raise NotImplementedError


class AddDiseased(_LungTransform):
    """What thresholding would cut out of a lung: bullae, haze, and masses on its edge. The labels stay as they are."""

    def change(self, draft: Draft, hu: Tensor, lungs: Tensor, rng: np.random.Generator) -> None:
        lung = lungs.sum(0)
        middle = lung[len(lung) // 2].numpy() > 0
        inner = np.logical_and.reduce([np.roll(middle, shift, axis) for shift in (2, -2) for axis in (0, 1)])
        edge = np.argwhere(middle & ~inner)
        if not len(edge):
            return
        if rng.random() < 0.2:  # Without vessels, as in a bulla, lung looks like the air in the trachea or outside.
            bare = (3 * patchy(rng, lung, 8) + rng.uniform(-1, 6)).clamp(0, 1) * lung
            hu.lerp_(rng.uniform(-980, -800) + noise(rng, lung.shape) * rng.uniform(0, 20), bare)
        if rng.random() < 0.2:
            haze = patchy(rng, lung, 24) * rng.uniform(0.3, 1) + rng.uniform(-0.5, 0.4)
            hu += haze.clamp(0, rng.uniform(0.3, 0.85)) * lung * (40 - hu).clamp(min=0)
        for _ in range(rng.choice([0, 1, 2, 3], p=[0.35, 0.35, 0.2, 0.1])):
            diameter = 8 * 10 ** rng.random() / draft.cutout.step
            offset, mass = rng.normal(0, diameter / 6, 3), draft.stock.mass(rng, diameter)
            mass.blend(draft.cutout, np.append(len(lung) // 2, edge[rng.integers(len(edge))]) + offset, lung)


class RemoveLungd(_LungTransform):
    """Fills one lung with fluid, as after its removal, and clears its label."""

    def change(self, draft: Draft, hu: Tensor, lungs: Tensor, rng: np.random.Generator) -> None:
        lung = lungs[0 if rng.random() < 0.5 else 1]
        with_rim = F.max_pool2d(lung, 3, stride=1, padding=1)
        fluid = rng.uniform(0, 45) + noise(rng, hu.shape) * rng.uniform(5, 25)
        hu.lerp_(hu.maximum(fluid), with_rim)
        lung.zero_()


class AddBeddingd(_LungTransform):
    """Wraps the body in patches of something as light as lung, at times with a dense cover, as a mattress has."""

    def change(self, draft: Draft, hu: Tensor, lungs: Tensor, rng: np.random.Generator) -> None:
        body = ndimage.binary_fill_holes(((hu > _BODY_FROM_HU) | (lungs.sum(0) > 0)).any(dim=0).numpy())
        distance_mm = torch.from_numpy(ndimage.distance_transform_edt(~body) * draft.cutout.step).float()
        thickness_mm = rng.uniform(10, 50) * (patchy(rng, hu, 7)[0] + rng.uniform(0, 1)).clamp(0, 1.5)
        filling = rng.uniform(-950, -600) + patchy(rng, hu, 80) * rng.uniform(0, 150)
        outside = distance_mm > 0
        hu.copy_(torch.where(outside & (distance_mm < thickness_mm), hu.maximum(filling), hu))
        if rng.random() < 0.5:
            cover = outside & (thickness_mm > 0) & ((distance_mm - thickness_mm).abs() < rng.uniform(1, 3))
            hu.masked_fill_(cover, rng.uniform(-400, 300))


class NarrowViewd(_LungTransform):
    """A round or square field of view that cuts the lungs, as one aimed at the heart or at one lung does."""

    def change(self, draft: Draft, hu: Tensor, lungs: Tensor, rng: np.random.Generator) -> None:
        step_mm, plane = draft.cutout.step, hu.shape[1:]
        center = np.array(plane) / 2 + rng.normal(0, (12, 35)) / step_mm
        offsets = np.moveaxis(np.indices(plane), 0, -1) - center
        distance = np.linalg.norm(offsets, ord=2 if rng.random() < 0.6 else np.inf, axis=-1)
        outside = torch.from_numpy(distance * step_mm > rng.uniform(75, 145))
        hu.masked_fill_(outside, AIR_HU)
        lungs.masked_fill_(outside, 0)
