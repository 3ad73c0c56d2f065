"""Storing the SEG and SR of each result in the PACS that its scan came from."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pydicom
from pydicom.errors import InvalidDicomError

from data_prep.errors import InputError
from data_prep.ownership import locked
from data_prep.reading.sources import short_hash
from nodule_cad.store.register import Entry
from nodule_cad.tools.desk import LOCK_TIMEOUT_SECONDS
from nodule_cad.tools.pacs_index import PacsIndex, Snapshot
from nodule_cad.writers.dicom_identity import record_sent_document
from nodule_cad.writers.scan_folder import FILES


@dataclass(frozen=True, eq=False)
class ResultSender:
    """The state "sent" maps a scan id to a hash of the modification times of the files that were stored."""

    index: PacsIndex

    def find_unsent_entries(self) -> dict[str, list[Entry]]:
        """Return the entries whose present SEG and SR are not recorded as stored, by StudyInstanceUID."""
        sent_hashes = self.index.load_state("sent")
        entries_by_study = {
            study_uid: [
                entry
                for entry in self.index.get_current_entries(study_uid).values()
                if entry.status == "ok" and self._hash_files(entry) not in (None, sent_hashes.get(entry.id))
            ]
            for study_uid in self.index.records
        }
        return {study_uid: entries for study_uid, entries in entries_by_study.items() if entries}

    def invalidate_missing_results(self, snapshot: Snapshot) -> None:
        """Record as unsent each of the study's results whose SEG or SR the PACS does not list."""
        for entry in self.index.get_entries(snapshot.study.uid):
            is_missing = any(
                header.SeriesInstanceUID not in snapshot.series_uids for header in self._read_headers(entry)
            )
            if is_missing and self.index.load_state("sent").get(entry.id):
                self.index.update_state("sent", {entry.id: None})

    def record_predecessors(self, entries: Iterable[Entry]) -> None:
        """Record the sent results of `entries` before a batch replaces them. Version 0.1 did not when it sent them."""
        sent_hashes = self.index.load_state("sent")
        for entry in entries:
            if entry.status == "ok" and sent_hashes.get(entry.id):
                for header in self._read_headers(entry):
                    record_sent_document(header, self.index.cohort.output)

    def send_result(self, entry: Entry) -> None:
        output_directory = self.index.cohort.output
        with locked(output_directory, LOCK_TIMEOUT_SECONDS):
            if self.index.cohort.folder(entry).in_the_way(["dicom"]):
                raise InputError("its SEG or SR was edited by another program.")
            if (files_hash := self._hash_files(entry)) is None:
                return
            contents = [path.read_bytes() for path in self._get_paths(entry)]
        headers = [pydicom.dcmread(io.BytesIO(content), stop_before_pixels=True) for content in contents]
        for header in headers:  # First, because a failed request may still have stored it.
            record_sent_document(header, output_directory)
        files = {str(header.SOPInstanceUID): content for header, content in zip(headers, contents, strict=True)}
        self.index.archive.store_instances(files)
        self.index.update_state("sent", {entry.id: files_hash})

    def _get_paths(self, entry: Entry) -> list[Path]:
        return [self.index.cohort.output / entry.id / name for name in FILES["dicom"]]

    def _hash_files(self, entry: Entry) -> str | None:
        with suppress(FileNotFoundError):
            return short_hash([path.stat().st_mtime_ns for path in self._get_paths(entry)])
        return None

    def _read_headers(self, entry: Entry) -> Iterator[pydicom.Dataset]:
        for path in self._get_paths(entry):
            with suppress(OSError, InvalidDicomError):
                yield pydicom.dcmread(path, stop_before_pixels=True)
