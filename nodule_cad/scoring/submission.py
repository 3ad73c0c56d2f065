"""Scoring a table of marks against LUNA16-style tables."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from data_prep.annotations import tables
from data_prep.annotations.ids import by_known_id, match_ids
from data_prep.errors import InputError, some
from nodule_cad.scoring.froc import Froc, score_scan


def score_submission(
    marks: Sequence[Path], annotations: Sequence[Path], excluded: Sequence[Path], scan_list: Path | None
) -> tuple[Froc, list[str]]:
    """Return the curve, and notes on unused rows. `scan_list` defaults to the `scans.csv` beside each table."""
    scan_lists = [scan_list] if scan_list else _find_scan_lists(marks)
    scans = " and ".join(map(str, scan_lists))
    statuses, reference = _merge_statuses(scan_lists), tables.read_spheres(annotations)
    listed, excluded_spheres = _read_marks(marks, statuses), tables.read_spheres(excluded, excluded=True)
    rows, nodules = by_known_id(listed, statuses), by_known_id(reference, statuses)
    if listed and not rows:
        raise InputError(f"No mark is for a scan in {scans}; the first is for {next(iter(listed))}. Check the ids.")
    if not any(nodules.values()):
        raise InputError(f"The annotations hold no nodule for the scans in {scans}. Check that the ids match.")
    ignored = by_known_id(excluded_spheres, statuses)
    # A scan that failed only in writing some output has its marks.
    searched = {name: status in ("", "ok") or name in rows for name, status in statuses.items()}
    if not any(searched.values()):
        raise InputError(f"None of the scans in {scans} was searched. See its messages.")
    counted = [name for name, status in statuses.items() if status != "skipped" or nodules.get(name)]
    scores = [
        score_scan(np.array(rows.get(name, [])), nodules.get(name, ()), ignored.get(name, ()), searched=searched[name])
        for name in counted
    ]
    notes = []
    if unsearched := [name for name in counted if not searched[name]]:
        notes.append(f"Not searched: {some(unsearched)}. Their nodules count as missed, and they lower no rate.")
    for what, table in (("Marks", listed), ("Reference nodules", reference), ("Excluded findings", excluded_spheres)):
        if outside := sorted(table.keys() - match_ids(table, statuses).keys()):
            notes.append(f"{what} for {len(outside)} scans that {scans} does not list were left out: {some(outside)}.")
    return Froc(scores), notes


def _find_scan_lists(paths: Sequence[Path]) -> list[Path]:
    scan_lists = list(dict.fromkeys(path.with_name("scans.csv") for path in paths))
    if not scan_lists[0].is_file():
        raise InputError(
            f"{scan_lists[0]} does not exist. Give the list of scans with --scans; it sets the false-positive rate."
        )
    return [path for path in scan_lists if path.is_file()]


def _merge_statuses(scan_lists: Sequence[Path]) -> dict[str, str]:
    """Merge the folds' lists. A scan that one fold processed counts as processed."""
    statuses: dict[str, str] = {}
    for path in scan_lists:
        statuses |= {name: status for name, status in tables.read_statuses(path).items() if statuses.get(name) != "ok"}
    return statuses


def _read_marks(paths: Sequence[Path], scan_ids: Collection[str]) -> dict[str, list[tuple[float, ...]]]:
    """Read (x, y, z, probability) rows by scan id. Raise `InputError` if two tables have rows for one scan."""
    detections: dict[str, list[tuple[float, ...]]] = defaultdict(list)
    path_by_scan: dict[str, Path] = {}
    for path in paths:
        rows = tables.read_rows(path, ("seriesuid", *tables.COORDINATES, "probability"))
        table_scans = set(match_ids({row.text("seriesuid") for row in rows}, scan_ids).values())
        if shared := sorted(table_scans & path_by_scan.keys()):
            raise InputError(
                f"{path_by_scan[shared[0]]} and {path} both have marks for {some(shared)}. Score each model "
                "separately; give several tables only for folds with disjoint scans."
            )
        path_by_scan |= dict.fromkeys(table_scans, path)
        for row in rows:
            detections[row.text("seriesuid")].append((*row.center_lps_mm(), row.number("probability")))
    return detections
