"""One nodule's history and change, from what follow-up found of it in earlier scans."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from itertools import pairwise, takewhile

from data_prep.reading.scan import Scan
from nodule_cad.clinical.density import DensityChange, compare_density
from nodule_cad.clinical.histories import assign_worst_category, expand_history, is_growth, select_worst_histories
from nodule_cad.clinical.like_with_like import (
    Measurement,
    compute_size_change,
    compute_solid_change,
    get_machine_values,
    is_blurred_calcification,
)
from nodule_cad.clinical.lung_rads import ORDER, grew
from nodule_cad.clinical.nodule import Nodule, Seen
from nodule_cad.store.results import AlternativeHistory, Change, Finding, Sighting, Status, to_tenths

REPEAT_VOLUME_RATIO = 1.25  # Two scans of one nodule on the same day differ by up to this.

History = tuple[Sighting, ...]


@dataclass(eq=False)
class Trail:
    """A nodule of `scan`, and what follow-up has found of it in earlier scans.

    Attributes:
        earlier: The measurements of it since it was last absent, latest first.
        record: The stored finding whose track it continues.
        absence: The latest scan that shows its position empty.
        unclear_at: The latest scan that was registered, but gave no match.
        possible_absences: The dates of the exams at which it may have been absent, latest first.
        possible_priors: Earlier findings that it may be, at exams with which it could not be compared.
        is_known: Whether it must be one of `possible_priors`.
        is_truncated: Whether it may extend beyond `scan`, so that its size is only a lower bound.
    """

    nodule: Nodule
    scan: Scan
    earlier: list[Measurement] = field(default_factory=list)
    record: Finding | None = None
    absence: Seen | None = None
    unclear_at: Seen | None = None
    possible_absences: list[date] = field(default_factory=list)
    possible_priors: list[Finding] = field(default_factory=list)
    is_known: bool = False
    is_truncated: bool = False

    def join(self, measurement: Measurement) -> None:
        """Continue the track of a stored finding, whose history replaces all that was found up to its date."""
        self.record, record_day = measurement.finding, str(measurement.finding.history[-1].date)
        self.earlier = [item for item in self.earlier if str(item.finding.history[-1].date) > record_day]
        self.possible_absences = [day for day in self.possible_absences if day.isoformat() > record_day]
        if self.absence is None or str(self.absence.scan.study_date) < record_day:
            self.absence = None
            self.earlier.append(measurement)

    @property
    def compared_with(self) -> Seen | None:
        if not self.earlier:
            return self.absence
        finding, scan = self.earlier[0]
        return Seen(scan, finding.center_lps_mm, finding) if scan else None

    def followed(self, days_since_last_visit: int) -> Nodule:
        """Return the nodule with its track, its change, and the category of its worst possible history."""
        measurements = [*reversed(self.earlier), Measurement(self.nodule.finding, self.scan)]
        first = measurements[0].finding
        history, note = first.history, ""
        if self.absence:
            absent = _create_absent_sighting(first, self.absence.scan.study_date, self.absence.scan.id)
            history = (*(self.record.history if self.record else ()), absent, *history)
        alternatives = [*first.alternative_histories, *self._find_alternative_origins(None, first)]
        for earlier, later in pairwise(measurements):
            step = _Step(earlier, later)
            alternatives = [
                *(replace(item, sightings=step.extend(item.sightings)[0]) for item in alternatives),
                *step.compare_machine_textures(history),
                *self._find_alternative_origins(earlier.finding, later.finding),
            ]
            history, note = step.extend(history)
        change = self._compute_change(history, days_since_last_visit)
        if self.is_truncated and self.record and not self.absence and change.status != "growing":
            change = replace(change, status="not compared", doubling_days=None)
            assumption = "it extends beyond this scan, so its previous category applies"
            previous = (self.record.history, *(item.sightings for item in self.record.alternative_histories))
            alternatives += [AlternativeHistory(assumption=assumption, sightings=item) for item in previous]
        finding = replace(
            self.nodule.finding,
            calcified=history[-1].calcified,
            alternative_histories=select_worst_histories(alternatives),
        )
        if self.record:
            benign = finding.benign or ("" if self.absence else self.record.benign)
            finding = replace(finding, track=self.record.track, benign=benign)
        nodule = replace(self.nodule, finding=finding).categorized(history, change, note)
        suggestions = (*nodule.finding.suggestions, *self._describe_record())
        return replace(nodule, finding=replace(nodule.finding, suggestions=suggestions))

    def _find_alternative_origins(self, previous: Finding | None, finding: Finding) -> Iterator[AlternativeHistory]:
        """Yield the histories that end at `finding` if it is new or another prior nodule.

        Only exams after `previous`, the measurement before `finding`, are considered.
        """
        start, end = str(previous.history[-1].date) if previous else "", str(finding.history[-1].date)
        if previous is None and self.record and not self.absence:
            return
        for prior in self.possible_priors:
            if start < (day := str(prior.history[-1].date)) < end:
                step = _Step(Measurement(prior, None), Measurement(finding, None))
                assumption = f"it may be the {prior.size_mm:.1f} mm nodule of {day}, with which it was not compared"
                for history in (prior.history, *(item.sightings for item in prior.alternative_histories)):
                    yield AlternativeHistory(assumption=assumption, sightings=step.extend(history)[0])
        for absence_day in self.possible_absences:
            if start <= absence_day.isoformat() < end and self._may_be_new_since(absence_day, previous):
                assumption = f"it may be new, since it was not compared with the scan of {absence_day}"
                absent = _create_absent_sighting(finding, absence_day)
                yield AlternativeHistory(assumption=assumption, sightings=(absent, finding.history[-1]))
                return

    def _may_be_new_since(self, day: date, previous: Finding | None) -> bool:
        """A nodule that an older scan shows is not new, unless that measurement is itself in doubt."""
        return self.absence is None if previous is None else previous.history[-1].date == day.isoformat()

    def _compute_change(self, history: History, days_since_last_visit: int) -> Change:
        if len(history) == 1:
            position = self.unclear_at.center_lps_mm if self.unclear_at else None
            return Change(status="not compared", days=days_since_last_visit, prior_center_lps_mm=position)
        pairs = [possible.observations[-2:] for possible in expand_history(history)]
        days = round(pairs[0][1].day - pairs[0][0].day)
        if self.absence and not self.earlier:
            return Change(status="new", days=days, prior_center_lps_mm=self.absence.center_lps_mm)
        status: Status = "stable"
        if any(is_growth(before, after) for before, after in pairs):
            status = "growing"
        elif all(grew(before.size, after.size) for before, after in pairs):
            status = "shrinking"
        change = change_from(self.earlier[0].finding, status, days)
        ratio = self.nodule.finding.volume_mm3 / self.earlier[0].finding.volume_mm3
        if max(ratio, 1 / ratio) > REPEAT_VOLUME_RATIO:
            change = replace(change, doubling_days=round(days / math.log2(ratio), 1))
        return change

    def _describe_record(self) -> Iterator[str]:
        if self.record and self.absence:
            yield (
                f"The scan of {self.record.history[-1].date} showed a nodule at this position, "
                f"which was absent on {self.absence.scan.study_date}."
            )
        elif self.record and self.record.review == "rejected" and not self.nodule.finding.review:
            yield f"A reader rejected it in the scan of {self.record.history[-1].date}."


class _Step:
    """The comparison of two consecutive measurements, which extends any history that ends at the earlier one."""

    def __init__(self, earlier: Measurement, later: Measurement) -> None:
        self.earlier, self.later = earlier, later
        self.sighting = replace(
            later.finding.history[-1],
            calcified=later.finding.calcified or is_blurred_calcification(earlier, later),
            size_change_mm=compute_size_change(earlier, later),
            solid_change_mm=compute_solid_change(earlier.finding, later.finding),
        )

    @cached_property
    def density_change(self) -> DensityChange | None:
        """None if one of the scans could not be read."""
        if self.earlier.scan is None or self.later.scan is None:
            return None
        return compare_density(self.later.finding, self.later.scan, self.earlier.finding, self.earlier.scan)

    def extend(self, history: History) -> tuple[History, str]:
        """Return `history` with the later sighting, and a note for the rule if a change of texture counts as noise.

        A less solid texture can lower the category only if the density is lower too.
        """
        last, as_reported = history[-1], (*history, self.sighting)
        if last.texture == self.sighting.texture or self.density_change == "lower":
            return as_reported, ""
        pairs = ((self.sighting, self.later.finding), (last, self.earlier.finding))
        reader_models = [model for model, finding in pairs if "texture" in (finding.machine or {})]
        readings = [_unify_textures(as_reported, model) for model in reader_models[:1] or (last, self.sighting)]
        if self.density_change != "same":
            return _select_highest([as_reported, *readings]), ""
        reading = _select_highest(readings)
        note = f"; its class differs between the scans but its density does not, so both count as {reading[-1].texture}"
        return reading, note

    def compare_machine_textures(self, history: History) -> Iterator[AlternativeHistory]:
        """Yield the like-with-like history if a reader set the earlier texture only, and the density changed."""
        before, after = self.earlier.finding, self.later.finding
        is_earlier_only = "texture" in (before.machine or {}) and "texture" not in (after.machine or {})
        if not is_earlier_only or self.density_change == "same":
            return
        machine = get_machine_values(before)
        if machine.texture == after.texture:
            sightings = _unify_textures((*history, self.sighting), history[-1])
            assumption = f"it counts as {before.texture}, as a reader found on {history[-1].date}"
        else:
            model = replace(history[-1], texture=machine.texture, size_mm=machine.size_mm, solid_mm=machine.solid_mm)
            sightings = (*history[:-1], _set_texture(history[-1], model), replace(self.sighting, solid_change_mm=None))
            assumption = f"the machine's texture on {history[-1].date} was {machine.texture}"
        yield AlternativeHistory(assumption=assumption, sightings=sightings)


def change_from(earlier: Finding, status: Status, days: int) -> Change:
    return Change(
        status=status,
        days=days,
        prior_center_lps_mm=earlier.center_lps_mm,
        prior_size_mm=earlier.size_mm,
        prior_solid_mm=earlier.solid_mm,
        prior_volume_mm3=earlier.volume_mm3,
        prior_texture=earlier.texture,
    )


def _create_absent_sighting(finding: Finding, day: date | None, seriesuid: str = "") -> Sighting:
    return Sighting(seriesuid=seriesuid, date=day.isoformat() if day else None, texture=finding.texture, size_mm=0.0)


def _select_highest(histories: Sequence[History]) -> History:
    return max(histories, key=lambda history: ORDER.index(assign_worst_category(expand_history(history)).name))


def _unify_textures(history: History, model: Sighting) -> History:
    """Give the texture of `model` to the last sighting, and to the run of equal textures before it."""
    run = takewhile(lambda item: item.texture == history[-2].texture, reversed(history[:-1]))
    start = len(history) - 1 - len(list(run))
    return (*history[:start], *(_set_texture(item, model) for item in history[start:]))


def _set_texture(item: Sighting, model: Sighting) -> Sighting:
    """Give `item` the texture of `model`, with the same solid fraction."""
    if item.texture == model.texture:
        return item
    solid_mm = to_tenths(item.size_mm * model.solid_mm / model.size_mm)
    calcified = item.calcified and model.texture == "solid"
    return replace(item, texture=model.texture, solid_mm=solid_mm, calcified=calcified, solid_change_mm=None)
