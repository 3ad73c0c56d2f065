"""What a batch does for one patient: the primary series of each visit, oldest first."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from data_prep.errors import Unavailable
from data_prep.grouping import group_by
from nodule_cad.engines.chain import Item
from nodule_cad.engines.cohort import Cohort, outcome_of
from nodule_cad.engines.opened import Opened
from nodule_cad.engines.primary import SeriesSelector
from nodule_cad.engines.scan_job import NO_LUNGS, Done, Past, ScanJob
from nodule_cad.store.corrections import Corrections
from nodule_cad.store.register import Entry

_NO_DATE = "It has no date, so it was not compared with the patient's other scans. Give its date in the patients table."
_SAME_DAY = "Another study of this patient on the same day is the one that is followed, so do not count both."
_NOT_PRIMARY = "another series of its study is the primary: the thinnest inspiratory axial one that covers the lungs"
_UNUSED_CORRECTIONS = ". The corrections of this series do not apply to the primary"


@dataclass(frozen=True, eq=False, kw_only=True)
class PatientJob:
    """Outside a cohort, each scan is a patient of its own. Label maps are handed on only if `keeps_maps`."""

    cohort: Cohort
    scan_job: ScanJob
    is_cohort: bool
    keeps_maps: bool = True

    def __call__(self, entries: Sequence[Entry], opened: Opened | None = None) -> list[Item]:
        """For each series its `outcome`, and as `pred` its label map if that was made now.

        The entries are saved last, so that a run which is killed leaves the patient to be finished.
        """
        opened = opened or Opened(self.scan_job.searcher)
        each = self._visits(entries, opened) if self.is_cohort else (self.scan_job(one, opened) for one in entries)
        return self._save([done if self.keeps_maps else replace(done, label_map=None) for done in each])

    def abort(self, entries: Sequence[Entry], error: Exception) -> list[Item]:
        """Record that `error` prevents the processing of `entries`."""
        return self._save([self.scan_job.undone(entry, error, 0.0) for entry in entries])

    def _save(self, finished: Sequence[Done]) -> list[Item]:
        for done in finished:
            directory = self.cohort.folder(done.entry)
            if done.entry.status == "skipped" and directory.has_result:
                directory.remove_outputs()
        # The entries that were pending go last: while one of them is pending, the whole group is processed again.
        stored = {done.entry.id: self.cohort.register.kept("entries", done.entry.id) for done in finished}
        for done in sorted(finished, key=lambda done: stored[done.entry.id].get("status") == "pending"):
            corrections_state = self.cohort.folder(done.entry).get_corrections_state()
            self.cohort.register.save(replace(done.entry, corrections_state=corrections_state))
        return [
            {"outcome": outcome_of(done.entry, done.result if done.entry.has_result else None, done.seconds)}
            | ({} if done.label_map is None else {"pred": done.label_map})
            for done in finished
        ]

    def examine(self, entry: Entry, group: Sequence[Entry], opened: Opened, corrections: Corrections | None) -> Item:
        """One scan as it would be written now, on top of the results of its earlier visits as they stand."""
        past = Past()
        earlier = [other for other in group if other.date and entry.date and other.date < entry.date]
        for series in _group_sorted(earlier if entry.primary else (), lambda other: other.date or ""):
            if visit := _select_visit(series):
                past = self._add_visit(past, visit)
        past = _add_warnings(past, entry, group) if self.is_cohort else past
        return self.scan_job.examine(
            entry, opened, past, corrections or Corrections.load(self.cohort.folder(entry).path)
        )

    def _visits(self, entries: Sequence[Entry], opened: Opened) -> Iterator[Done]:
        excluded = [entry for entry in entries if entry.has_no_lungs and self.cohort.register.is_in_pacs(entry)]
        yield from (Done(replace(entry, status="skipped", message=NO_LUNGS, primary=False)) for entry in excluded)
        past, remaining = Past(), {entry.id: entry for entry in entries if entry not in excluded}
        try:
            for series in _group_sorted(remaining.values(), _get_day_key):
                finished = []
                for entry in self._select_series(series, opened, past.latest_kernel):
                    if entry.status == "pending":
                        history = past if entry.primary and entry.date else Past()
                        done = self.scan_job(entry, opened, _add_warnings(history, entry, entries))
                    else:
                        done = Done(entry)
                    del remaining[entry.id]
                    finished.append(done.entry)
                    yield done
                    if done.is_waiting:
                        raise Unavailable("an earlier scan of the patient could not be processed. Run again.")
                if (visit := _select_visit(finished)) and visit.date:
                    past = self._add_visit(past, visit)
        except Exception as error:  # A later visit must not be rated as if the earlier one had not been.
            yield from (self.scan_job.undone(entry, error, 0.0) for entry in remaining.values())

    def _add_visit(self, past: Past, entry: Entry) -> Past:
        directory = self.cohort.folder(entry)
        return past.after(entry, directory.result()[0] if directory.has_own_result else None, directory.checksum)

    def _select_series(self, series: Sequence[Entry], opened: Opened, prior_kernel: str) -> list[Entry]:
        """Set the status of one day's series. The best of each study is `pending`, and the best of those `primary`."""
        selector = SeriesSelector(self.cohort.folder, opened, prior_kernel)
        studies = _group_sorted(series, lambda entry: entry.identity.study_uid)
        best = [entry for study in studies if (entry := selector.select_best(study, prefers_corrected=True))]
        primary = selector.select_best(best, prefers_corrected=False)
        selected = []
        for entry in (selector.entries.get(entry.id, entry) for entry in series):
            if entry.id in selector.rejected:
                selected.append(selector.rejected[entry.id])
            elif any(entry.id == other.id for other in best):
                selected.append(replace(entry, status="pending", primary=bool(primary and entry.id == primary.id)))
            else:
                message = _NOT_PRIMARY + _UNUSED_CORRECTIONS * bool(self.cohort.folder(entry).get_corrections_state())
                selected.append(replace(entry, status="skipped", message=message, primary=False, missing_ids=[]))
        return selected


def _select_visit(series: Sequence[Entry]) -> Entry | None:
    """Return the series that represents one day for later visits: the primary, or else one that was unreadable."""
    chest_series = [entry for entry in series if not entry.has_no_lungs and entry.status != "skipped"]
    return min(chest_series, key=lambda entry: (not entry.primary, entry.id), default=None)


def _add_warnings(past: Past, entry: Entry, group: Sequence[Entry]) -> Past:
    """Add the warnings that concern only `entry`, and are not passed on to later visits."""
    warnings, study = list(entry.warnings), entry.identity.study_uid or entry.id
    if entry.date and not entry.primary:
        warnings.append(_SAME_DAY)
    if not entry.date and any((other.identity.study_uid or other.id) != study for other in group):
        warnings.append(_NO_DATE)
    if (kernel := entry.identity.kernel) and past.latest_kernel not in ("", kernel):
        warnings.append(
            f"Its ConvolutionKernel is {kernel} and the prior's is {past.latest_kernel}, "
            "so sizes and textures may differ without a real change."
        )
    return replace(past, notes=(*past.notes, *warnings))


def _get_day_key(entry: Entry) -> str:
    return entry.date or f"no date {entry.identity.study_uid or entry.id}"


def _group_sorted(entries: Iterable[Entry], get_key: Callable[[Entry], str]) -> list[list[Entry]]:
    groups = group_by(entries, get_key)
    return [groups[key] for key in sorted(groups)]
