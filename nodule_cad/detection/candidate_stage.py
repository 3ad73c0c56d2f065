"""The cascade's candidates: connected blobs in the candidate network's map of the lung-masked image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from scipy import ndimage, special
from torch import Tensor

from custom_nets import CandidateUNet
from data_prep.geometry import Grid, as_point, equivalent_diameter_mm
from data_prep.volume import Volume
from nodule_cad import options
from nodule_cad.detection.finite import FiniteCheck
from nodule_cad.detection.marks import Mark, distinct
from nodule_cad.detection.runtime import Loaded, retrying_smaller
from nodule_cad.detection.search import Search
from nodule_cad.detection.slices import label_slices
from nodule_cad.devices import to_host

_PATCH_SIDE, _MIDDLE = 32, 4  # Voxels that a second opinion sees across, and those that it is about.
_SURROUNDINGS = 24  # Slices. The 3D detector makes one proposal within about 12 mm.


@dataclass(frozen=True, kw_only=True)
class CandidateStage:
    """Keeps the `count` best blobs whose probability reaches `floor`. None is taken to be under `smallest_mm`."""

    coarse_step_mm: int | None
    floor: float
    count: int
    smallest_mm: float

    def __post_init__(self) -> None:
        options.number("floor", self.floor, 0.001, 0.999)
        options.whole_number("count", self.count)

    def logits(self, network: Loaded[CandidateUNet], search: Search, step_mm: float = 1) -> Volume:
        view = search.view(step_mm)
        if search.lungs is None:
            return Volume(label_slices(network, view.data)[0], view.grid)
        region = search.lungs.with_margin.to(view.data.device).resample(view.grid, nearest=True, fill=0)
        return Volume(label_slices(network, view.data * region, region)[0], view.grid)

    def propose(self, network: Loaded[CandidateUNet], search: Search) -> list[Mark]:
        """Best first."""
        steps = list(filter(None, (1, self.coarse_step_mm)))
        maps = [self.logits(network, search, step) for step in steps]
        check = FiniteCheck("candidate")
        masks = check.transfer_to_host(*(check.record(logits.data) > self._lowest for logits in maps))
        places = [np.flatnonzero(mask) for mask in masks]
        values = to_host(
            *(one.data.flatten()[torch.from_numpy(at)].float() for one, at in zip(maps, places, strict=True))
        )
        marks = chain.from_iterable(map(self._blobs, (logits.grid for logits in maps), steps, places, values))
        return distinct(sorted(filter(search.accepts, marks), key=lambda mark: -(mark.candidate or 0)))[: self.count]

    def second(
        self, network: Loaded[CandidateUNet], search: Search, strong: Sequence[Mark], faint: Sequence[Mark]
    ) -> list[Mark]:
        """What another network may have missed, best first.

        That is each of its `faint` marks whose middle reaches `floor` here, and each blob beside a `strong` one, which
        may have outshone it.
        """
        grids, surroundings = self._patches(network, search, strong, _SURROUNDINGS)
        _, patches = self._patches(network, search, faint, _MIDDLE)
        middle = slice((patches.shape[-1] - _MIDDLE) // 2, (patches.shape[-1] + _MIDDLE) // 2)
        check = FiniteCheck("candidate")
        peaks = check.record(patches)[..., middle, middle].flatten(1).amax(dim=1)
        surroundings, peaks = check.transfer_to_host(check.record(surroundings), peaks)
        scored = zip(faint, peaks.tolist(), strict=True)
        found = [replace(mark, candidate=peak) for mark, peak in scored if peak > self._lowest]
        for mark, grid, logits in zip(strong, grids, surroundings.flatten(1), strict=True):
            flat = np.flatnonzero(logits > self._lowest)
            found += filter(search.accepts, self._blobs(grid, mark.step_mm, flat, logits[flat]))
        return distinct([*strong, *sorted(found, key=lambda mark: -(mark.candidate or 0))])[len(strong) :]

    def _patches(
        self, network: Loaded[CandidateUNet], search: Search, marks: Sequence[Mark], slices: int
    ) -> tuple[list[Grid], Tensor]:
        """The logits of at least so many slices about each mark, as [mark, k, j, i]."""
        module, context = network.module, network.module.context()
        side, depth = max(_PATCH_SIDE, module.multiple), -(-slices // module.slices_out) * module.slices_out
        if not marks:
            return [], torch.zeros(0, depth, side, side, device=search.volume.data.device)
        grids, image = search.cubes(marks, (depth + 2 * context, side, side), [mark.step_mm for mark in marks])
        if search.lungs:
            regions = [search.lungs.with_margin.resample(grid, nearest=True, fill=0) for grid in grids]
            image *= torch.stack(regions).to(image.device)

        def labelled(count: int) -> Tensor:
            return torch.cat([module.label_stack(part, network.run)[:, 0] for part in image.split(count)]).float()

        inner = (slice(context, context + depth), slice(0, side), slice(0, side))
        return [grid.crop(inner) for grid in grids], retrying_smaller(labelled, len(marks))

    @property
    def _lowest(self) -> float:
        return math.log(self.floor / (1 - self.floor))

    def _blobs(self, grid: Grid, step_mm: float, flat: np.ndarray, logits: Tensor) -> list[Mark]:
        """From the voxels that reach the floor, by their flat indices."""
        if not len(flat):
            return []
        values = logits.numpy()
        kji = np.column_stack(np.unravel_index(flat, grid.shape))
        cells = tuple((kji // 2).T)
        coarse = np.zeros(np.array(grid.shape) // 2 + 1, bool)
        coarse[cells] = True
        labels, count = ndimage.label(coarse)
        blob, peaks = labels[cells] - 1, np.full(count, -np.inf)
        np.maximum.at(peaks, blob, values)
        share = special.expit(values) / special.expit(peaks)[blob]
        weights = share**4
        centers = (
            np.column_stack([np.bincount(blob, weights * line) for line in kji.T]) / np.bincount(blob, weights)[:, None]
        )
        sizes = np.bincount(blob, share > 0.5) * grid.voxel_mm3
        return [
            Mark(
                as_point(grid.lps_from_kji(centers[index])),
                max(self.smallest_mm, equivalent_diameter_mm(sizes[index])),
                step_mm,
                candidate=float(peaks[index]),
            )
            for index in np.argsort(-peaks)[: 3 * self.count]
        ]
