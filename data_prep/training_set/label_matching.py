"""Matching label files to scans, one to one, by their names and directories."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from data_prep.annotations.dicom_seg import read_referenced_series_uid
from data_prep.annotations.ids import loose_id, match_ids
from data_prep.annotations.label_metadata import is_markups_file
from data_prep.errors import InputError
from data_prep.reading.containers import archive_name
from data_prep.reading.sources import Source
from data_prep.reading.volume_files import SLICER_SEGMENTATION_SUFFIXES, volume_name

PathKey = tuple[str, ...]

_LABEL_WORDS = "labels?|masks?|segs?|segmentations?"
_LABEL_SUFFIX = re.compile(rf"([-_. ]({_LABEL_WORDS}|readers|mrk))+$", re.IGNORECASE)
_GENERIC_LABEL_NAME = re.compile(rf"({_LABEL_WORDS})|segmentation_\d+", re.IGNORECASE)
# Names that say what a file or directory holds, and not which case it belongs to.
_GENERIC_NAME = re.compile(rf"{_LABEL_WORDS}|images?|imaging|img|scans?|ct|volumes?|dicom|nifti|annotations?|gt|final")
_NNUNET_DIRECTORY = re.compile("^(images|labels)(?=t[rs]$)")
_FIRST_CHANNEL_SUFFIX = "_0000"


def is_tagged_label_directory(directory: Path) -> bool:
    """Whether `directory` has MONAI Label's layout: one subdirectory per tag, with the reader's in `final`."""
    return (directory / "final").is_dir() or (
        directory.resolve().name == "labels" and (directory / "original").is_dir()
    )


def find_label_files(directory: Path, *, volumes_only: bool = True) -> list[Path]:
    """List the labels under `directory`, without hidden files and without MONAI Label's tags other than `final`.

    Args:
        volumes_only: Leave out DICOM SEG and markups files.
    """
    files, visited = [], set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        visited.add(Path(parent).resolve())
        is_tagged = is_tagged_label_directory(Path(parent))
        selected = (name for name in subdirectories if (name == "final" if is_tagged else name[0] != "."))
        subdirectories[:] = [name for name in selected if Path(parent, name).resolve() not in visited]
        files += [Path(parent, name) for name in names if name[0] != "."]
    return sorted(
        path
        for path in files
        if volume_name(path) or (not volumes_only and (is_markups_file(path) or read_referenced_series_uid(path)))
    )


def find_slicer_segmentations(roots: Sequence[Path], exclude: Iterable[Path]) -> list[Path]:
    excluded = {path.resolve() for path in exclude} - {root.resolve() for root in roots}
    paths = (path for root in roots for path in (find_label_files(root) if root.is_dir() else [root]))
    segmentations = (path for path in paths if path.name.lower().endswith(SLICER_SEGMENTATION_SUFFIXES))
    return sorted({path for path in segmentations if excluded.isdisjoint(path.resolve().parents)})


def match_label_files(sources: Sequence[Source], files: Sequence[Path], directory: Path) -> dict[str, Path]:
    """Map source ids to their label file. Sources without one are left out.

    A label's path below `directory` must equal the end of the scan's path, apart from generic names. The longest such
    path applies. Otherwise the name alone matches, if no other scan or label has it.

    Raises:
        InputError: If two labels match a scan equally well, or one label matches two scans.
    """
    scan_paths = {source.path.resolve() for source in sources}
    files = [path for path in files if path.resolve() not in scan_paths]
    series_uids = {path: read_referenced_series_uid(path) for path in files if volume_name(path) is None}
    label_keys = {path: _make_key(path.parent.relative_to(directory), _get_name(path)) for path in files}
    label_keys |= {path: _make_key(Path(), uid) for path, uid in series_uids.items() if uid}
    files = [path for path in files if not series_uids.get(path)]  # A DICOM SEG matches by its reference alone.
    files_by_key = defaultdict(list)
    for path, key in label_keys.items():
        files_by_key[key].append(path)
    scan_counts = Counter(map(_get_directory, sources))
    matches = {}
    for source in sources:
        keys = _list_scan_keys(source, is_alone=scan_counts[_get_directory(source)] == 1)
        if candidates := next((files_by_key[key] for key in keys if key in files_by_key), None):
            matches[source.id] = _select_label(source, candidates)
    # A generic name in a directory that matched no scan, such as `case2/seg.nii.gz`, is another case's.
    eligible = [path for path in files if _make_key(Path(), _get_name(path)) or not label_keys[path]]
    matches |= _match_unique_names(sources, set(eligible), matches)
    if len(sources) == len(files) == 1 and not matches and not label_keys[files[0]]:  # Such as `Segmentation.seg.nrrd`.
        matches[sources[0].id] = files[0]
    owners: dict[Path, Source] = {}
    for source in sources:
        if source.id in matches and (owner := owners.setdefault(matches[source.id], source)) is not source:
            raise InputError(
                f"{matches[source.id]} could label {owner.path} or {source.path}. "
                "Give each scan its own label, in a subdirectory named as the scan's."
            )
    return matches


def pair_adjacent_labels(sources: Sequence[Source], segmentations: Sequence[Path]) -> list[tuple[Source, Path | None]]:
    """Separate the label volumes among `sources` from the scans, and pair each scan with its label or None.

    `NAME_mask`, `NAME-label` or `NAME.seg.nrrd` labels the scan NAME in its directory, or else the only scan of that
    name. A generic name, or any 3D Slicer segmentation, labels the only scan in its directory.
    """
    names = {source.id: _get_scan_name(source).casefold() for source in sources}
    known_names = set(names.values())
    candidates = [source for source in sources if not source.is_dicom and _is_label_name(names[source.id], known_names)]
    candidate_ids = {source.id for source in candidates}
    scans = [source for source in sources if source.id not in candidate_ids]
    by_name, by_directory = defaultdict(list), defaultdict(list)
    for scan in scans:
        by_name[_get_scan_name(scan).casefold()].append(scan)
        for directory in {scan.path.parent, _get_directory(scan)}:
            by_directory[directory].append(scan)
    labels: dict[str, Path] = {}
    for path in (*(source.path for source in candidates), *segmentations):
        name = _LABEL_SUFFIX.sub("", _get_name(path)).casefold()
        owners = [scan for scan in by_name[name] if scan.path.parent == path.parent] or by_name[name]
        if not owners and (path in segmentations or _GENERIC_LABEL_NAME.fullmatch(name)):
            owners = by_directory[path.parent]
        if len(owners) != 1:
            raise InputError(f"{path} is not the mask of exactly one scan. Put it beside its scan, as NAME_mask.")
        if (other := labels.setdefault(owners[0].id, path)) != path:
            raise InputError(f"{other} and {path} both label {owners[0].path}. Keep one.")
    return [(scan, labels.get(scan.id)) for scan in scans]


def _is_label_name(name: str, known_names: set[str]) -> bool:
    """A suffix other than `_mask` marks a label only if there is a scan without it."""
    stem = _LABEL_SUFFIX.sub("", name)
    has_scan = stem != name and stem in known_names and not name.endswith("_readers")
    return has_scan or name.endswith("_mask") or bool(_GENERIC_LABEL_NAME.fullmatch(stem))


def _get_name(path: Path) -> str:
    return volume_name(path) or path.stem


def _get_scan_name(source: Source) -> str:
    """Return the file name without its extension, or the id of a DICOM series."""
    return volume_name(source.path) or source.id


def _get_directory(source: Source) -> Path:
    return source.path if len(source.files) > 1 else source.path.parent


def _strip_suffixes(name: str) -> str:
    return _LABEL_SUFFIX.sub("", name).removesuffix(_FIRST_CHANNEL_SUFFIX)


def _make_key(directory: Path, name: str = "") -> PathKey:
    """Return the path components that identify a case."""
    parts = [_NNUNET_DIRECTORY.sub("", loose_id(archive_name(Path(part)) or part)) for part in directory.parts]
    key = [part for part in parts if not _GENERIC_NAME.fullmatch(part)]
    if name and not _GENERIC_NAME.fullmatch(_LABEL_SUFFIX.sub("", name).casefold()):
        key.append(loose_id(_strip_suffixes(name)))
    return tuple(key)


def _list_scan_keys(source: Source, *, is_alone: bool) -> list[PathKey]:
    """List the keys that a label of `source` may have, best first. The only scan in a directory also has its name."""
    directory, name = Path(os.path.abspath(_get_directory(source))), _get_scan_name(source)
    paths = [_make_key(directory, source.id), _make_key(directory, name)]
    if is_alone:
        paths.append(_make_key(directory))
    return [path[start:] for path in paths for start in range(len(path))]


def _select_label(source: Source, candidates: list[Path]) -> Path:
    """Prefer the label whose name is exactly the scan's, in any format."""
    exact = [path for path in candidates if _get_name(path).removesuffix(".seg") == _get_scan_name(source)]
    best = exact or candidates
    if len(best) > 1:
        raise InputError(f"{best[0]} and {best[1]} both match the scan {source.path}. Keep one.")
    return best[0]


def _match_unique_names(sources: Sequence[Source], eligible: set[Path], matches: dict[str, Path]) -> dict[str, Path]:
    """Match the remaining scans to `eligible` labels by name alone, where no other scan has that name."""
    scan_names = {source.id: loose_id(_strip_suffixes(_get_scan_name(source))) for source in sources}
    name_counts = Counter(scan_names.values())
    remaining = {scan_names[s.id]: s for s in sources if s.id not in matches and name_counts[scan_names[s.id]] == 1}
    files_by_name = defaultdict(list)
    for path in sorted(eligible - set(matches.values())):
        files_by_name[loose_id(_strip_suffixes(_get_name(path)))].append(path)
    return {
        remaining[scan_name].id: _select_label(remaining[scan_name], files_by_name[label_name])
        for scan_name, label_name in match_ids(remaining, files_by_name).items()
    }
