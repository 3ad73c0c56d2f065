"""Updating the register and the result directories as one transaction, which any later command can complete."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from data_prep.files import move_files, read_json_object, remove_empty_directory, write_json
from data_prep.reading.sources import Source, short_hash
from nodule_cad.store import corrections
from nodule_cad.store.register import Entry, Listing, Register
from nodule_cad.writers.scan_folder import ScanFolder

SUPERSEDED_DIRECTORY = "superseded"  # In the private directory: the corrections of scans that have left the register.
_JOURNAL_FILE, _MOVING_DIRECTORY = "journal.json", "moving"
_EDITED_MARKUPS = "edited-*.mrk.json"
_MOVED_RECORD_KINDS = ("scans", "marks")


def commit_changes(
    register: Register,
    listing: Listing,
    *,
    entries: Sequence[Entry],
    addresses: Mapping[str, dict[str, Any]],
    removed: Sequence[Entry],
    renamed: Mapping[str, str],
) -> None:
    """Write the changes to the journal, then apply them. The output directory must be locked.

    Args:
        entries: The entries to save.
        addresses: `Source.address` by scan id, for the entries whose files have changed.
        removed: The entries to delete with their outputs. Their corrections move to `SUPERSEDED_DIRECTORY`.
        renamed: The new id by old id, for the result directories to move.
    """
    names = {entry.id: f"{_get_scan_key(entry, register.get_checksum(entry))}-{time.time_ns()}" for entry in removed}
    journal = {"listing": vars(listing), "entries": list(map(asdict, entries)), "addresses": addresses}
    write_json(register.folder / _JOURNAL_FILE, journal | {"removed": names, "renamed": renamed, "is_detached": False})
    replay_journal(register)


def replay_journal(register: Register) -> None:
    """Apply the journal, if there is one. Each step is idempotent. The output directory must be locked."""
    journal_path, output_directory = register.folder / _JOURNAL_FILE, register.folder.parent
    if not (journal := read_json_object(journal_path)):
        return
    moving_directory = register.folder / _MOVING_DIRECTORY
    # All old ids are released before any is reused, because two scans may have swapped their names.
    if not journal["is_detached"] and (journal["removed"] or journal["renamed"]):
        for scan_id, name in journal["removed"].items():
            directory = ScanFolder(output_directory, Source(scan_id, Path()))
            _move_corrections(directory.path, register.folder / SUPERSEDED_DIRECTORY / name)
            directory.remove_outputs()
            register.delete_entry(scan_id)
        for old_id, new_id in journal["renamed"].items():
            _move_scan(output_directory, old_id, moving_directory, new_id)
            register.delete_entry(old_id)
        write_json(journal_path, journal | {"is_detached": True})
    for new_id in journal["renamed"].values():
        _move_scan(moving_directory, new_id, output_directory, new_id)
    register.save_listing(Listing.from_json(journal["listing"]))
    for scan_id, address in journal["addresses"].items():
        register.keep("addresses", scan_id, address)
    for row in journal["entries"]:
        register.save(Entry.from_json(row))
    journal_path.unlink()


def has_superseded_corrections(register: Register) -> bool:
    return any((register.folder / SUPERSEDED_DIRECTORY).glob(f"*/{corrections.FILE}"))


def restore_corrections(register: Register, entry: Entry, checksum: str, result_directory: Path) -> None:
    """Move the latest superseded corrections of the same patient id and voxel `checksum` into `result_directory`."""
    pattern = f"{_get_scan_key(entry, checksum)}-*/{corrections.FILE}"
    for path in sorted((register.folder / SUPERSEDED_DIRECTORY).glob(pattern))[-1:]:
        _move_corrections(path.parent, result_directory)


def _get_scan_key(entry: Entry, checksum: str) -> str:
    return short_hash(entry.identity.patient_id, checksum)


def _move_corrections(source_directory: Path, target_directory: Path) -> None:
    move_files([*source_directory.glob(_EDITED_MARKUPS), source_directory / corrections.FILE], target_directory)
    remove_empty_directory(source_directory)


def _move_scan(source_root: Path, source_id: str, target_root: Path, target_id: str) -> None:
    """Move a result directory and its private records from one root, laid out as an output directory, to another."""
    move_files((source_root / source_id).glob("*"), target_root / target_id)
    remove_empty_directory(source_root / source_id)
    for kind in _MOVED_RECORD_KINDS:
        if (record := Register(source_root).folder / kind / f"{source_id}.json").exists():
            (directory := Register(target_root).folder / kind).mkdir(parents=True, exist_ok=True)
            os.replace(record, directory / f"{target_id}.json")
