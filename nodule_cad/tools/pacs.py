"""`nodule-cad pacs`: synchronizing a cohort with a PACS."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from typing import NoReturn

from data_prep.errors import InputError, Unavailable, some
from data_prep.ownership import locked
from data_prep.reading.archive import Archive, Study
from data_prep.reading.archive_credentials import bind_credentials
from data_prep.reading.archive_http import Denied
from data_prep.reading.archive_series import ArchiveSeries, inspect_series
from data_prep.reading.discovery import Inventory, Skipped
from data_prep.reading.identity import is_placeholder
from data_prep.reading.sources import short_hash
from nodule_cad.engines.batch import BatchEvaluator
from nodule_cad.store.results import Outcome
from nodule_cad.tools.desk import LOCK_TIMEOUT_SECONDS
from nodule_cad.tools.pacs_index import PacsIndex, Snapshot, StudyRecord, hash_matches
from nodule_cad.tools.pacs_sender import ResultSender

_BATCH_SIZE = 16  # Series. Between batches, tables are written, results are sent, and the lock is released.
_AUDIT_STUDY_COUNT = 4  # Studies with an unchanged match that each poll of --watch verifies, in rotation.


@dataclass
class _Batch:
    """The input of one run of the evaluator, and the records to save after it."""

    inventory: Inventory = field(default_factory=lambda: Inventory([], []))
    records: dict[str, StudyRecord] = field(default_factory=dict)


@dataclass
class _Poll:
    """One pass over the PACS. `studies` has each study that was looked up, or None if the PACS lacks it."""

    settle_seconds: float
    studies: dict[str, Study | None] = field(default_factory=dict)
    visited_uids: set[str] = field(default_factory=set)
    listed_count: int = 0
    batch: _Batch = field(default_factory=_Batch)
    attempted_uids: set[str] = field(default_factory=set)  # Studies whose results this poll has tried to send.
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)


@dataclass(eq=False)
class Pacs:
    """All progress is recorded in the output directory, so a restart neither loses nor repeats a study."""

    archive: Archive
    evaluator: BatchEvaluator
    studies: Sequence[str] = ()
    since: date | None = None
    send: bool = False

    def __post_init__(self) -> None:
        self._requested_uids = list(dict.fromkeys(uid.strip() for uid in self.studies))
        self._index = PacsIndex(self.archive, self.evaluator.cohort)
        self._sender = ResultSender(self._index)
        self._options_hash = self.evaluator.choices
        self._changes: dict[str, tuple[Snapshot | None, float]] = {}  # By study: a snapshot, and when it first held.
        self._audit_times: dict[str, float] = {}
        self._is_initialized = False

    def once(self) -> str | None:
        """Verify and process every study in scope. Return an error message, if any."""
        poll = self._list_studies(settle_seconds=0)
        if missing_uids := [uid for uid in self._requested_uids if uid not in poll.studies]:
            raise InputError(f"The PACS has no CT study {some(missing_uids)}. Check its StudyInstanceUID, and --since.")
        error = self._synchronize(poll, audit_count=sys.maxsize)
        if not poll.outcomes:
            print(f"Studies: {poll.listed_count}, none of them new. Results: {self.evaluator.output}")
        return error or (None if poll.listed_count else "No CT study was found.")

    def watch(self, settle_seconds: float) -> NoReturn:
        """Poll until access is denied. Any other error is printed once, and retried."""
        print(f"Watching. A study is processed once it has not changed for {settle_seconds:g} s.", flush=True)
        last_error = ""
        while True:
            start_time, listing_seconds = time.monotonic(), 0.0
            try:
                poll = self._list_studies(settle_seconds)
                listing_seconds = time.monotonic() - start_time
                self._synchronize(poll, _AUDIT_STUDY_COUNT)
                last_error = ""
            except Denied:
                raise
            except InputError as error:
                if str(error) != last_error:
                    print(f"{datetime.now():%Y-%m-%d %H:%M:%S} Retrying: {error}", file=sys.stderr, flush=True)
                last_error = str(error)
            time.sleep(max(settle_seconds / 4, listing_seconds, 0.2))

    def _list_studies(self, settle_seconds: float) -> _Poll:
        poll = _Poll(settle_seconds)
        for filters in [{"StudyInstanceUID": uid} for uid in self._requested_uids] or [{}]:
            self._search_studies(poll, since=f"{self.since:%Y%m%d}" if self.since else "", **filters)
        poll.listed_count = len(poll.studies)
        return poll

    def _search_studies(self, poll: _Poll, **filters: str) -> list[Study]:
        studies, is_truncated = self.archive.search_ct_studies(**filters)
        if is_truncated:
            poll.errors.append("The PACS truncated its list of studies (Warning: 299). Raise its result limit.")
        for study in studies:
            poll.studies[study.uid] = poll.studies.get(study.uid) or study
        return studies

    def _find_study(self, poll: _Poll, study_uid: str) -> Study | None:
        if study_uid not in poll.studies:
            poll.studies[study_uid] = self.archive.find_ct_study(study_uid)
        return poll.studies[study_uid]

    def _synchronize(self, poll: _Poll, audit_count: int) -> str | None:
        """Process the patients with a changed study, and verify up to `audit_count` other studies.

        Returns:
            The evaluator's error message, if any.

        Raises:
            Unavailable: After all else is done, if a study could not be inspected or a result not be sent.
        """
        self._initialize()
        self._index.reload()
        changed_uids, unchanged_uids = self._partition_studies(poll)
        studies_by_patient = defaultdict(list)
        for study in filter(None, poll.studies.values()):
            studies_by_patient[study.patient_id].append(study.uid)
        for study_uid in changed_uids:
            self._synchronize_patient(poll, study_uid, studies_by_patient)
        max_visited_count = len(poll.visited_uids) + audit_count
        for study_uid in sorted(unchanged_uids, key=lambda uid: self._audit_times.get(uid, 0)):
            if len(poll.visited_uids) < max_visited_count:
                self._synchronize_patient(poll, study_uid, studies_by_patient)
        self._run_batch(poll)
        outcomes = list(poll.outcomes.values())
        error = self.evaluator.summarize(outcomes) if outcomes else None
        if poll.errors:
            raise Unavailable(poll.errors[0] + (f" Further errors: {len(poll.errors) - 1}." if poll.errors[1:] else ""))
        has_failure = any(outcome.status in ("refused", "failed") for outcome in outcomes)
        has_result = any(entry.has_result for entry in self._index.entries)
        return error if has_failure or self._requested_uids or not has_result else None

    def _initialize(self) -> None:
        """Create the private directory and bind the credentials, once the PACS has accepted them."""
        if not self._is_initialized:
            with locked(self.evaluator.output, LOCK_TIMEOUT_SECONDS):
                if self.archive.credentials:
                    bind_credentials(self.archive.url, self.archive.credentials, self.evaluator.cohort.register.folder)
            self._is_initialized = True

    def _partition_studies(self, poll: _Poll) -> tuple[list[str], list[str]]:
        """Return the UIDs of the studies that need a snapshot now, and those of the other listed studies."""
        changed_uids, unchanged_uids = list(self._changes), list[str]()
        for study in filter(None, poll.studies.values()):
            is_unchanged = hash_matches(study) == self._index.get_record(study.uid).match_hash
            is_finished = is_unchanged and self._index.is_finished(study.uid, self._options_hash)
            (unchanged_uids if is_finished else changed_uids).append(study.uid)
        for uid, record in self._index.records.items():
            if uid not in poll.studies and not record.is_deleted and self._was_in_scope(uid):
                changed_uids.append(uid)
        return [*changed_uids, *(self._sender.find_unsent_entries() if self.send else ())], unchanged_uids

    def _was_in_scope(self, study_uid: str) -> bool:
        """Return whether the filters would list the study as it was recorded."""
        if self._requested_uids and study_uid not in self._requested_uids:
            return False
        days = [entry.identity.day for entry in self._index.get_entries(study_uid)]
        return not self.since or max(days, default="") >= self.since.isoformat()

    def _synchronize_patient(self, poll: _Poll, study_uid: str, studies_by_patient: dict[str, list[str]]) -> None:
        """Add the changed studies of one patient to the batch: all of them or, while one is changing, none."""
        if study_uid in poll.visited_uids:
            return
        with self._record_error(poll, f"A study of the patient of {study_uid} was not processed"):
            snapshots = {
                uid: self._index.take_snapshot(study) if study else None
                for uid, study in self._collect_studies(poll, study_uid, studies_by_patient).items()
            }
            changed = {uid: snapshot for uid, snapshot in snapshots.items() if self._track_change(uid, snapshot)}
            if all(time.monotonic() - self._changes[uid][1] >= poll.settle_seconds for uid in changed):
                self._add_to_batch(poll.batch, changed)
        if len(poll.batch.inventory.sources) >= _BATCH_SIZE:
            self._run_batch(poll)

    def _collect_studies(
        self, poll: _Poll, study_uid: str, studies_by_patient: dict[str, list[str]]
    ) -> dict[str, Study | None]:
        """Return a study and its patient's other studies, both by the PACS's PatientID and by the index's."""
        studies: dict[str, Study | None] = {}
        queue, queried_dates = [study_uid], dict[str, str]()
        while queue:
            if (uid := queue.pop()) in poll.visited_uids:
                continue
            poll.visited_uids.add(uid)
            self._audit_times[uid] = time.monotonic()
            study = studies[uid] = self._find_study(poll, uid)
            queue += self._index.get_related_study_uids(uid)
            if study is None or is_placeholder(study.patient_id):
                continue
            queue += studies_by_patient.get(study.patient_id, ())
            if (self.since or self._requested_uids) and study.date > queried_dates.get(study.patient_id, ""):
                queried_dates[study.patient_id] = study.date
                patient_studies = self._search_studies(poll, PatientID=study.patient_id)
                queue += [
                    other.uid
                    for other in patient_studies
                    if other.date < study.date or other.uid in self._index.records
                ]
        return studies

    def _track_change(self, study_uid: str, snapshot: Snapshot | None) -> bool:
        """Return whether the study must be processed, and note since when it has had this `snapshot`."""
        record = self._index.get_record(study_uid)
        if snapshot is None:
            is_changed = study_uid in self._index.records and not record.is_deleted
        else:
            is_changed = not (
                snapshot.matches_record(record) and self._index.is_finished(study_uid, self._options_hash)
            )
            if self.send:
                self._sender.invalidate_missing_results(snapshot)
            if not is_changed and record.match_hash != hash_matches(snapshot.study):  # Such as after storing a result.
                self._index.save_records({study_uid: replace(record, match_hash=hash_matches(snapshot.study))})
        if not is_changed:
            self._changes.pop(study_uid, None)
        elif study_uid not in self._changes or self._changes[study_uid][0] != snapshot:
            self._changes[study_uid] = snapshot, time.monotonic()
        return is_changed

    def _add_to_batch(self, batch: _Batch, snapshots: dict[str, Snapshot | None]) -> None:
        """Retrieve the headers of every study first, so that an error adds none of them."""
        series_by_study = {
            uid: [inspect_series(self.archive, snapshot.study, *item) for item in snapshot.counts.items()]
            for uid, snapshot in snapshots.items()
            if snapshot
        }
        for uid, snapshot in snapshots.items():
            all_series = series_by_study.get(uid, [])
            sources = [series for series in all_series if isinstance(series, ArchiveSeries)]
            batch.inventory.sources.extend(sources)
            batch.inventory.skipped.extend(series for series in all_series if isinstance(series, Skipped))
            record = snapshot.create_record(sources, self._options_hash) if snapshot else StudyRecord(is_deleted=True)
            batch.records[uid] = record

    def _run_batch(self, poll: _Poll) -> None:
        """Run the evaluator if the batch, the patients table or the index calls for it. Then send the results."""
        batch, poll.batch = poll.batch, _Batch()
        table_hash = self._hash_patients_table()
        if batch.records or self._is_output_stale(table_hash):
            self._sender.record_predecessors(entry for uid in batch.records for entry in self._index.get_entries(uid))
            self._index.save_records(dict.fromkeys(batch.records, StudyRecord()))
            self._evaluate(poll, batch.inventory, self._index.find_replaced_ids(batch.records, batch.inventory))
            self._index.save_records(batch.records)
            self._index.update_state("inputs", {"patients": table_hash})
            for uid in batch.records:
                self._changes.pop(uid, None)  # A study that failed waits for settle_seconds again.
            self.archive.raise_if_unauthorized()
        if obsolete_ids := self._index.find_obsolete_ids():
            self._evaluate(poll, Inventory([], []), obsolete_ids)
        if self.send:
            self._send_results(poll)

    def _is_output_stale(self, table_hash: str) -> bool:
        """Return whether the patients table or --header-ids has changed, or a command was interrupted."""
        cohort, entries = self.evaluator.cohort, self._index.entries
        return bool(entries) and (
            self._index.load_state("inputs").get("patients") != table_hash
            or self.evaluator.header_ids not in (None, cohort.register.listing.header_ids)
            or not cohort.has_overview
            or any(entry.status == "pending" for entry in entries)
        )

    def _evaluate(self, poll: _Poll, inventory: Inventory, superseded_ids: Collection[str]) -> None:
        outcomes = self.evaluator.run(inventory, LOCK_TIMEOUT_SECONDS, superseded=superseded_ids)
        poll.outcomes = {name: outcome for name, outcome in poll.outcomes.items() if name not in superseded_ids}
        poll.outcomes |= {outcome.seriesuid: outcome for outcome in outcomes}
        self._index.reload()

    def _hash_patients_table(self) -> str:
        path = self.evaluator.patients_path
        try:
            return short_hash(path and path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read the patients table {path}: {error.strerror}.") from error

    def _send_results(self, poll: _Poll) -> None:
        """Verify each study again just before its results are stored, which could recreate a deleted patient."""
        for uid, entries in self._sender.find_unsent_entries().items():
            if uid not in poll.visited_uids or uid in poll.attempted_uids or uid in self._changes:
                continue
            poll.attempted_uids.add(uid)
            with self._record_error(poll, f"The result of study {uid} was not sent"):
                study = self.archive.find_ct_study(uid)
                if not (study and self._index.take_snapshot(study).matches_record(self._index.get_record(uid))):
                    raise Unavailable("the study was modified in the PACS while it was processed. Run again.")
                for entry in entries:
                    self._sender.send_result(entry)

    @contextmanager
    def _record_error(self, poll: _Poll, context: str) -> Iterator[None]:
        """Record an error that concerns one patient, so that the others are processed. Raise one that concerns all."""
        try:
            yield
        except InputError as error:
            self.archive.raise_if_unauthorized()
            self.archive.check()
            poll.errors.append(f"{context}: {error}")
