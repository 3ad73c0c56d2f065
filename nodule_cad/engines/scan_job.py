"""What a batch does for one scan, from its files to its folder. Whatever goes wrong, an earlier result there stays."""

from __future__ import annotations

import errno
import json
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import date, datetime
from pathlib import Path
from threading import Lock

import torch

from data_prep.errors import InputError, MissingImagesError, NoLungsError, Unavailable, one_line
from data_prep.files import PRIVATE_FOLDER
from data_prep.ownership import staging
from data_prep.reading.sources import short_hash
from nodule_cad.clinical.findings import Measured
from nodule_cad.clinical.pairs import days_between
from nodule_cad.clinical.visits import Visit
from nodule_cad.engines.chain import Item
from nodule_cad.engines.journal import has_superseded_corrections, restore_corrections
from nodule_cad.engines.opened import Opened, Searcher
from nodule_cad.engines.stored_results import StoredResultKeptError, has_same_findings, is_lowered, restrict_history
from nodule_cad.engines.writer_steps import Delivery
from nodule_cad.store.corrections import Corrections
from nodule_cad.store.register import Entry, Register
from nodule_cad.store.results import Result
from nodule_cad.writers.scan_folder import FILES, PROVISIONAL, ScanFolder

ERROR_LOG = Path(PRIVATE_FOLDER) / "errors.log"
NO_LUNGS = "no lungs are in view"


@dataclass(frozen=True)
class Past:
    """A patient's earlier visits with their results, latest first. `digest` stands for all that they pass on.

    The result is None for a scan that could not be used.
    """

    visits: tuple[tuple[Entry, Result | None], ...] = ()
    notes: tuple[str, ...] = ()
    digest: str = ""

    def after(self, entry: Entry, result: Result | None, checksum: str | None) -> Past:
        """Add a visit. `checksum` is of its voxels, which later visits are registered to."""
        if result is None:
            notes = (*self.notes, f"The patient's scan of {entry.date} could not be used.")
            return Past(((entry, None), *self.visits), notes, short_hash(self.digest, entry.date))
        result = restrict_history(result, self.scan_ids)
        findings = [asdict(replace(one, review="")) for one in (*result.findings, *result.rejected, *result.gone)]
        digest = short_hash(self.digest, entry.id, entry.date, checksum, len(result.findings), json.dumps(findings))
        return Past(((entry, result), *self.visits), self.notes, digest)

    @property
    def scan_ids(self) -> set[str]:
        return {entry.id for entry, _ in self.visits}

    @property
    def latest_kernel(self) -> str:
        return next((entry.identity.kernel for entry, result in self.visits if result), "")


@dataclass(frozen=True)
class Done:
    """`result` is what its folder now holds, whatever its status. It `is_waiting` if another try may well work."""

    entry: Entry
    result: Result | None = None
    seconds: float | None = None
    label_map: torch.Tensor | None = None
    is_waiting: bool = False


