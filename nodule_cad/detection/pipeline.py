"""The stages in order, from a scan to its marks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from scipy.special import expit
from torch import Tensor, nn

from data_prep.geometry import Grid
from data_prep.volume import Volume
from nodule_cad.detection.calibration import Calibration
from nodule_cad.detection.finite import FiniteCheck
from nodule_cad.detection.lobe_map import Lobes
from nodule_cad.detection.marks import Fusion, Mark, distinct
from nodule_cad.detection.outline_calibration import OutlineCalibration
from nodule_cad.detection.runtime import Loaded, Runtime, TorchRuntime
from nodule_cad.detection.search import Search
from nodule_cad.store.weights import weights_hash

NEEDS = {
    "lungs": ("lung",),
    "lobes": ("lung", "lobes"),
    "candidates": ("lung", "candidate"),
    "cascade": ("lung", "candidate", "determiner"),
    "joint3d": ("lung", "detector", "determiner"),
    "fused": ("lung", "candidate", "detector", "determiner"),
}
ANATOMY = ("lungs", "lobes")  # The modes that give no marks.
PROPOSERS = ("detector", "candidate")

Kept = TypeVar("Kept")


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline:
    """`networks` are trained; `stages` say how each is applied. The last three of `NEEDS` have a `calibration`, and
    the lobes' network besides.

    `own_preprocessing` holds what a network's own bundle does to a scan beyond reading it, where it does anything.
    """

    networks: Mapping[str, nn.Module]
    stages: Mapping[str, Any]
    fusion: Fusion
    mode: str
    search_region: str
    calibration: Calibration | None
    outline_calibration: OutlineCalibration
    threshold: float | None
    device: torch.device
    dtype: torch.dtype
    runtime: Runtime = field(default_factory=TorchRuntime)
    own_preprocessing: Mapping[str, Callable[[Volume], Volume]] = field(default_factory=dict)

    @cached_property
    def weights(self) -> dict[str, str]:
        return {part: weights_hash(network) for part, network in self.networks.items()}

    @cached_property
    def loaded(self) -> dict[str, Loaded]:
        return {part: self.runtime.load(network, self.device, self.dtype) for part, network in self.networks.items()}

    @torch.inference_mode()
    def search(self, volume: Volume, *, whole: bool = False) -> Search:
        """Move the scan to the device, and find its lungs unless the `whole` of it is searched."""
        on_device = volume.to(self.device)
        hosts = {part: prepare(volume) for part, prepare in self.own_preprocessing.items()}
        own = {part: seen.to(self.device) for part, seen in hosts.items()}
        lungs = None
        if not whole and self.search_region != "whole":
            lungs = self.stages["lung"](self.loaded["lung"], own.get("lung", on_device))
        search = Search(on_device, volume, lungs, self.dtype, self.fusion)
        search.by_part = {part: Search(seen, hosts[part], lungs, self.dtype, self.fusion) for part, seen in own.items()}
        return search

    @torch.inference_mode()
    def marks(self, search: Search) -> list[Mark]:
        """One for each lesion, best first."""
        proposed: list[Mark] = []
        faint: list[Mark] = []
        for part in (part for part in PROPOSERS if part in NEEDS[self.mode]):
            if part == "candidate" and self.mode == "fused" and self.fusion.second_opinions:
                asked = faint[: self.fusion.second_opinions]
                found = self.stages[part].second(self.loaded[part], search.for_part(part), proposed, asked)
            else:
                found = self.proposals(search, part)
            worth = self.stages["detector"].worth_judging(found, part) if "detector" in NEEDS[self.mode] else found
            proposed, faint = proposed + worth[: self.fusion.most_judged], found[len(worth) :]
        return self.fusion.one_for_each_lesion(filter(search.accepts, self.judged(search, distinct(proposed))))

    def proposals(self, search: Search, part: str) -> list[Mark]:
        """Of one of the `PROPOSERS`, best first."""
        return self.stages[part].propose(self.loaded[part], search.for_part(part))

    def judged(self, search: Search, marks: Sequence[Mark]) -> list[Mark]:
        """Each with its probability."""
        if self.calibration is None:
            return [replace(mark, probability=float(expit(mark.candidate))) for mark in marks]
        unlikely: list[Mark] = []
        if "detector" in NEEDS[self.mode]:
            stage = self.stages["detector"]
            marks = stage.judge(self.loaded["detector"], search.for_part("detector"), marks)
            unlikely = [replace(m, determiner=m.detector) for m in marks if m.detector < stage.verdict_from_logit]
            marks = [mark for mark in marks if mark.detector >= stage.verdict_from_logit]
        if self.mode != "joint3d":
            seen, candidate_map = search.for_part("determiner"), partial(self._candidate_map, search)
            marks = self.stages["determiner"].judge(self.loaded["determiner"], seen, marks, candidate_map)
        return [replace(mark, probability=self.calibration.probability(mark)) for mark in (*marks, *unlikely)]

    def outline(self, search: Search, mark: Mark) -> Volume:
        """The share of each voxel that is nodule, in a cube about the mark."""
        return self.outlines(search, [mark])[0]

    def outlines(self, search: Search, marks: Sequence[Mark]) -> list[Volume]:
        if not marks:
            return []
        seen, candidate_map = search.for_part("determiner"), partial(self._candidate_map, search)
        return self.stages["determiner"].outlines(self.loaded["determiner"], seen, marks, candidate_map)

    @torch.inference_mode()
    def lobes(self, search: Search) -> Lobes | None:
        if "lobes" not in self.networks or search.lungs is None:
            return None
        return self.stages["lobes"](self.loaded["lobes"], search.for_part("lobes").view(1), search.lungs)

    def candidate_logits(self, search: Search, step_mm: float = 1) -> Volume:
        logits = self.stages["candidate"].logits(self.loaded["candidate"], search.for_part("candidate"), step_mm)
        check = FiniteCheck("candidate")
        check.record(logits.data)
        check.transfer_to_host()
        return logits

    def _candidate_map(self, search: Search, mark: Mark, grid: Grid) -> Tensor:
        near = search.for_part("candidate").within(grid.bounds_lps_mm)
        logits = self.candidate_logits(near, mark.step_mm)
        return Volume(logits.data.float().sigmoid(), logits.grid).resample(grid, fill=0)


@dataclass(frozen=True, eq=False)
class Marked:
    """A searched scan. It keeps the `pipeline`, since outlines and second looks need the networks again.

    `volume` is what was searched, on the host.
    """

    pipeline: Pipeline
    volume: Volume
    search: Search
    marks: list[Mark]
    _memory: dict[Hashable, Any] = field(default_factory=dict)

    def remembered(self, key: Hashable, make: Callable[[], Kept]) -> Kept:
        """What is worked out from the scan alone is kept with it, so that a reader's correction is quick."""
        if key not in self._memory:
            self._memory[key] = make()
        return self._memory[key]

    @cached_property
    def lobes(self) -> Lobes | None:
        """Theirs is the last pass over the lungs."""
        lobes = self.pipeline.lobes(self.search)
        self.search.forget_views()
        return lobes
