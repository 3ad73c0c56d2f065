"""A reader's desk: opening the scans of an output folder as they were run, and writing their corrections out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from data_prep.errors import InputError
from data_prep.ownership import locked
from nodule_cad.clinical.examined import Examined
from nodule_cad.clinical.findings import Measured
from nodule_cad.clinical.visits import Visit
from nodule_cad.clinical.wishes import Wish, granted
from nodule_cad.engines.cohort import Cohort
from nodule_cad.engines.opened import Opened
from nodule_cad.engines.patient_job import PatientJob
from nodule_cad.store.configs import build, from_stored
from nodule_cad.store.corrections import FILE as CORRECTIONS_FILE
from nodule_cad.store.corrections import Corrections
from nodule_cad.store.register import Entry
from nodule_cad.store.results import Outcome
from nodule_cad.writers.overview import Overview

LOCK_TIMEOUT_SECONDS = 120  # How long to wait for another run to release the output directory.
_SCANS_IN_MEMORY = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class Sheet:
    """One scan as a reader has it. `prior` is its latest earlier visit."""

    entry: Entry
    corrections: Corrections
    measured: Measured
    examined: Examined
    prior: Visit | None


class Desk:
    """One thread at a time may use it."""

    def __init__(self, output: Path, device: str | None = None) -> None:
        self.output, self.device, self.cohort = output, device, Cohort(output)
        self._jobs: dict[tuple[str, bool], tuple[PatientJob, Opened]] = {}
        if not self.cohort.register.entries():
            raise InputError(f"{output} does not say where its scans are. Run 'nodule-cad detect' into it, or again.")

    def searched(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self.cohort.register.entries().items() if self._has_result(entry)}

    def entry(self, scan_id: str) -> Entry:
        if (entry := self.cohort.register.entries().get(scan_id)) is None or not self._has_result(entry):
            raise InputError(f"{self.output} has no result for {scan_id}. See scans.csv for its scans.")
        return entry

    @contextmanager
    def locked(self, timeout_seconds: float = LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
        """Lock the output directory, and complete the register update of a killed `detect`."""
        with locked(self.output, timeout_seconds):
            self.cohort.recover()
            yield

    def open(self, scan_id: str, corrections: Corrections | None = None) -> Sheet:
        """With its stored corrections, or with others to try. No output is written."""
        entry = self.entry(scan_id)
        job, opened = self._job(entry)
        try:
            item = job.examine(entry, self.cohort.group_of(entry), opened, corrections)
        except InputError as error:
            raise type(error)(f"{entry.shown}: {error}") from error
        if item["examined"].result.lung_rads is None:
            raise InputError(f"{entry.shown} was run with a bundle that finds no nodules, so it has none to correct.")
        parts = {name: item[name] for name in ("corrections", "measured", "examined")}
        return Sheet(entry=entry, prior=next(iter(item.get("earlier") or ()), None), **parts)

    def apply_wish(self, sheet: Sheet, wish: Wish) -> Corrections:
        """Return the corrections of `sheet` after `wish`. A sign-off records the result that it produces."""
        corrections = granted(wish, sheet.examined.result, sheet.measured, sheet.corrections)
        if wish.action != "reviewed" or corrections == sheet.corrections:
            return corrections
        return corrections.with_signature(self.open(sheet.entry.id, corrections).examined.result, corrections.revision)

    def check_the_way(self, entry: Entry) -> None:
        overview = Overview(self.output, self.cohort.register.listing.files)
        self.cohort.check_the_way(self.cohort.group_of(entry), self._job(entry)[0].scan_job.outputs, overview)

    def save(self, entry: Entry, corrections: Corrections) -> None:
        """Store `corrections`, with the directory locked. `update` and `write_overview` must follow.

        The tables and the index are removed first, so that a killed process cannot leave them stale.
        """
        self.cohort.begin_update(entry)
        corrections.save(self.cohort.folder(entry).path)

    def update_saved_scans(self) -> dict[str, Outcome]:
        """Update the pending scans that have a result or corrections, with the directory locked."""
        outcomes: dict[str, Outcome] = {}
        for entry in self.cohort.register.entries().values():
            if entry.id not in outcomes and self._is_unfinished(entry):
                outcomes |= {outcome.seriesuid: outcome for outcome in self.update(entry)}
        return outcomes

    def finish_interrupted_saves(self) -> None:
        """Write the outputs and tables that a killed process has left out, with the directory locked."""
        if self.update_saved_scans() or not self.cohort.has_overview:
            self.cohort.write_overview()

    def update(self, entry: Entry) -> list[Outcome]:
        """With the folder locked. Writes the scan's outputs again, and those of later visits that rest on it."""
        job, opened = self._job(entry)
        return [item["outcome"] for item in job(self.cohort.group_of(entry), opened)]

    def _is_unfinished(self, entry: Entry) -> bool:
        """A scan that a killed `detect` has not reached is left to `detect`."""
        if entry.status != "pending":
            return False
        directory = self.cohort.folder(entry)
        return directory.has_result or (directory.path / CORRECTIONS_FILE).exists()

    def _has_result(self, entry: Entry) -> bool:
        return entry.status == "ok" or (entry.status in ("pending", "failed") and self.cohort.folder(entry).has_result)

    def _job(self, entry: Entry) -> tuple[PatientJob, Opened]:
        if (key := (entry.config, self.cohort.register.listing.is_cohort)) not in self._jobs:
            config = from_stored(self.cohort.register.kept("configs", entry.config), self.output)
            evaluator = build(config | ({"device": self.device} if self.device else {}), "evaluator")
            evaluator.cohort = self.cohort
            job = evaluator.job(is_cohort=key[1])
            self._jobs = {key: (job, Opened(job.scan_job.searcher, _SCANS_IN_MEMORY))}
        return self._jobs[key]


def refuse_unfinished(outcomes: Sequence[Outcome], revisions: dict[str, int]) -> None:
    """`revisions` are those of the scans that were corrected."""
    for outcome in outcomes:
        is_behind = outcome.seriesuid in revisions and (
            not outcome.result or outcome.result.revision != revisions[outcome.seriesuid]
        )
        if is_behind or outcome.status == "failed":
            raise InputError(f"The corrections are kept, but {outcome.source} is not up to date: {outcome.message}")
