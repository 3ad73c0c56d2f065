"""Matching the ids in a table to scans."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from data_prep.errors import InputError
from data_prep.files import safe_name
from data_prep.grouping import group_by

Item = TypeVar("Item")
_EXTENSION = re.compile(r"\.(nii(\.gz)?|mha|mhd|nrrd|nhdr)$", re.IGNORECASE)
_OUR_SUFFIX = re.compile("-[0-9a-f]{8}$")  # It tells namesakes apart.


def match_ids(listed: Iterable[str], known: Iterable[str]) -> dict[str, str]:
    """Map a table's ids to known ones. Those that match none are left out, and one that matches several is refused.

    An id may differ by letter case, leading zeros, a file's folder and extension, or the suffix that `detect` adds.
    """
    known = set(known)
    ways: list[Callable[[str], str]] = [str, loose_id, lambda name: loose_id(_OUR_SUFFIX.sub("", name))]
    indexes = [group_by(known, way) for way in ways]
    matches = {}
    for name in listed:
        found = indexes[0].get(name) or indexes[1].get(loose_id(name)) or indexes[2].get(loose_id(name))
        found = found or indexes[1].get(ways[2](name)) or indexes[1].get(loose_id(Path(name.replace("\\", "/")).name))
        if found and len(found) > 1:
            raise InputError(f"The id {name} could be {' or '.join(sorted(found))}. Write it exactly, as text.")
        if found:
            matches[name] = found[0]
        else:
            refuse_rounded(name)
    return matches


def refuse_rounded(name: str) -> None:
    if re.fullmatch(r"\d[.,]\d+E\+\d+", name):
        raise InputError(f"The id {name} was rounded by a spreadsheet. Format the column as text.")


def by_known_id(table: Mapping[str, list[Item]], known: Iterable[str]) -> dict[str, list[Item]]:
    result: dict[str, list[Item]] = defaultdict(list)
    for listed, scan_id in match_ids(table, known).items():
        result[scan_id] += table[listed]
    return dict(result)


def loose_id(name: str) -> str:
    """The same for an id as it is typed, and as a spreadsheet saves it."""
    plain = safe_name(_EXTENSION.sub("", name.removeprefix("'"))).casefold()
    return str(int(plain.removesuffix(".0"))) if plain.removesuffix(".0").isdecimal() else plain
