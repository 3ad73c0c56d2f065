"""Finding every scan in a file, folder or tree, and accounting for all else in it."""

from __future__ import annotations

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from data_prep.errors import InputError
from data_prep.files import PRIVATE_FOLDER, is_partial, safe_name
from data_prep.reading.containers import File, Opener, archive_name
from data_prep.reading.dicom_files import damaged
from data_prep.reading.dicom_groups import Group, Item, group_files
from data_prep.reading.dicom_kinds import Kind, classify
from data_prep.reading.scan import MAX_VOXELS, Scan
from data_prep.reading.sources import Source, short_hash
from data_prep.reading.volume_files import SLICER_SEGMENTATION_SUFFIXES, data_files, is_our_mask, volume_name

UNREAD_FORMAT = "an archive or a format that is not read; unpack or convert it if it holds a scan"
_UNSUPPORTED = (".gz", ".xz", ".bz2", ".7z", ".rar", ".hdr", ".mnc", ".mgz")
_MOST_HEADER_BYTES = 1 << 26


@dataclass(frozen=True)
class Skipped:
    id: str
    path: Path
    reason: str


@dataclass(frozen=True)
class Inventory:
    sources: list[Source]
    skipped: list[Skipped]


def discover(*roots: Path, exclude: Iterable[Path] = ()) -> Inventory:
    """List the scans under the roots, in a fixed order and with distinct ids. Only headers are read."""
    sorter = _Sorter()
    seen = {path.resolve() for path in exclude} - {root.resolve() for root in roots}
    for root in roots:
        if not root.exists():
            raise InputError(f"{root} does not exist. Give a scan, a DICOM folder or a tree of them.")
        for path in _walk(root, seen, sorter):
            sorter.add(path)
    inventory = sorter.finish()
    if not inventory.sources and not inventory.skipped:
        raise InputError(f"{', '.join(map(str, roots))} is empty. Give a scan, a DICOM folder or a tree of them.")
    return inventory


def find_one(path: Path) -> Source:
    sources = discover(path).sources
    if len(sources) != 1:
        raise InputError(f"{path} holds {len(sources)} scans, where one is needed. Name one file or series folder.")
    return sources[0]


def read_scan(path: Path) -> Scan:
    """Read the one scan at a path."""
    source = find_one(path)
    try:
        return source.read()
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def with_path_in_id(source: Source) -> Source:
    """Tell a scan from a namesake by where it lies."""
    return replace(source, id=f"{source.id}-{short_hash(os.path.abspath(source.path))[:8]}")


