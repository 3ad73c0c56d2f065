"""A patient's earlier visits, as follow-up takes them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property

from data_prep.errors import InputError
from data_prep.reading.identity import is_placeholder_date
from nodule_cad.clinical.findings import Measured
from nodule_cad.clinical.nodule import create_sighting
from nodule_cad.store.results import Finding, Result, Sighting


@dataclass(eq=False, kw_only=True)
class Visit:
    """One earlier exam. Its images are read only when they are needed.

    Attributes:
        findings: Its findings, including those that a reader rejected.
        resolved_tracks: The tracks that ended at this visit, by image evidence or by a reader's decision.
        read: Loads the images. Raises `InputError` if they are permanently unavailable.
    """

    day: date | None
    findings: tuple[Finding, ...]
    resolved_tracks: frozenset[str] = frozenset()
    read: Callable[[], Measured]

    @classmethod
    def of_result(cls, result: Result, day: date, read: Callable[[], Measured]) -> Visit:
        resolved = (*result.rejected, *(finding for finding in result.gone if not finding.is_not_compared))
        findings = tuple(
            _update_history(finding, result.seriesuid, day) for finding in (*result.findings, *result.rejected)
        )
        return cls(day=day, findings=findings, resolved_tracks=frozenset(f.track for f in resolved), read=read)

    @classmethod
    def of_prior(cls, prior: Measured) -> Visit:
        findings = tuple(nodule.finding for nodule in prior.nodules)
        return cls(day=prior.scan.study_date, findings=findings, read=lambda: prior)

    @classmethod
    def from_unusable_scan(cls, day: date) -> Visit:
        """Create the visit of a scan that has no result, so that a later nodule may be new since `day`."""

        def raise_unusable() -> Measured:
            raise InputError("that scan has no result.")

        return cls(day=day, findings=(), read=raise_unusable)

    @cached_property
    def images(self) -> Measured:
        return self.read()


def _update_history(finding: Finding, seriesuid: str, day: date) -> Finding:
    """End the histories of a stored finding on `day`, and drop the sightings without a valid earlier date.

    A result whose images are gone is never recomputed, so it may be from before a date was corrected, or from a release
    that accepted placeholder dates and did not record `is_reader_measured`.
    """

    def is_valid(sighting: Sighting) -> bool:
        sighting_day = date.fromisoformat(sighting.date) if sighting.date else day
        return sighting_day < day and not is_placeholder_date(sighting_day)

    if not finding.history:  # Stored before findings.json version 4.
        history = (create_sighting(finding, seriesuid, day),)
        return replace(finding, history=history, track=f"{seriesuid}-{finding.number}")

    def update(history: tuple[Sighting, ...]) -> tuple[Sighting, ...]:
        latest = replace(history[-1], date=day.isoformat(), is_reader_measured=finding.is_reader_measured)
        return (*filter(is_valid, history[:-1]), latest)

    alternatives = tuple(replace(item, sightings=update(item.sightings)) for item in finding.alternative_histories)
    return replace(finding, history=update(finding.history), alternative_histories=alternatives)
