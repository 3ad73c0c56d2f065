"""From a scan's marks to its measured findings."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from data_prep.geometry import Point
from data_prep.reading.scan import Scan
from data_prep.volume import Volume
from nodule_cad.clinical.density import segment_by_density
from nodule_cad.clinical.measure import measure
from nodule_cad.clinical.nodule import Nodule, Seen
from nodule_cad.clinical.outline import Outline
from nodule_cad.detection.marks import Mark
from nodule_cad.detection.pipeline import Marked
from nodule_cad.store.corrections import Correction
from nodule_cad.store.results import MAX_MARKS, Candidate, Finding

_BLANK_MAP_PROBABILITY = 0.1
LOOK_SIZES_MM = (6.0, 30.0)  # A nodule may have been much smaller, so its place is judged at up to each of these.


@dataclass(frozen=True, eq=False)
class Measured:
    """`others` are the marks that are no findings, best first.

    Follow-up adds `gone`, and for each track the scan that it was compared with, in `then`. A reader's corrections
    add `exam_corrections` and their `revision`. Both may add `notes`.
    """

    scan: Scan
    marked: Marked
    nodules: list[Nodule]
    others: list[Mark]
    gone: tuple[Finding, ...] = ()
    then: Mapping[str, Seen] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    revision: int = 0
    exam_corrections: tuple[Correction, ...] = ()  # The corrections in effect that apply to the whole exam.

    @classmethod
    def of(cls, scan: Scan, marked: Marked) -> Measured:
        """Outline and measure the marks that reach the threshold."""
        threshold, marks = marked.pipeline.threshold, marked.marks
        count = 0 if threshold is None else sum(mark.probability >= threshold for mark in marks[:MAX_MARKS])
        nodules = marked.remembered(
            ("nodules", scan.study_date, *marks[:count]), lambda: _all(scan, marked, marks[:count])
        )
        return cls(scan, marked, list(nodules), marks[count:])

    def has_exam_correction(self, action: str) -> bool:
        return any(correction.action == action for correction in self.exam_corrections)

    def look(self, place: Point, diameter_mm: float, known: list[Nodule], from_probability: float) -> Nodule | None:
        """Measure whatever is at a place, even below the threshold, apart from the `known` nodules."""
        mark = max(self.judged_at(place, diameter_mm), key=lambda mark: mark.probability)
        return _measured(self.scan, self.marked, mark, known) if mark.probability >= from_probability else None

    def judged_at(self, place: Point, diameter_mm: float) -> list[Mark]:
        marks = [
            Mark(place, size, candidate=0.0) for size in sorted({min(diameter_mm, most) for most in LOOK_SIZES_MM})
        ]
        return self.marked.remembered(tuple(marks), lambda: self.marked.pipeline.judged(self.marked.search, marks))

    def outlined(self, given: Candidate, known: list[Nodule]) -> Nodule | None:
        """As a finding, whatever the networks think of it."""
        mark = Mark(given.center_lps_mm, given.diameter_mm, probability=given.probability)
        return _measured(self.scan, self.marked, mark, known)


def as_candidate(mark: Mark) -> Candidate:
    return Candidate(
        center_lps_mm=mark.center_lps_mm, probability=mark.probability, diameter_mm=float(mark.diameter_mm)
    )


def _all(scan: Scan, marked: Marked, marks: list[Mark]) -> list[Nodule]:
    nodules: list[Nodule] = []
    marks = marked.pipeline.fusion.join_split_masses(marks, marked.volume)
    for mark, share in zip(marks, marked.pipeline.outlines(marked.search, marks), strict=True):
        if nodule := _measured(scan, marked, mark, nodules, share):
            nodules.append(nodule)
    return nodules


def _measured(
    scan: Scan, marked: Marked, mark: Mark, known: list[Nodule], share: Volume | None = None
) -> Nodule | None:
    """Segment by density, where that is possible, if no network scored the mark or the determiner's map is blank."""

    def segment() -> tuple[Outline, bool]:
        probability_map, occupancy = share or marked.pipeline.outline(marked.search, mark), None
        if not mark.probability or probability_map.data.max() < _BLANK_MAP_PROBABILITY:
            occupancy = segment_by_density(scan.volume, mark.center_lps_mm, mark.diameter_mm)
        outline = Outline.of(mark, occupancy or probability_map, marked.volume, marked.pipeline.outline_calibration)
        return outline, occupancy is not None

    outline, is_by_density = marked.remembered(mark, segment)
    if (nodule := measure(scan, marked, outline, mark.probability, known)) is None:
        return None
    finding = replace(nodule.finding, mark=as_candidate(mark))
    return replace(nodule, finding=replace(finding, segmentation_method="density") if is_by_density else finding)
