"""What an output directory records about one PACS, and how that compares with the PACS's present contents."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import PurePath
from typing import Any

from data_prep.files import safe_name
from data_prep.reading.archive import Archive, Study, value
from data_prep.reading.archive_series import (
    DELETED_MESSAGE,
    PATH_ROOT,
    PATIENT_KEYWORDS,
    STUDY_KEYWORDS,
    ArchiveSeries,
    compute_series_digest,
    hash_study_identity,
)
from data_prep.reading.discovery import Inventory
from data_prep.reading.sources import short_hash
from nodule_cad.clinical.partial_volume import THIN_SLICE_MM
from nodule_cad.engines.cohort import Cohort
from nodule_cad.store.register import Entry
from nodule_cad.writers.scan_folder import RECORD

_COUNT_KEYWORDS = ("NumberOfStudyRelatedInstances", "NumberOfStudyRelatedSeries")
_LENGTH_TOLERANCE_MM = 10


@dataclass(frozen=True, kw_only=True)
class StudyRecord:
    """A study as it was last processed. The defaults describe one whose processing has not finished.

    Attributes:
        match_hash: See `hash_matches`. A difference triggers a snapshot, which decides whether the study changed.
        identity_hash: See `hash_study_identity`.
        options_hash: A hash of the options and weights.
        counts: The number of instances of each CT series, by SeriesInstanceUID.
        digests: The digest of each series that became a scan, by SeriesInstanceUID.
        fingerprints: The fingerprint of each such series, by SeriesInstanceUID.
        is_deleted: Whether the study has since been deleted from the PACS.
    """

    match_hash: str = ""
    identity_hash: str = ""
    options_hash: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    is_deleted: bool = False


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """A study's present contents, from queries alone. `counts` and `digests` are as in `StudyRecord`."""

    study: Study
    series_uids: frozenset[str]
    counts: dict[str, int]
    digests: dict[str, str]

    def matches_record(self, record: StudyRecord) -> bool:
        is_same_study = (hash_study_identity(self.study), self.counts) == (record.identity_hash, record.counts)
        return is_same_study and self.digests.items() <= record.digests.items()

    def create_record(self, sources: Iterable[ArchiveSeries], options_hash: str) -> StudyRecord:
        sources = list(sources)
        return StudyRecord(
            match_hash=hash_matches(self.study),
            identity_hash=hash_study_identity(self.study),
            options_hash=options_hash,
            counts=self.counts,
            digests={source.series: source.digest for source in sources},
            fingerprints={source.series: source.fingerprint() for source in sources},
        )


