"""All the scans of an output directory, and the tables that list them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from data_prep.files import copy_file
from data_prep.ownership import refuse_in_the_way
from data_prep.reading.sources import Source
from nodule_cad.engines.journal import commit_changes, replay_journal
from nodule_cad.engines.planning import Plan, Planner, Request
from nodule_cad.store.register import Entry, Register
from nodule_cad.store.remembered import Remembered
from nodule_cad.store.results import Outcome, Result
from nodule_cad.writers.overview import Overview
from nodule_cad.writers.scan_folder import EDITED, RECORD, ScanFolder
from nodule_cad.writers.tables import TABLES

_PATIENTS_COPY = "patients"  # In the private directory, with the suffix of the original.


class Cohort:
    """The methods that write need the output directory to be locked."""

    def __init__(self, output: Path) -> None:
        self.output, self.register = output, Register(output)
        self._sources: dict[str, Source] = {}
        self._results: dict[str, tuple[int, Result, float]] = {}

    @property
    def has_overview(self) -> bool:
        return (self.output / TABLES[0]).exists()

    @property
    def patients_path(self) -> Path | None:
        """The patients table that was last given, or its private copy if that file no longer exists."""
        if (path := self.register.listing.patients_path) is None:
            return None
        return Path(path) if Path(path).is_file() else self._get_patients_copy(path)

    def folder(self, entry: Entry) -> ScanFolder:
        return ScanFolder(self.output, self._sources.get(entry.id) or Remembered.of(entry, self.register))

    def recover(self) -> None:
        """Complete the register update of a run that was killed."""
        replay_journal(self.register)

    def make_plan(self, request: Request) -> Plan:
        plan = Planner(self.output, self.register, request).make_plan()
        self._sources = plan.sources
        return plan

    def begin(self, plan: Plan, outputs: Iterable[str]) -> None:
        """Check for conflicting files. Then record the plan, so that any later command can complete it."""
        overview = Overview(self.output, plan.listing.files)
        entries = [entry for group in plan.groups for entry in group]
        moved = [entry for entry in self.register.entries().values() if entry.id in plan.renamed]
        self.check_the_way([*entries, *moved], outputs, overview)
        overview.withdraw()
        for name, config in plan.configs.items():
            self.register.keep("configs", name, config)
        if (path := plan.listing.patients_path) and Path(path).is_file():
            copy_file(Path(path), self._get_patients_copy(path))
        commit_changes(
            self.register,
            plan.listing,
            entries=plan.changed,
            addresses=plan.addresses,
            removed=plan.removed,
            renamed=plan.renamed,
        )
        self._results = {key: value for key, value in self._results.items() if key not in plan.renamed.values()}

    def begin_update(self, entry: Entry) -> None:
        """Remove the tables and mark `entry` as pending, so that a kill before `write_overview` is recoverable."""
        Overview(self.output, self.register.listing.files).withdraw()
        self.register.save(replace(entry, status="pending"))

    def check_the_way(self, entries: Iterable[Entry], outputs: Iterable[str], overview: Overview) -> None:
        outputs, folders = list(outputs), [self.folder(entry) for entry in entries if not entry.refusal]
        paths = overview.in_the_way() + [path for folder in folders for path in folder.in_the_way(outputs)]
        refuse_in_the_way(paths, EDITED if any(path.name == RECORD for path in paths) else "")

    def group_of(self, entry: Entry) -> list[Entry]:
        if not self.register.listing.is_cohort:
            return [entry]
        return [one for one in self.register.entries().values() if one.patient == entry.patient]

    def outcomes(self, done: Sequence[Outcome] = ()) -> list[Outcome]:
        """The rows of `scans.csv`. The results of those that are not among `done` are read from their folders."""
        known, listing = {outcome.seriesuid: outcome for outcome in done}, self.register.listing
        listed = [known.get(entry.id) or self._stored(entry) for entry in self.register.entries().values()]
        skipped = [Outcome(row["id"], row["shown"], "skipped", row["reason"]) for row in listing.skipped]
        return in_order(listed, listing.is_cohort) + skipped

    def write_overview(self, done: Sequence[Outcome] = ()) -> None:
        Overview(self.output, self.register.listing.files).write(self.outcomes(done))

    def _get_patients_copy(self, path: str) -> Path:
        return self.register.folder / f"{_PATIENTS_COPY}{Path(path).suffix}"

    def _stored(self, entry: Entry) -> Outcome:
        if not entry.has_result:
            return outcome_of(entry)
        folder = self.folder(entry)
        stamp = (folder.path / RECORD).stat().st_mtime_ns if (folder.path / RECORD).exists() else 0
        if self._results.get(entry.id, (None,))[0] != stamp:
            if not folder.has_own_result:
                problem = f"its {RECORD} is gone or was edited. {EDITED}"
                return outcome_of(replace(entry, status="failed", message=problem))
            self._results[entry.id] = stamp, *folder.result()
        return outcome_of(entry, *self._results[entry.id][1:])


def outcome_of(entry: Entry, result: Result | None = None, seconds: float | None = None) -> Outcome:
    known = (entry.patient, entry.date, entry.primary)
    if entry.status == "pending":
        return Outcome(entry.id, entry.shown, "failed", "its run did not finish. Run it again.", None, None, *known)
    message = " ".join(filter(None, (entry.message, *(result.warnings if result else ()))))
    return Outcome(entry.id, entry.shown, entry.status, message, seconds, result, *known)


def in_order(outcomes: Iterable[Outcome], by_patient: bool) -> list[Outcome]:
    def key(one: Outcome) -> tuple[str, ...]:
        return (*((one.patient or "", one.date or "") if by_patient else ()), one.source, one.seriesuid)

    return sorted(outcomes, key=key)
