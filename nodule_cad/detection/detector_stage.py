"""The 3D detector: one pass over the lungs, one over a coarse view for masses, and a second look at the best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from custom_nets import JointDetector
from custom_nets.joint3d.boxes import STRIDE, decode
from custom_nets.joint3d.network import kept_proposals
from data_prep.geometry import Box, Grid, as_point
from data_prep.volume import Volume
from nodule_cad import options
from nodule_cad.detection.finite import FiniteCheck
from nodule_cad.detection.looks import LOOKS, SPARE_VOXELS, Look, Sighting
from nodule_cad.detection.marks import Mark, distinct
from nodule_cad.detection.runtime import Loaded, retrying_smaller
from nodule_cad.detection.search import Search
from nodule_cad.detection.tiles import tiles

_LOOKS_AT_ONCE = {"cpu": 16, "cuda": 256}
_SMALLEST_TILE = 1 << 21
_FAR_PENALTY = 100  # Logits lost for each voxel that a box lies too far from its mark.


class _Boxes(NamedTuple):
    logits: Tensor
    boxes: Tensor


class _Job(NamedTuple):
    """One look at one mark."""

    index_of_mark: int
    mark: Mark
    cube: Tensor
    look: Look


@dataclass(frozen=True, kw_only=True)
class DetectorStage:
    """Up to `max_proposals` anchors propose, if their logit reaches `lowest_logit`.

    Of each network's proposals, the best `always_judged` get a second look, and the others from `judged_from_logit`.
    That averages `first_looks` cubes of `look_side` voxels, and up to `looks` for a mark from `more_looks_from_logit`.
    With `looks` at 0, it is only taken for marks that another network proposed. The determiner then gives its verdict
    on the marks from `verdict_from_logit`.
    """

    coarse_step_mm: int | None
    second_stage: bool
    max_proposals: int
    lowest_logit: float
    always_judged: int
    judged_from_logit: float
    look_side: int
    first_looks: int
    looks: int
    more_looks_from_logit: float
    verdict_from_logit: float
    tile_voxels: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "second_stage", options.flag("second_stage", self.second_stage))
        options.number("looks", options.whole_number("looks", self.looks, minimum=0), 0, len(LOOKS))
        for name in ("max_proposals", "always_judged", "first_looks", "tile_voxels"):
            options.whole_number(name, getattr(self, name))
        for name in ("lowest_logit", "judged_from_logit", "more_looks_from_logit", "verdict_from_logit"):
            options.number(name, getattr(self, name), -100, 100)

    def propose(self, network: Loaded[JointDetector], search: Search) -> list[Mark]:
        """Best first."""
        marks = retrying_smaller(partial(self._in_tiles, network, search), self.tile_voxels, _SMALLEST_TILE)
        best = sorted(marks, key=lambda mark: -(mark.detector or 0))[: self.max_proposals]
        return distinct(list(filter(search.accepts, best)))

    def worth_judging(self, marks: Sequence[Mark], proposer: str) -> list[Mark]:
        """Of the marks that the network named `proposer` gave, best first."""
        others = marks[self.always_judged :]
        return [*marks[: self.always_judged], *(m for m in others if getattr(m, proposer) > self.judged_from_logit)]

    def judge(self, network: Loaded[JointDetector], search: Search, marks: Sequence[Mark]) -> list[Mark]:
        """Score and centre each mark afresh, whichever network proposed it."""
        if not marks or (not self.looks and all(mark.detector is not None for mark in marks)):
            return list(marks)
        grids, cubes = search.cubes(marks, self.look_side + SPARE_VOXELS, [mark.step_mm for mark in marks])
        sightings: list[list[Sighting]] = [[] for _ in marks]
        first_count, chosen = min(self.first_looks, max(self.looks, 1)), list(range(len(marks)))
        for looks in (LOOKS[:first_count], LOOKS[first_count : self.looks]):
            jobs = [_Job(index, marks[index], cubes[index], look) for index in chosen for look in looks]
            seen = retrying_smaller(partial(self._in_batches, network, jobs), _LOOKS_AT_ONCE[cubes.device.type])
            for job, sighting in zip(jobs, seen, strict=True):
                sightings[job.index_of_mark].append(sighting)
            chosen = [index for index in chosen if Sighting.mean(sightings[index]).logit > self.more_looks_from_logit]
        judged = []
        for mark, grid, mean in zip(marks, grids, map(Sighting.mean, sightings), strict=True):
            center = as_point(grid.lps_from_kji(mean.center_kji))
            judged.append(
                replace(mark, center_lps_mm=center, diameter_mm=mean.side * mark.step_mm, detector=mean.logit)
            )
        return judged

    def _in_tiles(self, network: Loaded[JointDetector], search: Search, tile_voxels: int) -> list[Mark]:
        parts = [
            (search.view(step), tile, core)
            for step in filter(None, (1.0, self.coarse_step_mm))
            for box in search.boxes(step, network.module.multiple)
            for tile, core in tiles(box, tile_voxels, network.module.halo, network.module.multiple)
        ]
        check = FiniteCheck("detector")
        outputs = [tensor for part in parts for stage in self._in_tile(network, check, *part) for tensor in stage]
        found = iter(check.transfer_to_host(*outputs))
        return [
            mark
            for view, tile, _ in parts
            for mark in self._as_marks(
                view.grid.crop(tile), _Boxes(next(found), next(found)), _Boxes(next(found), next(found))
            )
        ]

    def _in_tile(
        self, network: Loaded[JointDetector], check: FiniteCheck, view: Volume, tile: Box, core: Box
    ) -> tuple[_Boxes, _Boxes]:
        """The best boxes as they were proposed, and as they were refined."""
        heads, features = network.module, check.record(network.run(view.data[tile][None, None]))
        scored = check.record(heads.score_anchors(features))
        _keep_peaks(scored[0, :, 0].view(*features.shape[2:], -1), tile, core)
        (logits,), (boxes,) = heads.best_boxes(scored, features, self.max_proposals)
        if boxes.is_cpu:  # A GPU refines them all sooner than it hears from the host which of them stay.
            kept = kept_proposals(logits, boxes, self.lowest_logit)
            logits, boxes = logits[kept], boxes[kept]
        owners = torch.zeros_like(logits, dtype=torch.long)
        return _Boxes(logits, boxes), self._refined(heads, check, features, logits, boxes, owners)

    def _as_marks(self, grid: Grid, proposed: _Boxes, refined: _Boxes) -> list[Mark]:
        kept, step = kept_proposals(*proposed, self.lowest_logit), float(grid.spacing_kji_mm[0].round(3))
        return [
            Mark(as_point(grid.lps_from_kji(center_kji)), side * step, step, detector=logit)
            for logit, (*center_kji, side) in zip(
                refined.logits[kept].tolist(), refined.boxes[kept].tolist(), strict=True
            )
        ]

    def _refined(
        self, heads: JointDetector, check: FiniteCheck, features: Tensor, logits: Tensor, boxes: Tensor, owners: Tensor
    ) -> _Boxes:
        """The mean of the two stages."""
        if not self.second_stage or not len(boxes):
            return _Boxes(logits, boxes)
        second, offsets = map(check.record, heads.refine(features, boxes, owners))
        return _Boxes((logits + second) / 2, (boxes + decode(offsets, boxes)) / 2)

    def _in_batches(self, network: Loaded[JointDetector], jobs: list[_Job], count: int) -> list[Sighting]:
        if not jobs:
            return []
        check = FiniteCheck("detector")
        seen = [self._look(network, check, jobs[start : start + count]) for start in range(0, len(jobs), count)]
        logits, boxes = check.transfer_to_host(*map(torch.cat, zip(*seen, strict=True)))
        return [
            Sighting(job.look.cube_from_view(box[:3], self.look_side), float(box[3]), logit)
            for job, box, logit in zip(jobs, boxes.numpy(), logits.tolist(), strict=True)
        ]

    def _look(self, network: Loaded[JointDetector], check: FiniteCheck, jobs: list[_Job]) -> _Boxes:
        """For each job, the best box near its mark."""
        side, heads = self.look_side, network.module
        features = check.record(network.run(torch.stack([job.look.view(job.cube, side) for job in jobs])[:, None]))
        scored = check.record(heads.score_anchors(features)).float()
        anchors = heads.anchor_boxes(torch.arange(scored.shape[1], device=scored.device), features)
        logits, boxes = scored[..., 0], decode(scored[..., 1:], anchors)

        middle_kji = np.full(3, (side + SPARE_VOXELS - 1) / 2)
        middles = boxes.new_tensor([job.look.view_from_cube(middle_kji, side).tolist() for job in jobs])
        reach = boxes.new_tensor([[max(3.0, 0.4 * job.mark.diameter_mm / job.mark.step_mm)] for job in jobs])
        too_far = ((boxes[..., :3] - middles[:, None]).norm(dim=-1) - reach).clamp_(min=0)
        owners, best = torch.arange(len(jobs), device=boxes.device), (logits - _FAR_PENALTY * too_far).argmax(dim=1)

        return self._refined(heads, check, features, logits[owners, best], boxes[owners, best], owners)


def _keep_peaks(logits: Tensor, tile: Box, core: Box) -> None:
    """Strike out, in place, each anchor of [k, j, i, size] that does not top its 27 cells or lies outside the core.

    Otherwise the many anchors on one mass would crowd out the nodules elsewhere.
    """
    inner = tuple(
        slice((own.start - whole.start) // STRIDE, (own.stop - whole.start) // STRIDE)
        for own, whole in zip(core, tile, strict=True)
    )
    peaks = torch.full(logits.shape[:3], torch.inf, device=logits.device)
    peaks[inner] = F.max_pool3d(logits.amax(dim=-1)[None].float(), 3, stride=1, padding=1)[0][inner]
    logits.masked_fill_(logits < peaks[..., None], -torch.inf)
