"""All that is known about one scan in the end, for the writers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from data_prep.reading.scan import Scan
from data_prep.volume import Volume
from nodule_cad.clinical.nodule import Nodule, Seen
from nodule_cad.detection.lobe_map import Lobes
from nodule_cad.detection.lung_mask import Lungs
from nodule_cad.store.results import Result


@dataclass(frozen=True, eq=False)
class Examined:
    """A result with its voxels. The masks are on the scan's own grid, indexed [k, j, i]."""

    result: Result
    scan: Scan
    lungs: Lungs | None
    nodules: list[Nodule]
    candidate_logits: Volume | None = None
    lobes: Lobes | None = None
    then: Mapping[str, Seen] = field(default_factory=dict)  # For each track, the scan that it was compared with.

    def lung_mask(self) -> np.ndarray | None:
        """1 right, 2 left; None when the whole volume was searched."""
        return self._lung_mask

    def lobe_mask(self) -> np.ndarray | None:
        """1 to 5 for RUL, RML, RLL, LUL and LLL; None when the lungs were not divided."""
        if self.lobes is None or self._lung_mask is None:
            return None
        return self.lobes.on(self.scan.volume.grid, self._lung_mask)

    def nodule_mask(self, *, numbered: bool = True) -> np.ndarray:
        """Each finding's number, or else 1 for all of them."""
        mask = np.zeros(self.scan.volume.grid.shape, np.uint8)
        for nodule in self.nodules:
            mask[nodule.box][nodule.mask] = nodule.finding.number if numbered else 1
        return mask

    def candidate_mask(self) -> np.ndarray | None:
        """1 where the candidate network, run alone, gives over one half."""
        if self.candidate_logits is None:
            return None
        marked = Volume(self.candidate_logits.data > 0, self.candidate_logits.grid)
        mask = marked.resample(self.scan.volume.grid, nearest=True, fill=0).cpu().numpy().view(np.uint8)
        return mask

    @cached_property
    def _lung_mask(self) -> np.ndarray | None:
        return self.lungs.on(self.scan.volume.grid) if self.lungs else None
