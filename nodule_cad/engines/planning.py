"""Deciding which scans of an output directory a run must process, so that the directory equals a fresh run."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from data_prep.annotations.patients import Patients
from data_prep.errors import some
from data_prep.files import PRIVATE_FOLDER, get_file_state
from data_prep.grouping import group_by
from data_prep.reading.discovery import Inventory
from data_prep.reading.sources import Source
from nodule_cad import options
from nodule_cad.engines.journal import SUPERSEDED_DIRECTORY
from nodule_cad.engines.patient_ids import assign_patients
from nodule_cad.engines.scan_matching import Match, ScanMatcher, path_exists
from nodule_cad.store.configs import Config
from nodule_cad.store.register import Entry, Listing, Register, name_of
from nodule_cad.store.remembered import Remembered
from nodule_cad.writers.scan_folder import RECORD, ScanFolder

# These describe one input, so outside a cohort a scan keeps the values that it was given with.
PER_SCAN_OPTIONS = ("prior", "scan_date", "prior_date", "search_region")
# Only these can be compared with the stored config of another release.
_PORTABLE_OPTIONS = ("mode", "threshold", "guideline")


@dataclass(frozen=True, kw_only=True)
class Request:
    """The inputs and options of one run.

    Attributes:
        roots: The paths that were searched for `inventory`.
        superseded: The ids of scans that must leave the register, unless `inventory` has them.
        patients: The table in force, if there is one.
        has_explicit_table: Whether this run names that table, as opposed to the output directory remembering it.
        covers_pacs: Whether the run is that of `pacs`, whose explicit table is about every PACS scan.
        config: As `as_stored` returns it.
    """

    inventory: Inventory
    roots: Sequence[Path]
    superseded: Collection[str]
    listing: Listing
    patients: Patients | None
    has_explicit_table: bool
    covers_pacs: bool
    config: Config
    code_hash: str
    options_hash: str


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run will do.

    Attributes:
        groups: The entries to process: one patient's in each group, or outside a cohort one entry.
        sources: The sources that were discovered, by id. Other entries are read through their stored address.
        configs: The configs that the entries of `groups` name.
        notices: For the console: the effects on scans that the run was not given.

    `changed`, `addresses`, `removed` and `renamed` are the arguments of `commit_changes`.
    """

    groups: list[list[Entry]]
    sources: dict[str, Source]
    given_ids: set[str]
    configs: dict[str, Config]
    listing: Listing
    changed: list[Entry]
    addresses: dict[str, dict[str, Any]]
    removed: list[Entry]
    renamed: dict[str, str]
    notices: list[str]


