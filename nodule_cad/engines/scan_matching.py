"""Matching the sources of a run to the entries of the output directory: which are new, moved, replaced or removed."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from data_prep.errors import InputError, Unavailable
from data_prep.files import get_file_state
from data_prep.grouping import group_by
from data_prep.reading.discovery import with_path_in_id
from data_prep.reading.identity import Identity
from data_prep.reading.sources import Source
from nodule_cad.store.register import Entry, Register
from nodule_cad.store.remembered import Remembered, get_base_id, has_base_id, rediscover_source, remove_path_suffix
from nodule_cad.writers.scan_folder import ScanFolder


@dataclass(eq=False)
class Match:
    """A source and the entries that correspond to it.

    Attributes:
        is_given: False for a registered scan whose files have changed, but that this run was not given.
        located: The entry with the same path or UID. The source takes its id.
        predecessor: The entry whose result directory the source inherits. It differs from `located` after a rename.
    """

    source: Source
    is_given: bool = True
    located: Entry | None = None
    predecessor: Entry | None = None

    @cached_property
    def path(self) -> str:
        return os.path.abspath(self.source.path)

    @cached_property
    def files(self) -> set[str]:
        return set(self.source.address().get("files", ()))

    @cached_property
    def fingerprint(self) -> str:
        """Empty if the files cannot be accessed. Reading the scan then reports the cause."""
        with suppress(OSError):
            return "" if self.source.refusal else self.source.fingerprint()
        return ""

    @cached_property
    def content_hash(self) -> str | None:
        with suppress(OSError):
            return self.source.content_hash()
        return None

    @cached_property
    def checksum(self) -> str | None:
        """Of the voxels, or None if they are unreadable. It reads the whole scan."""
        try:
            return self.source.read().checksum
        except Unavailable:
            raise
        except (InputError, OSError):
            return None

    @property
    def is_changed(self) -> bool:
        """Whether the source may be readable, and its files differ from those of `located`."""
        return bool(self.fingerprint) and (self.located is None or self.located.fingerprint != self.fingerprint)


class ScanMatcher:
    """Nothing is written. Voxels are read only where paths and headers cannot tell two scans apart."""

    def __init__(self, output_directory: Path, register: Register, entries: Iterable[Entry]) -> None:
        self._output_directory, self._register = output_directory, register
        self._entries = {entry.id: entry for entry in entries}
        self._rediscovered: dict[str, Source | None] = {}

    def match_sources(self, sources: Sequence[Source], superseded: Collection[str]) -> tuple[list[Match], list[Entry]]:
        """Return the matches, each source with its final id, and the entries that stay without a source.

        Any other entry, unless it is a match's `predecessor`, leaves the register.
        """
        matches = [Match(source) for source in sources]
        unmatched = {scan_id: entry for scan_id, entry in self._entries.items() if scan_id not in superseded}
        self._match_by_path(matches, unmatched)
        self._match_by_uid(matches, unmatched)
        self._match_by_files(matches, unmatched)
        matches = list(map(self._complete_series, matches))
        matches += self._match_changed_files(matches, unmatched)
        missing = {scan_id: entry for scan_id, entry in unmatched.items() if self._is_missing(entry)}
        self._match_by_content(matches, missing)
        for match in matches:
            if match.predecessor and match.predecessor is match.located and self._is_other_scan(match, match.located):
                match.predecessor = None
        inherited_ids = {match.predecessor.id for match in matches if match.predecessor}
        remaining = [entry for entry in unmatched.values() if entry.id not in inherited_ids]
        present = [entry for entry in remaining if entry.id not in missing]
        present += [match.located for match in matches if match.located and not match.is_changed]
        new_by_path = group_by((match for match in matches if match.is_changed and not match.located), lambda m: m.path)
        present_by_key = group_by(present, _get_copy_key)
        remaining = [
            entry
            for entry in remaining
            if entry.id not in missing or not self._is_obsolete(entry, new_by_path, present_by_key)
        ]
        self._assign_ids(matches, remaining)
        return matches, remaining

    def _match_by_path(self, matches: Sequence[Match], unmatched: dict[str, Entry]) -> None:
        entries_by_path = group_by(unmatched.values(), lambda entry: entry.path)
        for match in matches:
            base_id = get_base_id(match.source)
            for entry in entries_by_path.get(match.path, ()):
                if entry.id in unmatched and has_base_id(entry.id, base_id):
                    match.located = match.predecessor = unmatched.pop(entry.id)
                    break

    def _match_by_uid(self, matches: Sequence[Match], unmatched: dict[str, Entry]) -> None:
        """Two series with one UID stay separate only while both are on disk and their images differ."""
        with_uid = (entry for entry in unmatched.values() if entry.named_by_uid)
        entries_by_uid = group_by(with_uid, lambda entry: remove_path_suffix(entry.id))
        for match in matches:
            if match.located or not match.source.named_by_uid:
                continue
            uid, exam_key = get_base_id(match.source), match.source.identity.exam_key
            candidates = entries_by_uid.get(remove_path_suffix(uid), [])
            for entry in sorted(candidates, key=lambda entry: (entry.identity.exam_key != exam_key, entry.id)):
                if entry.id in unmatched and has_base_id(entry.id, uid) and self._can_replace(match, entry):
                    match.located = match.predecessor = unmatched.pop(entry.id)
                    break

    def _can_replace(self, match: Match, entry: Entry) -> bool:
        if self._register.is_in_pacs(entry) or self._is_missing(entry) or match.files & self._get_files(entry):
            return True
        checksum = self._register.get_checksum(entry)
        return checksum == match.checksum if checksum else entry.identity.exam_key == match.source.identity.exam_key

    def _match_by_files(self, matches: Sequence[Match], unmatched: dict[str, Entry]) -> None:
        """Release the entries whose unchanged DICOM files a source now includes, such as two halves of one series."""
        changed = [match for match in matches if match.is_changed]
        owners = {os.path.abspath(file.path): m for m in changed for file in m.source.files if file.member is None}
        for entry in list(unmatched.values()):
            if (match := owners.get(next(iter(entry.file_states), ""))) and not _has_changed_files(entry):
                del unmatched[entry.id]
                match.predecessor = match.predecessor or entry

    def _complete_series(self, match: Match) -> Match:
        """Some of the files of a registered series stand for all of them, while all of them exist."""
        entry = match.located
        is_subset = entry and match.is_changed and match.files and match.files < self._get_files(entry)
        source = self._rediscover(entry) if entry and is_subset else None
        return replace(match, source=source) if source else match

    def _match_changed_files(self, given: Sequence[Match], unmatched: dict[str, Entry]) -> list[Match]:
        """Return a match for each registered scan that was not given, but was modified in place."""
        matches = []
        for entry in [entry for entry in unmatched.values() if _has_changed_files(entry)]:
            if (source := self._rediscover(entry)) is None:
                continue
            match = Match(source, is_given=False, located=entry, predecessor=entry)
            if any(not other.located and other.files & match.files for other in given):
                self._rediscovered[entry.id] = None  # A new source has taken its files.
                continue
            matches.append(match)
            del unmatched[entry.id]
        return matches

    def _match_by_content(self, matches: Sequence[Match], missing: dict[str, Entry]) -> None:
        """Pair the moved, renamed and swapped scans that no UID identifies."""
        targets = [m for m in matches if m.is_changed and m.files and not (m.located and m.source.named_by_uid)]
        targets = [match for match in targets if match.located or not match.predecessor]
        if not targets or (not missing and (len(targets) == 1 or not any(match.located for match in targets))):
            return
        targets = [m for m in targets if not m.located or m.content_hash != self._get_directory(m.located).input_hash]
        displaced = {match.located.id: match for match in targets if match.located}
        available = missing | {scan_id: self._entries[scan_id] for scan_id in displaced}
        index = defaultdict(list)
        for entry in available.values():
            for key in _get_content_keys(self._get_directory(entry).input_hash, entry.path, entry.identity):
                index[key].append(entry)
        for match in targets if index else ():
            keys = _get_content_keys(match.content_hash, match.path, match.source.identity)
            candidates = [entry for key in keys for entry in index.get(key, ())]
            for entry in sorted(candidates, key=lambda entry: not has_base_id(entry.id, get_base_id(match.source))):
                if entry.id in available and self._register.get_checksum(entry) == match.checksum:
                    del available[entry.id]
                    if entry.id in displaced and displaced[entry.id].predecessor is entry:
                        displaced[entry.id].predecessor = None
                    match.predecessor = entry
                    break

    def _is_other_scan(self, match: Match, entry: Entry) -> bool:
        """Return whether another patient's or study's images have taken the path or the UID of `entry`."""
        old, new = entry.identity, match.source.identity
        is_other_patient = old.patient_id != new.patient_id or old.demographics.contradicts(new.demographics)
        if match.source.refusal or not (is_other_patient or (old.study_uid != new.study_uid and old.day != new.day)):
            return False
        checksum = self._register.get_checksum(entry)
        return bool(checksum) and checksum != match.checksum

    def _is_obsolete(
        self, entry: Entry, new_by_path: dict[str, list[Match]], present_by_key: dict[Hashable, list[Entry]]
    ) -> bool:
        """Return whether an entry whose images are missing has no result, was replaced, or has a registered copy."""
        if not self._get_directory(entry).has_result:
            return True
        if any(not _is_other_exam(match.source, entry) for match in new_by_path.get(entry.path, ())):
            return True
        copies = present_by_key.get(_get_copy_key(entry), ())
        checksum = self._register.get_checksum(entry) if copies else ""
        return bool(checksum) and any(self._register.get_checksum(copy) == checksum for copy in copies)

    def _assign_ids(self, matches: Sequence[Match], remaining: Sequence[Entry]) -> None:
        """A registered scan keeps its id. A new one gets a path suffix if its name is in use."""
        located = [match.located for match in matches if match.located]
        used_ids = {entry.id.casefold() for entry in (*remaining, *located)}
        for match in matches:
            source = match.source
            if match.located:
                source = replace(source, id=match.located.id)
            elif source.id.casefold() in used_ids or (
                source.id not in self._entries and ScanFolder(self._output_directory, source).is_taken()
            ):
                source = with_path_in_id(source)
                while source.id.casefold() in used_ids:
                    source = with_path_in_id(source)
            used_ids.add(source.id.casefold())
            match.source = source

    def _is_missing(self, entry: Entry) -> bool:
        """Return whether the files of `entry` no longer hold its series. A PACS is not queried."""
        if self._register.is_in_pacs(entry):
            return False
        if entry.refusal and not any(entry.file_states.values()):  # A broken link, or a member of a zip file.
            return not path_exists(Path(entry.path))
        return _has_changed_files(entry) and self._rediscover(entry) is None

    def _rediscover(self, entry: Entry) -> Source | None:
        if entry.id not in self._rediscovered:
            self._rediscovered[entry.id] = None
            with suppress(InputError):
                source = rediscover_source(entry, self._register)
                self._rediscovered[entry.id] = None if source.refusal and entry.has_result else source
        return self._rediscovered[entry.id]

    def _get_files(self, entry: Entry) -> set[str]:
        return set(self._register.kept("addresses", entry.id).get("files", ()))

    def _get_directory(self, entry: Entry) -> ScanFolder:
        return ScanFolder(self._output_directory, Remembered.of(entry, self._register))


def path_exists(path: Path) -> bool:
    """Return whether `path` exists, or lies inside an existing zip or tar file."""
    return os.path.lexists(path) or any(parent.is_file() for parent in path.parents)


def _has_changed_files(entry: Entry) -> bool:
    """An entry without `file_states` counts as changed, so that the headers of a version 1 entry are read again."""
    return not entry.file_states or any(get_file_state(path) != state for path, state in entry.file_states.items())


def _is_other_exam(source: Source, entry: Entry) -> bool:
    """Return whether a reused path, such as a CD drive, holds another exam, and not a replacement for `entry`."""
    old, new = entry.identity, source.identity
    is_other_study = source.named_by_uid and entry.named_by_uid and old.study_uid != new.study_uid
    return is_other_study and (old.patient_id, old.day) != (new.patient_id, new.day)


def _get_content_keys(content_hash: str | None, path: str, identity: Identity) -> Iterator[Hashable]:
    """Yield the values of which a moved scan keeps at least one."""
    if content_hash:
        yield "content", content_hash
    if any(identity.exam_key):
        yield from (("exam", identity.exam_key), ("path", path))


def _get_copy_key(entry: Entry) -> Hashable:
    """Return a value that is equal for two copies of one scan."""
    name = remove_path_suffix(entry.id) if entry.named_by_uid else [state[:1] for state in entry.file_states.values()]
    return repr(name), entry.identity.exam_key, entry.listed.get("patient"), entry.listed.get("date")
