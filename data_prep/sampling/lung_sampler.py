"""Slabs of whole axial slices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from data_prep.errors import InputError
from data_prep.geometry import as_shape
from data_prep.lung_codes import LEFT, RIGHT
from data_prep.sampling.cutout import Cutout
from data_prep.sampling.draft import Data, Draft
from data_prep.sampling.stock import Stock
from data_prep.sampling.warp import Warp

_WHOLE_SLICE = 9999


@dataclass(frozen=True, kw_only=True)
class LungSampler:
    """Slabs for patches of `shape` at `step_mm`, whose label is the lungs.

    With `on_nodules`, that share has a nodule in its middle slice, and the label is the nodules. That is for training
    the whole cascade.
    """

    shape: Sequence[int]
    step_mm: int
    on_nodules: float = 0.0

    def draw(self, stock: Stock, rng: np.random.Generator) -> Draft:
        if not stock.scans:
            raise InputError("This training needs whole scans, and the prepared data has only crops. Add scans.")
        index = stock.scans[rng.integers(len(stock.scans))]
        case, center = stock.cases[index], stock.lung_point(rng, index)
        with_nodule = rng.random() < self.on_nodules
        if real := with_nodule and bool(case.nodules) and rng.random() < 0.5:
            center = case.grid.kji_from_lps(case.nodules[rng.integers(len(case.nodules))].center_lps_mm)
        elif not with_nodule and rng.random() < 0.25:
            center[0] = rng.random() * case.shape[0]
        slab = (self.shape[0] + 2, _WHOLE_SLICE, _WHOLE_SLICE)
        cutout = Cutout.around(case, center, slab, self.step_mm, with_mask=self.on_nodules > 0)
        codes = cutout.lung_codes()
        return Draft(
            stock=stock,
            rng=rng,
            case=index,
            cutout=cutout,
            focus=cutout.from_case(center),
            diameter=0.0,
            maps=("nodules", "lungs") if self.on_nodules else ("lungs",),
            wants_lesion=with_nodule and not real,
            lungs=torch.stack([codes == RIGHT, codes == LEFT]).float(),
        )


@dataclass(frozen=True, kw_only=True)
class WarpSlicesd:
    """Scales, mirrors and turns a slab in its plane. The patch lies about the draft's focus if that is `centered`.

    Otherwise it lies about the chest, but the share `one_sided` ends near the midline, as a scan of one lung does.
    """

    shape: Sequence[int]
    centered: bool = False
    one_sided: float = 0.0

    def __call__(self, data: Data) -> Data:
        draft = Draft.of(data)
        rng, cutout = draft.rng, draft.cutout
        flip = rng.choice([-1.0, 1.0])
        steps = np.array([1, 1, flip]) * np.exp(rng.uniform(-0.17, 0.17) + rng.uniform(-0.08, 0.08, 3))
        if not self.centered:
            draft.focus[1:] = np.array(cutout.hu.shape[1:]) / 2 + rng.normal(0, 25 / cutout.step, 2)
            if rng.random() < self.one_sided:
                draft.focus[2] += rng.choice([-1, 1]) * self.shape[2] * rng.uniform(0.3, 0.55)
        spin = rng.normal(0, 0.12) + np.pi * (rng.random() < 0.05)
        if draft.lungs is not None and (flip < 0) != (np.cos(spin) < 0):  # A mirrored right lung is a left one.
            draft.lungs = draft.lungs.flip(0)
        middle = (np.array(self.shape) - 1) / 2
        return {**data, **draft.warped(Warp(as_shape(self.shape), draft.focus, middle, steps, spin))}
