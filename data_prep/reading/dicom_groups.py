"""Putting DICOM files together into series, also where their UIDs no longer do."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_prep.reading.containers import File
from data_prep.reading.dicom_kinds import SCREEN_CAPTURE, Kind
from data_prep.reading.dicom_values import is_uid
from data_prep.reading.identity import Identity

_SHORTEST_HASH = 16  # Shorter text in place of a UID is a word such as "removed", the same in every series.
_FEWEST_SLICES = 8  # For pictures to count as a series although their class or their UIDs say otherwise.
_MOST_STRAYS, _MOST_STRAY_SHARE = 3, 0.05


class Item(NamedTuple):
    file: File
    kind: Kind


@dataclass(frozen=True)
class Group:
    """Files that belong together. `uid` is empty where the files share none."""

    uid: str
    files: list[File]
    skip: str | None = None
    refuse: str | None = None
    number: str = ""
    frames: int = 0
    identity: Identity = field(default_factory=Identity)


def group_files(items: Sequence[Item]) -> Iterator[Group]:
    others: dict[tuple[str, Path | None, str | None, str | None], list[File]] = defaultdict(list)
    slices = []
    for file, kind in items:
        if kind.skip or kind.refuse:
            uid = kind.series_uid if _names_a_series(kind.series_uid) else ""
            others[uid, None if uid else file.location.parent, kind.skip, kind.refuse].append(file)
        else:
            slices.append(Item(file, kind))
    for (uid, _, skip, refuse), files in others.items():
        yield Group(uid, files, skip, refuse)
    for uid, members in _series(slices):
        if len(members) < _FEWEST_SLICES and all(item.kind.captured for item in members):
            yield Group(uid, [item.file for item in members], skip=SCREEN_CAPTURE)
            continue
        strays = _strays(members)
        kept = [item for item in members if item.file not in strays]
        of_slices = [item.kind.identity for item in kept for _ in range(min(item.kind.frames, 2))]
        yield Group(
            uid,
            [item.file for item in kept],
            number=members[0].kind.series_number,
            frames=sum(item.kind.frames for item in kept),
            identity=Identity.shared_by(of_slices or [Identity()]),
        )
        for file in strays:
            yield Group(uid, [file], skip="an image of another plane or size than the rest of its series")


def _names_a_series(uid: str) -> bool:
    return is_uid(uid) or len(uid) >= _SHORTEST_HASH


def _series(slices: Sequence[Item]) -> list[tuple[str, list[Item]]]:
    """By SeriesInstanceUID. Where that is gone, or differs from slice to slice, by folder and series number."""
    frames: Counter[str] = Counter()
    places: dict[tuple[Path, str], list[Item]] = defaultdict(list)
    for item in slices:
        frames[item.kind.series_uid] += item.kind.frames
        places[item.file.location.parent, item.kind.series_number].append(item)
    named: dict[str, list[Item]] = defaultdict(list)
    unnamed = []
    for neighbours in places.values():
        uids = {item.kind.series_uid for item in neighbours if _names_a_series(item.kind.series_uid)}
        lone = {uid for uid in uids if frames[uid] == 1}
        if len(lone) >= _FEWEST_SLICES:
            uids -= lone
        loose = [item for item in neighbours if item.kind.series_uid not in uids]
        for item in neighbours:
            if item.kind.series_uid in uids:
                named[item.kind.series_uid].append(item)
        if len(uids) == 1 and len(loose) < frames[min(uids)]:  # Only some of its slices lost their UID.
            named[min(uids)] += loose
        elif loose:
            unnamed.append(("", loose))
    return [*named.items(), *unnamed]


def _strays(members: Sequence[Item]) -> list[File]:
    """The few images that do not fit the others. If there are more, none is left out, and the series is refused."""
    frames: Counter[tuple[float, ...]] = Counter()
    for item in members:
        frames[item.kind.layout] += item.kind.frames
    usual = frames.most_common(1)[0][0]
    odd = {layout for layout in frames if len(layout) != len(usual) or not np.allclose(layout, usual, atol=1e-3)}
    count, total = sum(frames[layout] for layout in odd), frames.total()
    if count > max(_MOST_STRAYS, _MOST_STRAY_SHARE * total) or 4 * count > total:
        return []
    return [item.file for item in members if item.kind.layout in odd]