@dataclass(kw_only=True, eq=False)
class ScanJob:
    """Threads share one job. `settings` stands for all in the config that shapes a result.

    `prior` is loaded, and searched on first use.
    """

    searcher: Searcher
    folder: Callable[[Entry], ScanFolder]
    outputs: Collection[str]
    settings: str
    prior: Item | None
    _prior_lock: Lock = field(default_factory=Lock)

    def __call__(self, entry: Entry, opened: Opened, past: Past | None = None) -> Done:
        began = time.perf_counter() - opened.waited

        def seconds() -> float:
            return round(time.perf_counter() - opened.waited - began, 2)

        if entry.has_no_lungs:
            entry = replace(entry, lung_litres=None)
        try:
            return self._run(replace(entry, status="ok", message="", missing_ids=[]), opened, past or Past(), seconds)
        except Exception as error:
            return self.undone(entry, error, seconds(), past)

    def undone(self, entry: Entry, error: Exception, seconds: float, past: Past | None = None) -> Done:
        folder, is_waiting = self.folder(entry), isinstance(error, Unavailable)
        is_refused, why = isinstance(error, InputError) and not is_waiting, _explain(error, folder)
        result = folder.result()[0] if folder.has_own_result else None
        entry = replace(entry, lacks_an_output=False, missing_ids=[])
        if isinstance(error, NoLungsError):
            return Done(mark_without_lungs(entry, error, self.searcher.register), None, seconds)
        if isinstance(error, MissingImagesError | StoredResultKeptError):
            missing_ids = error.missing_ids if isinstance(error, StoredResultKeptError) else [entry.id]
            entry = replace(entry, missing_ids=list(missing_ids))
            if result:
                return self._keep_result(replace(entry, message=f"It could not be brought up to date: {why}"), past)
        kept = " Its folder still holds the result of an earlier run." if folder.has_result else ""
        entry = replace(entry, status="refused" if is_refused else "failed", message=why + kept)
        return Done(entry, result, seconds, is_waiting=is_waiting)

    def examine(
        self, entry: Entry, opened: Opened, past: Past, corrections: Corrections, delivery: Delivery | None = None
    ) -> Item:
        """Run the whole chain. The item's `unread` maps the id of each earlier scan that was unreadable to the cause.

        Raises:
            StoredResultKeptError: If the lack of those images would lower the stored result.
        """
        folder, unread = self.folder(entry), dict[str, str]()
        item = opened.loaded(entry, folder.source)
        if self.prior:
            days_between(item["scan"], self.prior["scan"])
            with self._prior_lock:
                opened.searched(self.prior, f"{self.prior['scan'].id}.prior")
        visits = [self._make_visit(earlier, result, opened, unread) for earlier, result in past.visits]
        known: Item = {"prior": self.prior, "earlier": visits, "corrections": corrections, "notes": past.notes}
        known |= {"patient": entry.patient, "delivery": delivery}
        if entry.listed or self.searcher.register.listing.patients_path:
            known["listed"] = entry.listed
        item = self.searcher.chain.finish({**opened.searched(item, entry.id), **known})
        result, checksum = item["examined"].result, item["scan"].checksum
        if unread and folder.has_result_for(checksum) and is_lowered(result, folder.result()[0], unread):
            raise StoredResultKeptError.from_unread_scans(unread)
        return {**item, "unread": unread}

    def _run(self, entry: Entry, opened: Opened, past: Past, seconds: Callable[[], float]) -> Done:
        if problem := entry.refusal or entry.table_error:
            raise InputError(problem)
        self._restore_corrections(entry, opened, past)
        folder = self.folder(entry)
        corrections = Corrections.migrate(folder.path)
        fingerprint = self._compute_fingerprint(entry, past, corrections)
        done = folder.outputs_done(fingerprint)
        missing_outputs = {output for output in self.outputs if output in FILES} - (done or set())
        if done is not None and not missing_outputs:
            entry = replace(entry, checksum=self.searcher.register.get_checksum(entry), lacks_an_output=False)
            return Done(entry, *folder.result())
        with staging(folder.output, entry.id) as staged:
            delivery = Delivery(staged, missing_outputs, source=entry.shown, replaces=folder.path)
            item = self.examine(entry, opened, past, corrections, delivery)
            result, errors, took, unread = item["examined"].result, delivery.errors, seconds(), item["unread"]
            if any(written != result for written in delivery.written):
                raise InputError("a step after the writers changed the result. List it before them in postprocessing.")
            checksum = item["scan"].checksum
            clinical_hash = short_hash(sorted(entry.listed.items()), past.digest, past.notes)
            has_comparison = folder.has_result_for(checksum) and folder.fingerprint != PROVISIONAL
            has_same_inputs = folder.clinical_hash in (None, clinical_hash)
            if unread and has_comparison and has_same_inputs and has_same_findings(result, folder.result()[0]):
                raise StoredResultKeptError.from_unread_scans(unread)
            if errors and folder.would_lose_by_part(fingerprint):
                raise next(iter(errors.values()))
            folder.commit(
                staged,
                result,
                fingerprint=PROVISIONAL if unread else fingerprint,
                checksum=checksum,
                clinical_hash=clinical_hash,
                seconds=took,
                done=missing_outputs - errors.keys(),
                failed=set(errors),
            )
        entry = replace(entry, checksum=checksum, missing_ids=sorted(unread), lacks_an_output=bool(errors))
        if lacks := [f"its {name} output is incomplete: {_explain(error, folder)}" for name, error in errors.items()]:
            entry = replace(entry, status="failed", message=" ".join(lacks))
        return Done(entry, result, took, item["pred"])

    def _compute_fingerprint(self, entry: Entry, past: Past, corrections: Corrections) -> str:
        inputs = (entry.id, entry.fingerprint, entry.patient, entry.date, sorted(entry.listed.items()), corrections)
        return short_hash(inputs, self.settings, past.digest, past.notes)

    def _restore_corrections(self, entry: Entry, opened: Opened, past: Past) -> None:
        """Give a scan the corrections that its images had before they left the register."""
        folder, register = self.folder(entry), self.searcher.register
        if folder.get_corrections_state() or not has_superseded_corrections(register):
            return
        if folder.outputs_done(self._compute_fingerprint(entry, past, Corrections())) is None:
            checksum = opened.loaded(entry, folder.source)["scan"].checksum
        else:
            checksum = register.get_checksum(entry)
        restore_corrections(register, entry, checksum, folder.path)

    def _keep_result(self, entry: Entry, past: Past | None) -> Done:
        """Keep a result that cannot be recomputed, under the scan's present id, patient and date."""
        folder = self.folder(entry)
        stored, seconds = folder.result()
        result = replace(stored, seriesuid=entry.id, patient=entry.patient, date=entry.date)
        result = restrict_history(result, past.scan_ids) if past else result
        if result.to_json() != stored.to_json():  # Equality of findings ignores their history.
            folder.relabel_result(result)
        return Done(replace(entry, status="ok"), result, seconds)

    def _make_visit(self, entry: Entry, result: Result | None, opened: Opened, unread: dict[str, str]) -> Visit:
        def read_images() -> Measured:
            try:
                item = opened.with_lungs(opened.loaded(entry, self.folder(entry).source))
            except InputError as error:
                unread[entry.id] = f"{entry.date}, but {one_line(error)}"
                raise
            return Measured(item["scan"], item["pred"], [], [])

        day = date.fromisoformat(str(entry.date))
        return Visit.of_result(result, day, read_images) if result else Visit.from_unusable_scan(day)


def mark_without_lungs(entry: Entry, error: NoLungsError, register: Register) -> Entry:
    """A PACS holds CT of every body part, so there such a series is `skipped`. From files it is `refused`."""
    entry = replace(entry, lung_litres=0.0, is_complete=None, primary=None if entry.primary is None else False)
    if register.is_in_pacs(entry):
        return replace(entry, status="skipped", message=NO_LUNGS)
    return replace(entry, status="refused", message=one_line(error))


def _explain(error: Exception, folder: ScanFolder) -> str:
    """The text of an unforeseen error may quote a header or a private path, so it goes only into the log."""
    if isinstance(error, InputError):
        return one_line(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return "the disk is full. Make room and run again; finished scans are kept."
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU's memory ran out, even for the smallest pieces. Free some, or set device to cpu."
    with suppress(OSError), (folder.output / ERROR_LOG).open("a", encoding="utf-8", errors="replace") as log:
        log.write(f"{datetime.now():%Y-%m-%d %H:%M:%S} {folder.source.id}\n")
        log.writelines([*traceback.format_exception(error), "\n"])
    return f"an unforeseen error occurred. Its traceback is in {ERROR_LOG.as_posix()}."
