"""A measured nodule, and the category that its history gives it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from typing import NamedTuple

import numpy as np

from data_prep.geometry import Box, Point
from data_prep.reading.scan import Scan
from nodule_cad.clinical.advice import nodule_suggestions
from nodule_cad.clinical.histories import assign_worst_category, find_benign_conflict, get_possible_histories
from nodule_cad.clinical.outline import Outline
from nodule_cad.store.results import BENIGN, Change, Finding, Sighting


class Seen(NamedTuple):
    """A place in one scan, and the finding there, if there is one."""

    scan: Scan
    center_lps_mm: Point
    finding: Finding | None = None


@dataclass(frozen=True, eq=False)
class Nodule:
    """A finding with its outline, and its voxels: `mask` over `box` of the scan's grid. It may hold `fat`.

    It `is_readers` if it is a finding only because a reader said so.
    """

    finding: Finding
    outline: Outline
    box: Box
    mask: np.ndarray
    fat: bool
    is_readers: bool = False

    def first_seen(self, scan: Scan) -> Nodule:
        return self.categorized([create_sighting(self.finding, scan.id, scan.study_date)])

    def categorized(self, history: Sequence[Sighting], change: Change | None = None, note: str = "") -> Nodule:
        """Assign the category of the worst possible history. `note` is a suffix for the rule of `history`.

        A benign feature that a reader confirmed is dropped if its conditions no longer hold.
        """
        finding = replace(self.finding, change=change, history=tuple(history))
        histories = get_possible_histories(finding)
        name, rule = assign_worst_category([histories[0]._replace(note=histories[0].note + note), *histories[1:]])
        remarks = []
        if finding.benign and (conflict := find_benign_conflict(finding, finding.benign)):
            remarks.append(f"A reader found it {BENIGN[finding.benign][1]}. That no longer applies, since {conflict}.")
            finding = replace(finding, benign="")
        if finding.benign and name != "1":
            name, description = BENIGN[finding.benign]
            rule = f"nodule of {finding.size_mm:.1f} mm that a reader found {description}"
        finding = replace(finding, lung_rads=name, lung_rads_rule=rule)
        suggestions = (*nodule_suggestions(finding, fat=self.fat), *remarks)
        return replace(self, finding=replace(finding, suggestions=suggestions))


def create_sighting(finding: Finding, seriesuid: str, day: date | None) -> Sighting:
    return Sighting(
        seriesuid=seriesuid,
        date=day.isoformat() if day else None,
        is_reader_measured=finding.is_reader_measured,
        **{name: getattr(finding, name) for name in ("texture", "size_mm", "solid_mm", "volume_mm3", "calcified")},
    )
