"""Whole lungs with their lobes, one at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy.spatial.transform import Rotation
from torch import Tensor

from data_prep.errors import InputError
from data_prep.geometry import Box, as_shape, bounding_box
from data_prep.lung_codes import LEFT, LOBES, LOBES_OF, RIGHT
from data_prep.sampling.cutout import Cutout
from data_prep.sampling.degrade import noise
from data_prep.sampling.draft import Data, Draft
from data_prep.sampling.stock import Stock
from data_prep.sampling.warp import Warp
from data_prep.training_set.cases import Case


@dataclass(frozen=True, kw_only=True)
class LobeSampler:
    """One lung in voxels of `step_mm`, each the mean of those at 1 mm. The share `right` are right lungs."""

    step_mm: int
    right: float

    def draw(self, stock: Stock, rng: np.random.Generator) -> Draft:
        labelled = [index for index in stock.scans if stock.cases[index].has_lobes]
        if not labelled:
            raise InputError("This training needs lobes, and the prepared data has none. Prepare it with --lobe-masks.")
        index = labelled[rng.integers(len(labelled))]
        case, sides = stock.cases[index], (RIGHT, LEFT) if rng.random() < self.right else (LEFT, RIGHT)
        box, hu, lobes = next(filter(None, (_lung(case, side, self.step_mm) for side in sides)))
        cutout = Cutout(case, box, self.step_mm, hu.clone(), np.empty((0, 4)), np.empty((0, 4)), None)
        middle = (np.array(hu.shape) - 1) / 2
        return Draft(
            stock=stock, rng=rng, case=index, cutout=cutout, focus=middle, diameter=0.0, maps=("lobes",), lobes=lobes
        )


@dataclass(frozen=True, kw_only=True)
class DeformLungd:
    """Mirrors a left lung, then scales, turns and bends it. The label has a channel for each of the five lobes.

    Points move by about `bend_mm`. The share `cut_short` lose their top or their base, as a short scan does.
    """

    shape: Sequence[int]
    bend_mm: float
    cut_short: float

    def __call__(self, data: Data) -> Data:
        draft = Draft.of(data)
        if draft.lobes is None:
            raise InputError("DeformLungd needs a whole lung, which only LobeSampler gives.")
        rng, hu, shape = draft.view_rng, draft.cutout.hu, as_shape(self.shape)
        mirror = np.array([1, 1, -1 if draft.lobes.max() >= LOBES["LUL"] else 1])
        steps = mirror * np.exp(rng.uniform(-0.08, 0.15) + rng.uniform(-0.13, 0.13, 3))
        warp = Warp(shape, draft.focus + rng.uniform(-4, 4, 3), (np.array(shape) - 1) / 2, steps)
        grid = self._sampling_grid(warp, np.array(hu.shape), self.bend_mm / draft.cutout.step, rng)
        image = F.grid_sample(hu[None, None], grid, "bilinear", "border", align_corners=True)[0]
        lobes = F.grid_sample(draft.lobes[None, None].float(), grid, "nearest", align_corners=True)[0]
        if rng.random() < self.cut_short:
            lost = round(shape[0] * rng.uniform(0.15, 0.55))
            lobes[:, slice(0, lost) if rng.random() < 0.5 else slice(-lost, None)] = 0
        image += rng.uniform(-50, 80)  # A deeper or a shallower breath.
        label = lobes == torch.tensor(list(LOBES.values()))[:, None, None, None]
        return {**data, "warp": warp, "image": image, "label": label}

    def _sampling_grid(self, warp: Warp, source_shape: np.ndarray, bend: float, rng: np.random.Generator) -> Tensor:
        """As `grid_sample` takes it. It is smooth, so it is worked out at a few knots."""
        knots = (17, 13, 11)
        lines = [np.linspace(0, side - 1, count) for side, count in zip(warp.shape, knots, strict=True)]
        offsets = (np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1) - warp.at) * warp.steps
        points = offsets @ Rotation.from_rotvec(rng.normal(0, 0.1, 3)).as_matrix() + warp.focus
        for count, size in ((4, bend), (7, bend / 2)):
            moves = F.interpolate(noise(rng, (1, 3, count, count, count)), knots, mode="trilinear", align_corners=True)
            points += moves[0].movedim(0, -1).numpy() * size
        unit = torch.from_numpy(2 * points / np.maximum(source_shape - 1, 1) - 1).float().flip(-1)
        return F.interpolate(unit.movedim(-1, 0)[None], warp.shape, mode="trilinear", align_corners=True).movedim(1, -1)


@lru_cache(maxsize=64)
def _lung(case: Case, side: int, step: int) -> tuple[Box, Tensor, Tensor] | None:
    """Its box in the case, its Hounsfield units and its lobes; None if that lung is not there."""
    lobes = case.array("lobes")
    own = np.isin(lobes, [LOBES[name] for name in LOBES_OF[side]], kind="table")
    if not own.any():
        return None
    box = bounding_box(own, margin=2 * step)
    hu = F.avg_pool3d(torch.from_numpy(case.array("image")[box]).float()[None], step, ceil_mode=True)[0]
    coarse = tuple(slice(part.start, part.stop, step) for part in box)
    return coarse, hu, torch.from_numpy(lobes[coarse] * own[coarse])
