"""The determiner, run only around marks: its verdict on each, and the outline of a finding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from custom_nets import DeterminerUNet
from custom_nets.cascade.chain import HAND_OVERS, candidate_ball
from data_prep.geometry import Grid
from data_prep.volume import Volume
from nodule_cad import options
from nodule_cad.detection.finite import FiniteCheck
from nodule_cad.detection.marks import Mark
from nodule_cad.detection.runtime import Loaded, retrying_smaller
from nodule_cad.detection.search import Search

_PLANES = ((0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 2, 1))  # Axial, coronal, sagittal. Each is its own inverse.
_SLABS_AT_ONCE = {"cpu": 64, "cuda": 2048}

CandidateMap = Callable[[Mark, Grid], Tensor]  # The candidate network's probabilities about a mark, on a grid.


@dataclass(frozen=True, kw_only=True)
class DeterminerStage:
    """Looks at a cube of `side` voxels in up to three `planes`, zoomed out until a mark is `nodule_voxels` wide.

    `hand_over` says what shows it the candidate: a `ball` of the mark's size, or the candidate network's `map`.
    """

    side: int
    nodule_voxels: float
    planes: int
    hand_over: str

    def __post_init__(self) -> None:
        options.number("planes", options.whole_number("planes", self.planes), 1, len(_PLANES))
        options.one_of("hand_over", self.hand_over, HAND_OVERS)

    def judge(
        self, network: Loaded[DeterminerUNet], search: Search, marks: Sequence[Mark], candidate_map: CandidateMap
    ) -> list[Mark]:
        def verdicts(count: int) -> list[float]:
            groups = (marks[start : start + count] for start in range(0, len(marks), count))
            return [verdict for group in groups for verdict in self._verdicts(network, search, group, candidate_map)]

        judged = zip(marks, retrying_smaller(verdicts, max(len(marks), 1)), strict=True)
        return [replace(mark, determiner=verdict) for mark, verdict in judged]

    def outlines(
        self, network: Loaded[DeterminerUNet], search: Search, marks: Sequence[Mark], candidate_map: CandidateMap
    ) -> list[Volume]:
        """The share of each voxel that is nodule, in a cube about each mark. They are on the host."""
        grids, images, candidates = self._cubes(search, marks, candidate_map)
        check = FiniteCheck("determiner")
        shares = map(partial(self._outline, network, check), marks, grids, images.split(1), candidates.split(1))
        return list(map(Volume, check.transfer_to_host(*shares), grids))

    def _outline(
        self,
        network: Loaded[DeterminerUNet],
        check: FiniteCheck,
        mark: Mark,
        grid: Grid,
        image: Tensor,
        candidate: Tensor,
    ) -> Tensor:
        reach = min(self.side // 2, round(0.7 * mark.diameter_mm / grid.spacing_kji_mm[0]) + 2)
        positions = range(self.side // 2 - reach, self.side // 2 + reach)
        total = torch.zeros(image.shape, device=image.device)
        for order in _PLANES[: self.planes]:
            slabs = network.module.slabs(image.permute(order), candidate.permute(order), list(positions))
            logits = check.record(_run(network, slabs))
            total.permute(order)[0, positions.start : positions.stop] += logits[:, -1].float().sigmoid()
        return total[0].div_(self.planes)

    def _verdicts(
        self, network: Loaded[DeterminerUNet], search: Search, marks: Sequence[Mark], candidate_map: CandidateMap
    ) -> list[float]:
        """The mean over the middle slice of each plane, and of its mirror image."""
        _, image, candidate = self._cubes(search, marks, candidate_map)
        views = [(image.permute(order), candidate.permute(order)) for order in _PLANES[: self.planes]]
        views += [(cubes.flip(1, 2, 3), shown.flip(1, 2, 3)) for cubes, shown in views]
        slabs = torch.cat([network.module.slabs(cubes, shown, [self.side // 2]) for cubes, shown in views])
        check = FiniteCheck("determiner")
        logits = network.module.verdict(check.record(_run(network, slabs))).view(len(views), -1).mean(0)
        return check.transfer_to_host(logits)[0].tolist()

    def _cubes(
        self, search: Search, marks: Sequence[Mark], candidate_map: CandidateMap
    ) -> tuple[list[Grid], Tensor, Tensor]:
        """Each mark's grid, the images on them, and what is handed over."""
        steps = [max(1.0, mark.diameter_mm / self.nodule_voxels) for mark in marks]
        grids, image = search.cubes(marks, self.side, steps)
        if self.hand_over == "map":
            return grids, image, torch.stack(list(map(candidate_map, marks, grids))).to(image.dtype)
        balls = [
            [*grid.kji_from_lps(mark.center_lps_mm).tolist(), mark.diameter_mm / step]
            for grid, mark, step in zip(grids, marks, steps, strict=True)
        ]
        return grids, image, candidate_ball(torch.tensor(balls, device=image.device), image).to(image.dtype)


def _run(network: Loaded[DeterminerUNet], slabs: Tensor) -> Tensor:
    def in_parts(count: int) -> Tensor:
        return torch.cat([network.run(part) for part in slabs.split(count)])

    return retrying_smaller(in_parts, min(len(slabs), _SLABS_AT_ONCE[slabs.device.type]))