class Planner:
    """Nothing is written."""

    def __init__(self, output_directory: Path, register: Register, request: Request) -> None:
        self._output_directory, self._register, self._request = output_directory, register, request
        self._stored, self._is_cohort = register.entries(), request.listing.is_cohort
        self._previous_table = register.listing.patients_path
        self._configs = {name_of(request.config): request.config}
        self._load_config = cache(lambda name: register.kept("configs", name))
        self._select_config = cache(self._merge_config)

    def make_plan(self) -> Plan:
        request, stored = self._request, self._stored
        superseded = set(request.superseded) - {source.id for source in request.inventory.sources}
        matcher = ScanMatcher(self._output_directory, self._register, stored.values())
        matches, remaining = matcher.match_sources(request.inventory.sources, superseded)
        given_ids = {match.source.id for match in matches if match.is_given}
        predecessors = {match.source.id: match.predecessor for match in matches if match.predecessor}
        predecessors |= {entry.id: entry for entry in remaining}
        inherited_ids = {entry.id for entry in predecessors.values()}
        removed = [entry for entry in stored.values() if entry.id not in inherited_ids]

        entries = [
            self._retain_rows(entry, entry.id in given_ids) for entry in (*map(_make_entry, matches), *remaining)
        ]
        entries = assign_patients(entries, request.patients, self._register, header_ids=request.listing.header_ids)
        entries = [self._apply_scan_date(entry, entry.id in given_ids) for entry in entries]
        by_id = {entry.id: entry for entry in entries}
        stale = [entry for entry in entries if self._is_stale(entry, predecessors.get(entry.id), by_id)]
        outdated = [entry for entry in entries if self._has_other_options(entry)]

        get_group = (lambda entry: entry.patient) if self._is_cohort else (lambda entry: entry.id)
        departed = [*removed, *(predecessors[entry.id] for entry in stale if entry.id in predecessors)]
        changed_groups = set(map(get_group, (*stale, *outdated, *departed)))
        active_groups = changed_groups | {get_group(by_id[scan_id]) for scan_id in given_ids}
        entries = [
            self._apply_options(entry, entry.id in given_ids) if get_group(entry) in active_groups else entry
            for entry in sorted(entries, key=lambda entry: (entry.shown, entry.id))
        ]
        changed_groups |= {get_group(entry) for entry in entries if _has_other_settings(entry, stored.get(entry.id))}
        entries = [replace(e, status="pending") if get_group(e) in changed_groups else e for e in entries]
        active = [entry for entry in entries if get_group(entry) in active_groups]
        removed_ids = {entry.id for entry in removed}
        changed = [entry for entry in entries if entry != stored.get(entry.id) or entry.id in removed_ids]
        renamed = {entry.id: scan_id for scan_id, entry in predecessors.items() if entry.id != scan_id}
        changed_ids = {entry.id for entry in changed}
        return Plan(
            groups=list(group_by(active, get_group).values()),
            sources={match.source.id: match.source for match in matches if not _is_migrated_only(match)},
            given_ids=given_ids,
            configs=self._configs,
            listing=replace(request.listing, skipped=self._list_skipped(entries)),
            changed=changed,
            addresses={m.source.id: m.source.address() for m in matches if m.source.id in changed_ids},
            removed=removed,
            renamed=renamed,
            notices=list(self._list_notices(entries, outdated, removed, given_ids)),
        )

    def _retain_rows(self, entry: Entry, is_given: bool) -> Entry:
        """Keep the rows of a table at another path, unless this run gives the scan together with its own table."""
        request, table = self._request, self._request.listing.patients_path
        if table != self._previous_table and entry.listed and not entry.table_error:
            origin = entry.retained_table if entry.retained_facts else self._previous_table or ""
            entry = replace(entry, retained_facts=entry.listed, retained_table=origin)
        if not entry.retained_facts:
            return entry
        is_covered = is_given or (request.covers_pacs and self._register.is_in_pacs(entry))
        if entry.retained_table == table or (request.has_explicit_table and is_covered):
            return replace(entry, retained_facts={}, retained_table="")
        return entry

    def _is_stale(self, entry: Entry, predecessor: Entry | None, entries: dict[str, Entry]) -> bool:
        """Return whether the stored result of `entry` may differ from that of a fresh run, the options aside."""
        if predecessor is None or self._get_inputs(entry) != self._get_inputs(predecessor):
            return True
        if entry.status == "pending" or (entry.status == "failed" and not self._register.is_in_pacs(entry)):
            return True
        if self._is_cohort and entry.status == "ok" and entry.primary is None:
            return True
        if any(scan_id not in entries or _is_on_disk(entries[scan_id]) for scan_id in entry.missing_ids):
            return True
        directory = self._get_directory(entry)
        if entry.has_result and not (directory.path / RECORD).exists():
            return True
        return entry.corrections_state not in (None, directory.get_corrections_state())

    def _get_inputs(self, entry: Entry) -> object:
        files = entry.id, entry.fingerprint, entry.refusal, entry.identity.exam_key
        return files, entry.patient, entry.date, entry.listed, entry.table_error, self._is_cohort and entry.warnings

    def _has_other_options(self, entry: Entry) -> bool:
        """An upgrade alone does not count, so that it changes no result of a scan that it was not given."""
        request, config = self._request, self._load_config(entry.config)
        if not config or not (self._is_cohort or config.get("bundle") == request.config["bundle"]):
            return False
        if entry.code_hash == request.code_hash:
            return entry.options_hash != request.options_hash
        return any(config.get(name) != request.config.get(name) for name in _PORTABLE_OPTIONS)

    def _merge_config(self, stored_name: str | None) -> str:
        """Return the name of the config for a scan whose stored config is `stored_name`, or None if it was given."""
        config = self._request.config
        if stored_name and not self._is_cohort and (stored := self._load_config(stored_name)):
            if stored.get("bundle") != config["bundle"]:
                return stored_name
            config = config | {name: stored.get(name) for name in PER_SCAN_OPTIONS if name in config}
        self._configs[name_of(config)] = config
        return name_of(config)

    def _apply_scan_date(self, entry: Entry, is_given: bool) -> Entry:
        config = self._request.config if is_given or self._is_cohort else self._load_config(entry.config)
        scan_date = options.day("scan_date", config.get("scan_date"))
        return replace(entry, date=scan_date.isoformat()) if scan_date else entry

    def _apply_options(self, entry: Entry, is_given: bool) -> Entry:
        request, name = self._request, self._select_config(None if is_given else entry.config)
        if name not in self._configs:
            return entry
        if entry.options_hash != request.options_hash and _is_on_disk(entry):
            entry = replace(entry, lung_litres=None, is_complete=None)
        return replace(entry, config=name, code_hash=request.code_hash, options_hash=request.options_hash)

    def _list_skipped(self, entries: Iterable[Entry]) -> tuple[dict[str, str], ...]:
        """Keep the rows of earlier runs while their files exist, unless this run has examined the same path."""
        request = self._request
        rows = [
            {"id": skipped.id, "shown": str(skipped.path), "reason": skipped.reason}
            | ({"path": os.path.abspath(skipped.path)} if path_exists(skipped.path) else {})
            for skipped in request.inventory.skipped
        ]
        renewed = {(row["id"], row.get("path", row["shown"])) for row in rows}
        renewed |= {(entry.id, entry.shown) for entry in entries}
        roots = {Path(os.path.abspath(root)) for root in request.roots}

        def is_current(row: dict[str, str]) -> bool:
            if row["id"] in request.superseded or (row["id"], row.get("path", row["shown"])) in renewed:
                return False
            path = Path(row["path"]) if "path" in row else None
            return path is None or (path_exists(path) and roots.isdisjoint((path, *path.parents)))

        rows += filter(is_current, self._register.listing.skipped)
        return tuple(sorted(rows, key=lambda row: (row["shown"], row["id"], row["reason"])))

    def _list_notices(
        self, entries: Sequence[Entry], outdated: Sequence[Entry], removed: Sequence[Entry], given_ids: set[str]
    ) -> Iterator[str]:
        stored = self._stored
        if count := sum(entry.id not in given_ids for entry in outdated):
            yield f"Scans of earlier runs that are updated to the options of this run: {count}."
        if count := sum(entry.status == "ok" and entry.code_hash != self._request.code_hash for entry in entries):
            yield f"Scans that keep the result of another release: {count}. Give them again to recompute them."
        if ids := [e.id for e in entries if e.id in stored and stored[e.id].listed.keys() - e.listed.keys()]:
            yield f"The patients table lacks values that an earlier one had for {some(ids)}. They no longer apply."
        if ids := [entry.id for entry in removed if self._get_directory(entry).get_corrections_state()]:
            directory = f"{PRIVATE_FOLDER}/{SUPERSEDED_DIRECTORY}"
            yield f"{some(ids)} was replaced or removed. Its corrections are in {directory}, until its images return."

    def _get_directory(self, entry: Entry) -> ScanFolder:
        return ScanFolder(self._output_directory, Remembered.of(entry, self._register))


