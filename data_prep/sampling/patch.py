"""One finished training sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from data_prep.errors import InputError
from data_prep.geometry import Grid, as_shape
from data_prep.sampling.draft import Data, Draft
from data_prep.sampling.hard_places import Place
from data_prep.sampling.stock import LARGEST_VOXELS, MASS_FROM_MM
from data_prep.volume import Volume

_UNWANTED_MARGIN = 1.3  # A nodule that is not to be learnt here is ignored, with this times its diameter.


@dataclass(frozen=True, eq=False)
class Patch:
    """`image` is [k, j, i], and each of `maps` is [channel, k, j, i].

    `nodules`, `ignored` and `focus` are rows of (k, j, i, diameter) in the patch's voxels.
    """

    image: Tensor
    maps: dict[str, Tensor]
    nodules: Tensor
    ignored: Tensor
    focus: Tensor
    case: int
    step: int
    to_case: np.ndarray
    replayed: Place | None = None

    @classmethod
    def of(cls, data: Data) -> Patch:
        """From what the transforms give. Where one of MONAI's moved the image, the maps and the nodules follow it."""
        if not isinstance(data, dict) or "warp" not in data:
            raise InputError("train#preprocessing needs a transform that warps, and must give one patch for each draw.")
        draft: Draft = data["draft"]
        cutout, grid = draft.cutout, _grid(data["image"])
        to_cutout = data["warp"].to_source @ grid.kji_to_lps
        nodules, ignored = _in_patch(cutout.nodules, to_cutout), _in_patch(cutout.ignored, to_cutout)
        shape, cutout_shape = np.array(grid.shape), np.array(cutout.hu.shape)

        was_read = ((cutout.nodules[:, :3] >= 0) & (cutout.nodules[:, :3] <= cutout_shape - 1)).all(1)
        is_inside = ((nodules[:, :3] >= 1) & (nodules[:, :3] <= shape - 2)).all(1)
        suits_the_step = (cutout.nodules[:, 3] * cutout.step >= MASS_FROM_MM) | (cutout.step == 1)
        wanted = was_read & is_inside & suits_the_step & (nodules[:, 3] <= LARGEST_VOXELS)
        ignored = np.concatenate([ignored, nodules[~wanted] * [1, 1, 1, _UNWANTED_MARGIN]])
        near = (np.abs(ignored[:, :3] - shape / 2) < shape / 2 + ignored[:, 3:]).all(1)

        maps = {key: _on(grid, data[key]) for key in draft.map_keys}
        if "lungs" in draft.maps and grid.kji_to_lps[2, 2] < 0:  # A mirrored right lung is a left one.
            key = draft.map_keys[draft.maps.index("lungs")]
            maps[key] = maps[key].flip(0)
        to_case = to_cutout[:3] * cutout.step
        to_case[:, 3] += cutout.start_kji
        return cls(
            image=_plain(data["image"])[0].contiguous(),
            maps=maps,
            nodules=torch.from_numpy(nodules[wanted]).float(),
            ignored=torch.from_numpy(ignored[near]).float(),
            focus=torch.from_numpy(_in_patch(np.append(draft.focus, draft.diameter)[None], to_cutout)[0]).float(),
            case=draft.case,
            step=cutout.step,
            to_case=to_case,
            replayed=draft.replayed,
        )

    def place(self, box: Sequence[float]) -> Place:
        k, j, i = (self.to_case @ [*box[:3], 1]).tolist()
        return Place(self.case, self.step, k, j, i, float(box[3] * np.linalg.norm(self.to_case[:, 2])))


def _in_patch(spheres: np.ndarray, to_cutout: np.ndarray) -> np.ndarray:
    """Rows of (k, j, i, diameter), from the cutout's voxels to the patch's."""
    inverse = np.linalg.inv(to_cutout)
    diameters = spheres[:, 3] / abs(np.linalg.det(to_cutout)) ** (1 / 3)
    return np.column_stack([spheres[:, :3] @ inverse[:3, :3].T + inverse[:3, 3], diameters])


def _grid(values: Tensor) -> Grid:
    """Where its voxels lie in the patch as it was warped. MONAI's transforms keep that in a tensor's `affine`."""
    affine = getattr(values, "affine", None)
    return Grid(as_shape(values.shape[1:]), np.eye(4) if affine is None else affine.numpy())


def _plain(values: Tensor) -> Tensor:
    return values.as_subclass(Tensor).float()


def _on(grid: Grid, values: Tensor) -> Tensor:
    own = _grid(values)
    if own.shape == grid.shape and np.array_equal(own.kji_to_lps, grid.kji_to_lps):
        return _plain(values)
    return torch.stack([Volume(channel, own).resample(grid) for channel in _plain(values)])