def _walk(path: Path, seen: set[Path], sorter: _Sorter) -> Iterator[Path]:
    """Every file once, following links but not their loops."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in seen:
        seen.add(real)
        try:
            children = sorted(path.iterdir())
        except OSError as error:
            sorter.refuse(path, f"the folder cannot be read ({error.strerror}). Check its permissions.")
            return
        for child in children:
            if child.name != PRIVATE_FOLDER and not is_partial(child):
                yield from _walk(child, seen, sorter)


class _Sorter:
    """Takes files one by one, and in the end says which scans they make up."""

    def __init__(self) -> None:
        self.volumes: dict[Path, Source] = {}
        self.dicom: list[Item] = []
        self.others: dict[tuple[Path, str], list[Path]] = defaultdict(list)
        self.broken: dict[Path, str] = {}  # Files that may be slices, each with the reason why it cannot be read.

    def refuse(self, path: Path, reason: str) -> None:
        self.volumes[path] = Source(
            safe_name(volume_name(path) or archive_name(path) or path.stem), path, refusal=reason
        )

    def skip(self, path: Path, reason: str) -> None:
        self.others[path.parent, reason].append(path)

    def add(self, path: Path) -> None:
        name = volume_name(path)
        if path.name.startswith("._") or (path.exists() and not path.is_file()):
            self.skip(path, "not a scan")
        elif not os.access(path, os.R_OK):
            reason = f"{path.name} cannot be opened. Check its permissions, or the target of the link."
            if name is None and archive_name(path) is None:
                self.broken[path] = reason
            else:
                self.refuse(path, reason)
        elif path.name.lower().endswith(SLICER_SEGMENTATION_SUFFIXES):
            self.skip(path, "a 3D Slicer segmentation")
        elif name is not None and is_our_mask(path):
            self.skip(path, "a mask written by nodule-cad")
        elif name is not None:
            self.volumes.setdefault(path.resolve(), Source(safe_name(name), path))
        elif archive_name(path) is not None:
            self.add_archive(path)
        else:
            with Opener() as opener:
                self.add_file(File(path), opener)

    def add_archive(self, path: Path) -> None:
        """Nothing of a damaged archive is used."""
        inside = _Sorter()
        try:
            with Opener() as opener:
                for file in opener.members(path):
                    inside.add_member(file, opener)
        except InputError as error:
            return self.refuse(path, str(error))
        except Exception:  # Each kind of compression raises its own types.
            return self.refuse(path, "the archive is truncated or corrupt. Copy it again.")
        self.volumes |= inside.volumes
        self.dicom += inside.dicom
        self.others |= inside.others
        self.broken |= inside.broken

    def add_member(self, file: File, opener: Opener) -> None:
        if file.location.name.startswith("._"):
            self.skip(file.location, "not a scan")
        elif volume_name(file.location) is not None or archive_name(file.location) is not None:
            self.refuse(file.location, "only DICOM files are read from an archive. Unpack it first.")
        else:
            self.add_file(file, opener)

    def add_file(self, file: File, opener: Opener) -> None:
        location = file.location
        try:
            with opener.open(file) as stream:
                kind = classify(stream)
        except Exception:  # pydicom and the archive readers raise many types for a damaged file.
            self.broken[location] = str(damaged(file))
            return
        if kind is not None and _is_bloated(file, kind):
            self.broken[location] = f"{location.name} is past the limit of size for its image. Export the series again."
        elif kind is not None:
            self.dicom.append(Item(file, kind))
        elif location.suffix.lower() in (".dcm", ".ima"):
            self.broken[location] = str(damaged(file))
        elif location.suffix.lower() in _UNSUPPORTED:
            self.skip(location, UNREAD_FORMAT)
        else:
            self.skip(location, "not a scan")

    def finish(self) -> Inventory:
        sources, skipped = list(self.volumes.values()), []
        # A damaged file does not say which series it is from, so none of its neighbours can be trusted whole.
        reasons = {path.parent: reason for path, reason in reversed(self.broken.items())}
        series_folders = set()
        for group in group_files(self.dicom):
            folders = {file.location.parent for file in group.files}
            path = group.files[0].location if len(group.files) == 1 else min(folders)
            if group.skip:
                skipped.append(Skipped(_series_id(group, path), path, group.skip))
                continue
            series_folders |= folders
            refusal = group.refuse or next((reasons[folder] for folder in sorted(folders & reasons.keys())), None)
            series_id, files = _series_id(group, path), tuple(group.files)
            sources.append(Source(series_id, path, files, refusal, bool(group.uid), group.identity))
        for path, reason in self.broken.items():
            if path.parent not in series_folders and (reason == reasons[path.parent] or os.path.islink(path)):
                sources.append(Source(safe_name(path.stem), path, refusal=reason))
        ordered = sorted(_with_distinct_ids(sources), key=lambda source: (str(source.path), source.id))
        return Inventory(ordered, skipped + self._other_files())

    def _other_files(self) -> list[Skipped]:
        claimed = {path for source in self.volumes.values() if not source.refusal for path in data_files(source.path)}
        skipped = []
        for (folder, reason), listed in self.others.items():
            paths = [path for path in listed if path not in claimed]
            if len(paths) == 1:
                skipped.append(Skipped("", paths[0], reason))
            elif paths:
                names = ", ".join(path.name for path in paths[:5]) + (", ..." if len(paths) > 5 else "")
                skipped.append(Skipped("", folder, f"{len(paths)} files, each {reason}: {names}"))
        return skipped


def _is_bloated(file: File, kind: Kind) -> bool:
    """Whether a CT file is far larger than its pixels need, so that reading it would only fill the memory."""
    pixels = min(kind.frames * math.prod(kind.layout[:2]), MAX_VOXELS // 2)
    return not (kind.skip or kind.refuse) and file.size > 4 * pixels + _MOST_HEADER_BYTES


def _series_id(group: Group, path: Path) -> str:
    """Without a UID, the name of its folder and its series number."""
    place = archive_name(path) or path.name.strip(".") or "series"
    return safe_name(group.uid or "-".join(filter(None, (place, group.number))))


def _with_distinct_ids(sources: list[Source]) -> list[Source]:
    counts = Counter(source.id.casefold() for source in sources)
    return [with_path_in_id(source) if counts[source.id.casefold()] > 1 else source for source in sources]
