"""`nodule-cad correct`: corrections from a table, or from markups that were edited in 3D Slicer."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from data_prep.errors import InputError
from nodule_cad.clinical.wishes import Wish
from nodule_cad.store.correction_journal import Journal, find_moved_input
from nodule_cad.store.corrections import Corrections
from nodule_cad.store.register import Entry
from nodule_cad.store.results import Outcome, Result
from nodule_cad.tools.correction_table import Request, check_unused_values, read_requests
from nodule_cad.tools.desk import Desk, refuse_unfinished
from nodule_cad.tools.slicer import EditedMarkups, is_edited_in_place, make_backup_path

_SIGN_OFF = Wish("reviewed")


def correct(
    output: Path,
    file: Path,
    *,
    scan: str | None = None,
    reviewed: bool = False,
    device: str | None = None,
    on_result: Callable[[Result], None] = lambda _: None,
) -> list[Result]:
    """Apply the corrections in `file`, or none if one is invalid, and return the results of the scans that it names.

    A run is complete once `on_result` has received each result. Until then, a run with the same file resumes it.
    """
    desk = Desk(output, device)
    with desk.locked():
        is_markups = file.suffix.lower() == ".json"
        if scan and not is_markups:
            raise InputError("--scan is for markups. A table names the scan in each row, so remove --scan.")
        file, moves = _locate_markups(desk, file) if is_markups else (file, {})
        journal = Journal.from_file(desk.cohort.register, file)
        progress = journal.get_progress()
        if all(progress.values()):  # Otherwise the remaining rows must meet the results that the first rows met.
            desk.finish_interrupted_saves()
        entries, markups, planned = desk.searched(), EditedMarkups.read(file) if is_markups else None, {}
        requests = {markups.find_scan_id(scan, entries): []} if markups else read_requests(file, entries)
        for scan_id, scan_requests in requests.items():
            sheet = desk.open(scan_id)
            if is_saved := progress.get(scan_id):
                print(f"{scan_id}: resuming an unfinished run, which has saved these corrections.", file=sys.stderr)
            elif markups:
                scan_requests += [Request(str(file), wish) for wish in markups.get_wishes(sheet.examined.result)]
            scan_requests[:] = _move_sign_offs_last(scan_requests + [Request(str(file), _SIGN_OFF)] * reviewed)
            planned[scan_id] = sheet.corrections if is_saved else _apply_requests(desk, scan_id, scan_requests)
        journal.write(planned, moves)
        for source, target in moves.items():
            source.rename(target)
        signed_ids = [scan_id for scan_id, own in requests.items() if own and own[-1].wish.action == "reviewed"]
        results = _write_outputs(desk, entries, planned, signed_ids)
        for result in results:
            on_result(result)
        journal.delete()
    return results


def _locate_markups(desk: Desk, path: Path) -> tuple[Path, dict[Path, Path]]:
    """Return the file to read, and its move if it was saved over ours. An interrupted run may have moved it."""
    entry = desk.cohort.register.entries().get(path.resolve().parent.name)
    if entry and is_edited_in_place(path, desk.cohort.folder(entry)):
        return path, {path: make_backup_path(path)}
    return find_moved_input(desk.cohort.register, path) or path, {}


def _move_sign_offs_last(requests: Sequence[Request]) -> list[Request]:
    """Order an infection and `reviewed` after the scan's other requests, but never across an `undo`."""

    def get_rank(request: Request) -> int:
        is_infection = request.wish.action == "apply" and request.wish.place is None
        return 2 if request.wish.action == "reviewed" else int(is_infection)

    start = max((index + 1 for index, request in enumerate(requests) if request.wish.action == "undo"), default=0)
    return [*requests[:start], *sorted(requests[start:], key=get_rank)]


def _apply_requests(desk: Desk, scan_id: str, requests: Sequence[Request]) -> Corrections:
    """Return the scan's corrections after `requests`, each applied on top of the previous ones. Nothing is written."""
    initial = desk.open(scan_id)
    corrections = initial.corrections
    for request in requests:
        sheet = desk.open(scan_id, corrections)
        try:
            corrections = desk.apply_wish(sheet, request.wish)
        except InputError as error:
            raise InputError(f"{request.location}: {error} Nothing was changed.") from error
        if request.row:
            check_unused_values(request.row, request.wish, initial.examined.result)
    return corrections


def _write_outputs(
    desk: Desk, entries: Mapping[str, Entry], planned: dict[str, Corrections], signed_ids: Sequence[str]
) -> list[Result]:
    """Save the `planned` corrections and update every output. Repeating this after an interruption is safe."""
    for scan_id in planned:
        desk.check_the_way(entries[scan_id])
    for scan_id, corrections in planned.items():
        desk.save(entries[scan_id], corrections)
    outcomes = desk.update_saved_scans()
    for scan_id in signed_ids:
        if _is_sign_off_outdated(outcomes[scan_id]):  # The same file has changed an earlier visit.
            planned[scan_id] = desk.apply_wish(sheet := desk.open(scan_id), _SIGN_OFF)
            desk.save(sheet.entry, planned[scan_id])
    outcomes |= desk.update_saved_scans()
    desk.cohort.write_overview()
    patients = {entries[scan_id].patient for scan_id in planned}
    affected = [outcome for outcome in outcomes.values() if outcome.patient in patients]
    refuse_unfinished(affected, {scan_id: corrections.revision for scan_id, corrections in planned.items()})
    return [result for scan_id in planned if (result := outcomes[scan_id].result)]


def _is_sign_off_outdated(outcome: Outcome) -> bool:
    """A finding that has only now appeared is not signed, because the reader has not seen it."""
    result = outcome.result
    return result is not None and not result.reviewed and all(finding.review for finding in result.findings)
