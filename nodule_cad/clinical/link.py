"""Going from a place in one scan to the same place in an earlier one, and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from data_prep.geometry import Grid, Point, as_point
from nodule_cad.clinical.findings import Measured
from nodule_cad.clinical.registration import LungImage, Registration
from nodule_cad.detection.pipeline import Marked
from nodule_cad.store.results import Finding

_MARGIN_MM, _MAX_MARGIN_MM = 2, 8


class Place(NamedTuple):
    """It `is_clear` if the other scan shows the whole lesion, and the vessels about it are alike in both."""

    lps_mm: Point
    is_clear: bool


@dataclass(frozen=True, eq=False)
class Link:
    before: Measured
    registration: Registration
    min_likeness: float

    def then(self, finding: Finding) -> Place:
        """Where a finding of the later scan lay in the earlier."""
        there = self.registration.forward(finding.center_lps_mm)
        return self._place(there, self.registration.target, finding.center_lps_mm, finding)

    def now(self, earlier: Finding) -> Place:
        here = self.registration.backward(earlier.center_lps_mm)
        return self._place(here, self.registration.source, here, earlier)

    def is_truncated(self, finding: Finding, prior: Finding) -> bool:
        """Return whether `finding` would extend beyond the later scan, at its own size or at that of `prior`."""
        diameter_mm = max(finding.long_axis_mm, prior.long_axis_mm)
        return not _contains_sphere(self.registration.source.scanned, finding.center_lps_mm, diameter_mm)

    def _place(self, place: Point, scan: LungImage, later_lps_mm: Point, finding: Finding) -> Place:
        apart_mm = compute_exclusion_radius_mm(finding.diameter_mm)
        is_clear = (
            _contains_sphere(scan.scanned, place, finding.long_axis_mm)
            and self.registration.likeness(later_lps_mm, apart_mm) >= self.min_likeness
        )
        return Place(as_point(np.round(place, 2)), bool(is_clear))


def compute_exclusion_radius_mm(diameter_mm: float) -> float:
    """Return the radius that the local correlation leaves out. Its high-pass filter spreads a large lesion further."""
    return diameter_mm / 2 + min(_MARGIN_MM + diameter_mm / 4, _MAX_MARGIN_MM)


def registered(now: Marked, before: Marked) -> Registration:
    source, target = (_lung_image(marked) for marked in (now, before))
    return now.remembered(("registration", target), lambda: Registration.between(source, target))


def _contains_sphere(grid: Grid, center_lps_mm: Point, diameter_mm: float) -> bool:
    offsets_mm = diameter_mm / 2 * np.concatenate([np.eye(3), -np.eye(3)])
    return bool(grid.contains(offsets_mm + center_lps_mm).all())


def _lung_image(marked: Marked) -> LungImage:
    return marked.remembered("lung image", lambda: LungImage.of(marked.volume, marked.search.lungs))
