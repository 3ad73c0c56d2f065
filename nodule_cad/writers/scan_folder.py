"""One scan's folder in the output. `findings.json` comes last, so it vouches for the files beside it."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pydicom

from data_prep.files import PRIVATE_FOLDER, get_file_state, read_json_object, remove_empty_directory, write_json
from data_prep.ownership import Ledger, staging
from data_prep.reading.sources import Source
from data_prep.reading.volume_files import is_our_mask
from nodule_cad.store import corrections
from nodule_cad.store.results import FORMAT, Result
from nodule_cad.writers.overview import OVERVIEW_FILES, bears_notice

RECORD = "findings.json"
PROVISIONAL = "provisional"  # The fingerprint of a result that was computed without a prior's images.
EDITED = "Move it away and run detect or pacs again. To change a result, use 'nodule-cad review' or 'correct'."
FILES = {
    "masks": ("lungs.nii.gz", "lobes.nii.gz", "nodules.nii.gz", "candidates.nii.gz"),
    "markups": ("markups.mrk.json",),
    "report": ("report.html",),
    "dicom": ("seg.dcm", "sr.dcm"),
}


@dataclass(frozen=True)
class ScanFolder:
    """A `fingerprint` stands for a scan's files and all else that shapes its result."""

    output: Path
    source: Source

    @property
    def path(self) -> Path:
        return self.output / self.source.id

    @property
    def has_result(self) -> bool:
        return self._record.get("format") == FORMAT

    @property
    def has_own_result(self) -> bool:
        """One that nobody has edited."""
        return self.has_result and not self._ledger.in_the_way([RECORD])

    @property
    def fingerprint(self) -> str | None:
        return self._notes.get("fingerprint")

    @property
    def clinical_hash(self) -> str | None:
        """Of the table rows and earlier visits behind the result. None if an earlier release wrote it."""
        return self._notes.get("clinical_hash")

    @property
    def checksum(self) -> str | None:
        """Of the voxels behind the result. None if an earlier release wrote it."""
        return self._notes.get("checksum")

    @property
    def input_hash(self) -> str | None:
        """`Source.content_hash` of the scan that the result was made from."""
        return self._record.get("run", {}).get("input")

    def has_result_for(self, checksum: str) -> bool:
        """Return whether it has an unedited result of the voxels with `checksum`. Earlier releases stored none."""
        return self.has_own_result and self.checksum in (None, checksum)

    def is_taken(self) -> bool:
        """Whether the folder's name is not free for this scan. A file name, unlike a UID, can mean another scan."""
        if self.source.id.casefold() in OVERVIEW_FILES or (os.path.lexists(self.path) and not self.path.is_dir()):
            return True
        if not self.has_result or self.source.refusal:
            return False
        run = self._record.get("run", {})
        earlier = self._notes.get("source") or run.get("source")  # Version 0.1 kept the path in the record.
        if earlier == os.path.abspath(self.source.path):
            return False
        if self.source.named_by_uid:
            return bool(earlier) and os.path.exists(earlier)
        return self.input_hash != self.source.content_hash()

    def in_the_way(self, outputs: Collection[str]) -> list[Path]:
        return self._ledger.in_the_way((RECORD, *_files(outputs)))

    def outputs_done(self, fingerprint: str) -> set[str] | None:
        """The outputs that are all here, if the result was made from the same input in the same way."""
        if self.fingerprint != fingerprint or self._notes.get("unfinished") or not self.has_result:
            return None
        lost = {name for name in self._record["run"]["files"] if not _has_content(self.path / name)}
        return {output for output in self._notes["outputs"] if lost.isdisjoint(FILES[output])}

    def result(self) -> tuple[Result, float]:
        """With the seconds that it took."""
        return Result.from_json(self._record), self._record["run"]["seconds"]

    def would_lose_by_part(self, fingerprint: str) -> bool:
        """Whether it holds another, whole result, which one that lacks an output must not replace."""
        return self.has_result and self.outputs_done(fingerprint) is None and not self._notes.get("failed")

    def commit(
        self,
        staged: Path,
        result: Result,
        *,
        fingerprint: str,
        checksum: str,
        clinical_hash: str,
        seconds: float,
        done: set[str],
        failed: set[str],
    ) -> None:
        """Move in the files from `staged`, and remove those of an outdated result."""
        kept = self.outputs_done(fingerprint) or set()
        files = sorted(staged.iterdir())
        staying = [self.path / name for name in _files(kept) if (self.path / name).exists()]
        sizes = {path.name: path.stat().st_size for path in (*staying, *files)}
        run = {"input": self.source.content_hash(), "seconds": seconds, "files": sizes}
        write_json(staged / RECORD, {**result.to_json(), "run": run})
        notes = {"source": os.path.abspath(self.source.path), "fingerprint": fingerprint}
        notes |= {"checksum": checksum, "clinical_hash": clinical_hash}
        self._ledger.replace(
            [*files, staged / RECORD],
            outdated=(*_files(FILES.keys() - kept), RECORD),
            notes={**notes, "outputs": sorted(kept | done), "failed": sorted(failed)},
        )

    def relabel_result(self, result: Result) -> None:
        """Replace only `findings.json`, for a scan that cannot be recomputed. The next run tries to recompute it."""
        with staging(self.output, self.source.id) as staged:
            write_json(staged / RECORD, {**result.to_json(), "run": self._record["run"]})
            fingerprint = PROVISIONAL if self.fingerprint == PROVISIONAL else "relabeled"
            self._ledger.replace([staged / RECORD], notes={**self._notes, "fingerprint": fingerprint})

    def remove_outputs(self) -> None:
        """Delete the unmodified files that nodule-cad wrote, and the directory if that leaves it empty."""
        self._ledger.remove((RECORD, *_files(FILES)))
        if not any(os.path.lexists(self.path / name) for name in (RECORD, *_files(FILES))):
            self._ledger.record.unlink(missing_ok=True)
        remove_empty_directory(self.path)

    def get_corrections_state(self) -> list[int]:
        """Return the size and mtime of the corrections file, which a copy of the output directory preserves."""
        return get_file_state(self.path / corrections.FILE)[:2]

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self.path, self.output / PRIVATE_FOLDER / "scans" / f"{self.source.id}.json", self._recognizes)

    @cached_property
    def _notes(self) -> dict[str, Any]:
        return self._ledger.notes

    @cached_property
    def _record(self) -> dict[str, Any]:
        return read_json_object(self.path / RECORD)

    def _recognizes(self, path: Path) -> bool:
        """A file of ours says so itself. Where a record stands beside it, that has its size too."""
        if path.name == RECORD:
            return self.has_result
        if self.has_result and self._record.get("run", {}).get("files", {}).get(path.name) != path.stat().st_size:
            return False
        if path.suffix == ".dcm":
            return _is_our_dicom(path)
        return is_our_mask(path) if path.suffix == ".gz" else bears_notice(path)


def _files(outputs: Collection[str]) -> list[str]:
    return [name for output in outputs for name in FILES.get(output, ())]


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _is_our_dicom(path: Path) -> bool:
    try:
        return pydicom.dcmread(path, stop_before_pixels=True).get("Manufacturer") == "nodule-cad"
    except Exception:  # pydicom raises many types for what is not DICOM.
        return False
