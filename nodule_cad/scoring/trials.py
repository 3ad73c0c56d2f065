"""Running a config's chain over annotated scans and crops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from tqdm import tqdm

from data_prep.annotations.tables import Sphere
from data_prep.errors import InputError, Unavailable
from data_prep.reading.scan import Scan
from data_prep.training_set.cases import Case
from nodule_cad.detection.marks import Mark
from nodule_cad.scoring.composite import cut_at_random
from nodule_cad.scoring.froc import ScanScore, score_scan
from nodule_cad.store.results import Candidate

Examine = Callable[..., Mapping[str, Any]]  # A `Chain`.


@dataclass(frozen=True, eq=False)
class Trial:
    """One scan's marks beside its reference. A crop counts for its first nodule only, and for no false positive.

    `marks` are the rows that `candidates.csv` would hold. `judged` gives, by probability, the logits behind each.
    """

    is_crop: bool
    nodules: Sequence[Sphere]
    excluded: Sequence[Sphere]
    marks: Sequence[Candidate]
    judged: Mapping[float, Mark]
    refusal: str | None = None

    @classmethod
    def run(
        cls,
        chain: Examine,
        scan: Scan,
        nodules: Sequence[Sphere],
        excluded: Sequence[Sphere],
        crop_seed: Sequence[int] | None = None,
    ) -> Trial:
        """`crop_seed` is given for a crop. A refused scan misses all its nodules."""
        if is_crop := crop_seed is not None:
            scan = replace(scan, volume=cut_at_random(scan.volume, np.random.default_rng(crop_seed)))
            nodules = nodules[:1]
        try:
            item = chain(scan, is_crop=is_crop)
        except Unavailable:
            raise
        except InputError as error:
            return cls(is_crop, nodules, excluded, [], {}, f"{scan.id}: {error}")
        judged = {mark.probability: mark for mark in item["measured"].marked.marks}
        return cls(is_crop, nodules, excluded, item["examined"].result.candidates, judged)

    @cached_property
    def score(self) -> ScanScore:
        rows = np.array([[*mark.center_lps_mm, mark.probability] for mark in self.marks])
        return score_scan(rows, self.nodules, self.excluded, searched=not self.refusal)

    @property
    def is_searched_scan(self) -> bool:
        """Only these count towards the false positives a scan."""
        return not (self.is_crop or self.refusal)

    def hitting(self) -> list[Candidate | None]:
        """The best mark on each nodule."""
        by_score = {mark.probability: mark for mark in self.marks}
        return [by_score.get(score) for score in self.score.hits.tolist()]

    def false(self) -> list[Candidate]:
        return [] if self.is_crop else [self.marks[index] for index in self.score.false]


def trials_of(chain: Examine, cases: Sequence[Case], seed: int = 0) -> Iterator[Trial]:
    for index, case in enumerate(tqdm(cases, unit="case")):
        yield Trial.run(chain, case.scan(), case.nodules, case.excluded, (seed, index) if case.is_crop else None)
