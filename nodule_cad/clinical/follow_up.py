"""Following a scan's nodules back through the patient's earlier scans."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial

from data_prep.errors import InputError, Unavailable
from data_prep.geometry import Point
from nodule_cad import options
from nodule_cad.clinical import coverage
from nodule_cad.clinical.change import Trail, change_from
from nodule_cad.clinical.density import PRESENT_FRACTION, Presence, assess_presence
from nodule_cad.clinical.findings import Measured
from nodule_cad.clinical.like_with_like import Measurement
from nodule_cad.clinical.link import Link, registered
from nodule_cad.clinical.lung_rads import grew
from nodule_cad.clinical.nodule import Nodule, Seen
from nodule_cad.clinical.pairs import check_other_images, days_between
from nodule_cad.clinical.plausible_priors import select_calcified_matches, select_plausible_priors
from nodule_cad.clinical.visits import Visit
from nodule_cad.store.results import Candidate, Finding, Status

MIN_LIKENESS = 0.5


@dataclass(frozen=True, kw_only=True)
class FollowUp:
    """Nodules match within `match_mm`, or their radius. The two scans must correlate by `min_agreement` once lined up.

    A nodule is called new or gone only where the vessels about it have `min_likeness`. The lungs as a whole need half
    of that. From the probability `still_there`, a known nodule's place shows something, if no nodule by itself.
    """

    match_mm: float
    min_agreement: float
    still_there: float
    min_likeness: float = MIN_LIKENESS

    def __post_init__(self) -> None:
        options.number("match_mm", self.match_mm, 0, 100)
        for name in ("min_agreement", "still_there", "min_likeness"):
            options.number(name, getattr(self, name), 0, 1)

    def with_prior(self, now: Measured, prior: Visit) -> Measured:
        """For a prior that the user named. One that does not fit is refused."""
        days_between(now.scan, prior.images.scan)
        self.link(now, prior)
        followed = self.through(now, [prior])
        if now.scan.patient_id and prior.images.scan.patient_id:
            return followed
        note = "Without patient ids, it was not checked that the prior is of the same patient."
        return replace(followed, notes=(*followed.notes, note))

    def through(self, now: Measured, visits: Sequence[Visit]) -> Measured:
        """`now`, with each nodule's track, change and category, and those that are gone. `visits` are latest first."""
        walk = _Walk(self, now, [Trail(nodule, now.scan) for nodule in now.nodules])
        for index, visit in enumerate(visits):
            walk.step(visit, {finding.track for older in visits[index + 1 :] for finding in older.findings})
        return walk.finished(visits[0])

    def link(self, now: Measured, visit: Visit) -> Link:
        registration = registered(now.marked, visit.images.marked)
        if not (registration.agreement >= self.min_agreement and registration.usual_likeness >= self.min_likeness / 2):
            raise InputError(
                "its lungs do not line up with the prior's. Check that both show the same patient's chest."
            )
        return Link(visit.images, registration, self.min_likeness)