class PacsIndex:
    """The study records of `archive`, joined with the scan index of `cohort`. Call `reload` after each batch."""

    def __init__(self, archive: Archive, cohort: Cohort) -> None:
        self.archive, self.cohort = archive, cohort
        self._checksums: dict[tuple[str, str, str], str] = {}
        self.reload()

    def reload(self) -> None:
        # Version 0.1 stored one hash for each study, which does not prove that its results are current.
        self.records = {
            uid: StudyRecord(**row) if isinstance(row, dict) else StudyRecord()
            for uid, row in self.load_state("studies").items()
        }
        self.entries = list(self.cohort.register.entries().values())
        self._entries_by_study: dict[str, list[Entry]] = defaultdict(list)
        self._skipped_ids_by_study: dict[str, set[str]] = defaultdict(set)
        for entry in self.entries:
            self._entries_by_study[_get_study_name(entry.shown)].append(entry)
        for row in self.cohort.register.listing.skipped:
            self._skipped_ids_by_study[_get_study_name(row["shown"])].add(row["id"])
        self._study_uids_by_patient: dict[str, list[str]] = defaultdict(list)
        for uid in self.records:
            for entry in self.get_entries(uid):
                self._study_uids_by_patient[entry.patient].append(uid)

    def load_state(self, kind: str) -> dict[str, Any]:
        return self.cohort.register.kept(kind, short_hash(self.archive.url))

    def update_state(self, kind: str, changes: Mapping[str, Any]) -> None:
        self.cohort.register.keep(kind, short_hash(self.archive.url), self.load_state(kind) | dict(changes))

    def save_records(self, records: Mapping[str, StudyRecord]) -> None:
        if records:
            self.update_state("studies", {uid: asdict(record) for uid, record in records.items()})
            self.records |= records

    def get_record(self, study_uid: str) -> StudyRecord:
        return self.records.get(study_uid, StudyRecord())

    def get_entries(self, study_uid: str) -> list[Entry]:
        return self._entries_by_study.get(safe_name(study_uid), [])

    def get_related_study_uids(self, study_uid: str) -> list[str]:
        """Return the recorded studies, not known to be deleted, that the index assigns to the same patient."""
        patients = {entry.patient for entry in self.get_entries(study_uid)}
        uids = (uid for patient in sorted(patients) for uid in self._study_uids_by_patient[patient])
        return [uid for uid in uids if not self.records[uid].is_deleted]

    def get_current_entries(self, study_uid: str) -> dict[str, Entry]:
        """Return the entries of the series that the study held when it was last processed, by SeriesInstanceUID."""
        entries = {entry.fingerprint: entry for entry in self.get_entries(study_uid)}
        fingerprints = self.get_record(study_uid).fingerprints
        return {uid: entries[fingerprint] for uid, fingerprint in fingerprints.items() if fingerprint in entries}

    def find_replaced_ids(self, records: Mapping[str, StudyRecord], inventory: Inventory) -> set[str]:
        """Return the ids that leave the index when the studies of the new `records` are processed as `inventory`.

        A deleted series with a result stays, as a prior, unless its study holds a new or an equivalent series.
        """
        inventory_ids = {source.id for source in inventory.sources}
        replaced_ids = set()
        for uid, record in records.items():
            entries_by_name = {PurePath(entry.shown).name: entry for entry in self.get_entries(uid)}
            remaining = [entries_by_name.get(safe_name(series_uid)) for series_uid in record.fingerprints]
            replaced_ids |= self._skipped_ids_by_study.get(safe_name(uid), set())
            for entry in self._get_absent_entries(uid, record):
                is_in_pacs = PurePath(entry.shown).name in map(safe_name, record.counts)  # It is no longer a scan.
                has_replacement = any(other is None or _is_equivalent(other, entry) for other in remaining)
                if has_replacement or is_in_pacs or entry.status == "skipped" or not self.has_result(entry):
                    replaced_ids.add(entry.id)
        moved_entries = (entry for entry in self.entries if PurePath(entry.shown).name in inventory_ids)
        return replaced_ids - {entry.id for entry in moved_entries}

    def find_obsolete_ids(self) -> set[str]:
        """Return the ids of deleted series whose result was removed, or whose voxels the PACS has under new UIDs.

        Orthanc, for one, assigns new UIDs when a study is modified or merged.
        """
        records = {uid: record for uid, record in self.records.items() if record != StudyRecord()}
        deleted_entries = [entry for item in records.items() for entry in self._get_absent_entries(*item)]
        # A series of another server is known to be deleted only once retrieving it has failed.
        deleted_entries += [
            entry for entry in self.entries if entry.message.startswith(DELETED_MESSAGE) and not self.has_result(entry)
        ]
        if not deleted_entries:
            return set()
        current_entries = (entry for uid in records for entry in self.get_current_entries(uid).values())
        checksums = {self._load_checksum(entry) for entry in current_entries if entry.has_result} - {""}
        return {
            entry.id
            for entry in deleted_entries
            if not self.has_result(entry) or self._load_checksum(entry) in checksums
        }

    def _get_absent_entries(self, study_uid: str, record: StudyRecord) -> list[Entry]:
        """Return the study's entries from this PACS whose series are not among the scans of `record`."""
        names = set(map(safe_name, record.fingerprints))
        entries = (entry for entry in self.get_entries(study_uid) if PurePath(entry.shown).name not in names)
        addresses = ((entry, self.cohort.register.kept("addresses", entry.id)) for entry in entries)
        return [entry for entry, address in addresses if address.get("archive") == self.archive.url]

    def _load_checksum(self, entry: Entry) -> str:
        """Return the checksum of the entry's voxels, or an empty string before its inference."""
        if (key := (entry.id, entry.fingerprint, entry.status)) not in self._checksums:
            self._checksums[key] = self.cohort.register.get_checksum(entry)
        return self._checksums[key]

    def is_finished(self, study_uid: str, options_hash: str) -> bool:
        """Return whether each recorded series was processed with these options, and its result is still on disk."""
        record, entries = self.get_record(study_uid), self.get_current_entries(study_uid)
        if record.options_hash != options_hash or len(entries) < len(record.fingerprints):
            return False
        return all(
            entry.status in ("refused", "skipped") or (entry.status == "ok" and self.has_result(entry))
            for entry in entries.values()
        )

    def has_result(self, entry: Entry) -> bool:
        return (self.cohort.output / entry.id / RECORD).exists()

    def take_snapshot(self, study: Study) -> Snapshot:
        """Query the study's series, and the instances of each recorded series except those that lost to a primary."""
        all_series = {value(series, "SeriesInstanceUID"): series for series in self.archive.search_series(study)}
        counts = {
            uid: self.archive.count_instances(study.uid, series)
            for uid, series in all_series.items()
            if value(series, "Modality").upper() in ("CT", "")
        }
        digests = {
            uid: compute_series_digest(self.archive, study.uid, uid, counts[uid])
            for uid, entry in self.get_current_entries(study.uid).items()
            if uid in counts and (entry.status != "skipped" or is_without_lungs(entry))
        }
        return Snapshot(study=study, series_uids=frozenset(all_series), counts=counts, digests=digests)


def hash_matches(study: Study) -> str:
    """Hash the attributes and counts that the study list reports."""
    keywords = (*PATIENT_KEYWORDS, *STUDY_KEYWORDS, *_COUNT_KEYWORDS)
    return short_hash([[value(match, keyword) for keyword in keywords] for match in study.matches])


def is_without_lungs(entry: Entry) -> bool:
    return entry.status == "skipped" and entry.lung_litres == 0


def _is_equivalent(entry: Entry, deleted_entry: Entry) -> bool:
    """Return whether `entry` shows the lungs as well as `deleted_entry` did. A thick or partial series does not."""
    extent, deleted_extent = entry.extent, deleted_entry.extent
    if not (extent and deleted_extent) or entry.status == "refused" or is_without_lungs(entry):
        return entry.has_result
    covers_lungs = entry.is_complete or extent.length_mm >= deleted_extent.length_mm - _LENGTH_TOLERANCE_MM
    is_thin = extent.slice_mm <= max(deleted_extent.slice_mm, THIN_SLICE_MM)
    return covers_lungs and is_thin and extent.is_axial >= deleted_extent.is_axial


def _get_study_name(display_path: str) -> str:
    parts = PurePath(display_path).parts
    return parts[1] if len(parts) == 3 and parts[0] == PATH_ROOT else ""
