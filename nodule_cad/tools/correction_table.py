"""Parsing a table of corrections, and reporting the values in it that have no effect."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from data_prep.annotations.columns import normalize_name
from data_prep.annotations.ids import match_ids
from data_prep.annotations.tables import COORDINATES, Row, normalize_texture, read_rows
from data_prep.annotations.unused import format_lines, report_unused
from data_prep.errors import InputError
from nodule_cad.clinical.wishes import Wish, select_finding_at
from nodule_cad.store.results import Candidate, Result

_SIZE_COLUMNS = ("size_mm", "solid_mm")
_EDITABLE_COLUMNS = (*_SIZE_COLUMNS, "texture", "lobe")
_READ_ONLY_COLUMNS = (
    "diameter_mm",
    "long_axis_mm",
    "short_axis_mm",
    "volume_mm3",
    "side",
    "lung_rads",
    "calcified",
    "spiculated",
)
_EDITING_ACTIONS = ("add", "edit", "accept")
_ROUNDING_TOLERANCE = 0.051


@dataclass(frozen=True)
class Request:
    """A requested correction. `location` names its file and line in messages."""

    location: str
    wish: Wish
    row: Row | None = None


def read_requests(path: Path, scan_ids: Collection[str]) -> dict[str, list[Request]]:
    """Return each scan's requests, in the order of the rows."""
    all_rows = read_rows(path, ("seriesuid", "action"), (*COORDINATES, *_EDITABLE_COLUMNS, "suggestion", "track"))
    if not (rows := [row for row in all_rows if row.get("action")]):
        raise InputError(f"{path} has no row with an action.")
    if unused_lines := [row.line for row in all_rows if not row.get("action")]:
        report_unused(f"{path}, {format_lines(unused_lines)}: unused, because action is empty.")
    matches, requests = match_ids((row.text("seriesuid") for row in rows), scan_ids), defaultdict(list)
    for row in rows:
        if row.text("seriesuid") not in matches:
            raise row.error(f"there is no result for {row.text('seriesuid')}. Use a seriesuid that is ok in scans.csv.")
        requests[matches[row.text("seriesuid")]].append(Request(f"{path}, line {row.line}", _parse_row(row), row))
    return requests


def check_unused_values(row: Row, wish: Wish, result: Result) -> None:
    """Report the values of `row` that its action ignores, except those that only repeat `result`.

    Raises:
        InputError: An `edit` changes only read-only columns, so it would accept the finding unchanged.
    """
    finding = select_finding_at(wish.place, (*result.findings, *result.rejected)) if wish.place else None
    target = finding or (select_finding_at(wish.place, result.candidates) if wish.place else None)
    changed = [name for name in _EDITABLE_COLUMNS if _is_different(row.get(name), target, name)]
    read_only = [
        name
        for name in _READ_ONLY_COLUMNS
        if target and _is_different(row.output_cells.get(normalize_name(name), ""), target, name)
    ]
    if wish.action == "edit" and read_only and not changed and finding and not finding.machine:
        raise row.error(f"{', '.join(read_only)} cannot be edited. Change size_mm, solid_mm, texture or lobe instead.")
    unused = [] if wish.action in _EDITING_ACTIONS else changed
    unused += ["suggestion"] if wish.suggestion and wish.action != "apply" else []
    unused += ["track"] if row.get("track") and not wish.track and "track" not in row.output_cells else []
    unused += list(COORDINATES) if wish.place and wish.action == "reviewed" else []
    if unused := unused + read_only:
        report_unused(f"{row.path}, line {row.line}: {wish.action} does not use {', '.join(unused)}.")


def _is_different(cell: str, target: Candidate | None, name: str) -> bool:
    """Return whether `cell` has a value other than the attribute `name` of `target`."""
    if not cell:
        return False
    value = getattr(target, name, None)
    if isinstance(value, int | float) and not isinstance(value, bool):
        try:
            return not math.isclose(float(cell.replace(",", ".")), value, abs_tol=_ROUNDING_TOLERANCE)
        except ValueError:
            return True
    return normalize_name(normalize_texture(cell)) != normalize_name(str(value))


def _parse_row(row: Row) -> Wish:
    action, changes = row.text("action").lower(), dict[str, object]()
    if action in _EDITING_ACTIONS:
        changes |= {name: row.number(name) for name in _SIZE_COLUMNS if row.get(name)}
        changes |= {"texture": normalize_texture(row.get("texture"))} if row.get("texture") else {}
        changes |= {"lobe": row.get("lobe").upper()} if row.get("lobe") else {}
    position_lps_mm = row.center_lps_mm() if any(map(row.get, COORDINATES)) else None
    track = row.get("track") if action == "resolve" else ""
    return Wish(action, position_lps_mm, changes, row.get("suggestion").lower() or None, track or None)