@dataclass
class _Walk:
    """One scan's comparison with its earlier visits, latest first. A visit is read only if it can decide something.

    Attributes:
        records: Each track's latest stored finding.
        unlocated: The tracks whose `records` are from visits that could not be registered. An older visit may still
            give their positions.
        resolved: The tracks that ended at one of the visits so far.
        missing: The records that this scan must account for, and that have no match in it.
    """

    settings: FollowUp
    now: Measured
    trails: list[Trail]
    records: dict[str, Finding] = field(default_factory=dict)
    unlocated: set[str] = field(default_factory=set)
    resolved: set[str] = field(default_factory=set)
    missing: dict[str, Finding] = field(default_factory=dict)
    then: dict[str, Seen] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def step(self, visit: Visit, older_tracks: set[str]) -> None:
        """Compare with `visit`. Its truncated measurements of `older_tracks` are skipped in favour of older ones."""
        findings = [item for item in visit.findings if not (item.is_not_compared and item.track in older_tracks)]
        latest = [finding for finding in findings if finding.track not in self.records]
        self.records |= {finding.track: finding for finding in latest}
        self.resolved |= visit.resolved_tracks
        for record in latest:
            if record.track not in self.resolved:
                self.missing[record.track] = self._mark_missing(record, "not compared", record.center_lps_mm)
        self.unlocated |= {record.track for record in latest}
        priors = [finding for finding in findings if finding.track in self.unlocated]
        untracked = [trail for trail in self.trails if trail.record is None]
        is_needed = any(prior.track in self.missing for prior in priors)
        if not is_needed and not any(priors or trail.absence is None for trail in untracked):
            return
        if (link := self._link(visit)) is None:
            for trail in untracked:
                self._add_hypotheses(trail, visit, latest, None)
            return
        self.unlocated -= {prior.track for prior in priors}
        positions = [link.then(trail.nodule.finding) for trail in untracked]
        pairs = self._match(untracked, [position.lps_mm for position in positions], priors)
        known = list(visit.findings)
        for index, (trail, position) in enumerate(zip(untracked, positions, strict=True)):
            if index in pairs:
                self._join(trail, pairs[index], link)
            elif trail.absence is None:
                trail.unclear_at = trail.unclear_at or Seen(link.before.scan, position.lps_mm)
                is_clear = position.is_clear and not _is_in(position.lps_mm, known)
                if not (is_clear and self._examine_prior_scan(trail, link.before, position.lps_mm, known)):
                    self._add_hypotheses(trail, visit, latest, position.lps_mm)
        for prior in priors:
            if prior.track in self.missing:
                self._examine_present_scan(prior, link)

    def finished(self, latest: Visit) -> Measured:
        nodules, days = [], self._count_days_since(latest.day)
        accounted_for = {trail.record.track for trail in self.trails if trail.record}
        accounted_for |= {track for track, finding in self.missing.items() if not finding.is_not_compared}
        for trail in self.trails:
            trail.possible_priors = [prior for prior in trail.possible_priors if prior.track not in accounted_for]
            nodules.append(nodule := trail.followed(days))
            if seen := trail.compared_with:
                self.then[nodule.finding.track] = seen
        faint = [nodule.finding for nodule in nodules[len(self.now.nodules) :]]
        others = [mark for mark in self.now.others if not _is_in(mark.center_lps_mm, faint)]
        notes, gone = (*self.now.notes, *dict.fromkeys(self.notes)), tuple(self.missing.values())
        return replace(self.now, nodules=nodules, others=others, gone=gone, then=self.then, notes=notes)

    def _link(self, visit: Visit) -> Link | None:
        try:
            before = visit.images
            check = partial(check_other_images, self.now.scan, before.scan)
            self.now.marked.remembered(("other images", before.scan.id, before.scan.checksum), check)
            link = self.settings.link(self.now, visit)
        except Unavailable:
            raise
        except InputError as error:
            self.notes.append(f"It was not compared with the scan of {visit.day}: {error}")
            return None
        limits = (*coverage.gaps_of(before.marked), *coverage.limits(before.scan))
        self.notes += [f"In the prior: {note}" for note in limits]
        return link

    def _join(self, trail: Trail, prior: Finding, link: Link) -> None:
        """Continue the track of `prior`, from its latest record. That may be of a later visit without images."""
        record = self.records[prior.track]
        trail.join(Measurement(record, link.before.scan if record is prior else None))
        trail.is_truncated = link.is_truncated(trail.nodule.finding, record)
        self.missing.pop(prior.track, None)

    def _add_hypotheses(self, trail: Trail, visit: Visit, records: list[Finding], position: Point | None) -> None:
        """Record that a nodule that was not compared with `visit` may be new, or any plausible one of `records`."""
        if trail.absence or visit.day is None:
            return
        finding, findings = trail.nodule.finding, [item.nodule.finding for item in self.trails if item.record is None]
        unresolved = [record for record in records if record.track in self.missing or record.review == "rejected"]
        priors = select_plausible_priors(finding, unresolved, position)
        if calcified_matches := select_calcified_matches(finding, findings, priors):
            trail.possible_priors += calcified_matches
            trail.is_known = True
        elif not trail.is_known:
            trail.possible_priors += priors
            trail.possible_absences.append(visit.day)

    def _examine_prior_scan(self, trail: Trail, before: Measured, position: Point, known: list[Finding]) -> bool:
        """Examine the prior at the position of a nodule without a match, and append what is there to `known`.

        Returns:
            Whether the prior decides the question: the nodule was there and is measured, or it was absent.
        """
        finding = trail.nodule.finding
        presence = assess_presence(finding, self.now.scan, before.scan, position)
        if (faint := self._measure_at(before, position, presence, finding, [])) is None:
            if presence.is_absent:
                trail.absence = Seen(before.scan, position)
            return presence.is_absent
        if _is_in(faint.finding.center_lps_mm, known):
            return False
        known.append(faint.finding)
        trail.earlier.append(Measurement(faint.finding, before.scan))
        return presence.retained_fraction >= PRESENT_FRACTION

    def _examine_present_scan(self, prior: Finding, link: Link) -> None:
        """Examine the present scan at the position of a prior nodule without a match."""
        position, present = link.now(prior), [trail.nodule for trail in self.trails]
        status: Status = "not compared"
        if position.is_clear and not _is_in(position.lps_mm, [nodule.finding for nodule in present]):
            presence = assess_presence(prior, link.before.scan, self.now.scan, position.lps_mm)
            if faint := self._measure_at(self.now, position.lps_mm, presence, prior, present):
                self.trails.append(Trail(faint, self.now.scan))
                self._join(self.trails[-1], prior, link)
                return
            status = "gone" if presence.is_absent else status
        self.missing[prior.track] = self._mark_missing(self.records[prior.track], status, position.lps_mm)
        self.then[prior.track] = Seen(link.before.scan, prior.center_lps_mm, prior)

    def _measure_at(
        self, measured: Measured, position: Point, presence: Presence, reference: Finding, known: list[Nodule]
    ) -> Nodule | None:
        """Measure what `measured` shows at the position of `reference`, a finding of the other scan.

        The networks are asked first, below the threshold. Where the voxels show a lesion of which they see nothing or
        only a part, it is segmented by density. Failing that, the determiner's segmentation counts if it shows growth.
        """
        faint = measured.look(position, reference.diameter_mm, known, self.settings.still_there)
        is_complete = faint is not None and not grew(reference.size_mm, faint.finding.size_mm)
        if is_complete or presence.retained_fraction < PRESENT_FRACTION:
            return faint
        mark = Candidate(center_lps_mm=presence.position_lps_mm, diameter_mm=reference.diameter_mm, probability=0.0)
        if nodule := measured.outlined(mark, known):
            has_grown = measured is self.now and grew(nodule.finding.diameter_mm, reference.diameter_mm)
            if nodule.finding.segmentation_method == "density" or has_grown:
                return replace(nodule, is_readers=True)
        return faint

    def _mark_missing(self, record: Finding, status: Status, position: Point) -> Finding:
        """Return `record` as an item of `Result.gone`. It keeps its category unless `status` is "gone"."""
        days = self._count_days_since(date.fromisoformat(day) if (day := record.history[-1].date) else None)
        finding = replace(record, number=0, suggestions=(), review="", center_lps_mm=position)
        if status == "gone":
            finding = replace(finding, lung_rads="", lung_rads_rule="", advice="", advice_rule="")
        return replace(finding, change=change_from(record, status, days))

    def _count_days_since(self, day: date | None) -> int:
        return (self.now.scan.study_date - day).days if self.now.scan.study_date and day else 0

    def _match(self, trails: list[Trail], places: list[Point], earlier: list[Finding]) -> dict[int, Finding]:
        """Closest pairs first, each nodule once."""
        pairs: dict[int, Finding] = {}
        near = [
            (math.dist(place, one.center_lps_mm), index, one) for index, place in enumerate(places) for one in earlier
        ]
        for distance, index, other in sorted(near, key=lambda row: row[0]):
            reach = max(self.settings.match_mm, trails[index].nodule.finding.diameter_mm / 2, other.diameter_mm / 2)
            if distance <= reach and index not in pairs and not any(other is taken for taken in pairs.values()):
                pairs[index] = other
        return pairs


def _is_in(place: Point, findings: Sequence[Finding]) -> bool:
    return any(finding.holds(place) for finding in findings)