def _make_entry(match: Match) -> Entry:
    source, located, predecessor = match.source, match.located, match.predecessor
    shown = located.shown if located and not match.is_given else str(source.path)
    file_states = source.get_file_states()
    has_same_files = located and (match.fingerprint == located.fingerprint != "" or _is_migrated_only(match))
    if located and predecessor is located and has_same_files:
        return replace(located, shown=shown, identity=source.identity, file_states=file_states)
    return Entry(
        id=source.id,
        path=match.path,
        shown=shown,
        fingerprint=match.fingerprint,
        named_by_uid=source.named_by_uid,
        refusal=source.refusal,
        identity=predecessor.identity if predecessor and source.refusal else source.identity,
        listed=predecessor.listed if predecessor else {},
        retained_facts=predecessor.retained_facts if predecessor else {},
        retained_table=predecessor.retained_table if predecessor else "",
        config=located.config if located else "",
        file_states=file_states,
        checksum="",
    )


def _is_migrated_only(match: Match) -> bool:
    """Return whether a version 1 entry was matched only to add the fields that it lacks."""
    entry = match.located
    if match.is_given or entry is None or entry.file_states or entry.refusal or match.predecessor is not entry:
        return False
    return entry.identity.exam_key == match.source.identity.exam_key


def _has_other_settings(entry: Entry, stored: Entry | None) -> bool:
    return stored is None or (entry.code_hash, entry.config) != (stored.code_hash, stored.config)


def _is_on_disk(entry: Entry) -> bool:
    return bool(entry.file_states) and all(get_file_state(path) == state for path, state in entry.file_states.items())
