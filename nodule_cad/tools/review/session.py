"""What the review page asks for, apart from HTTP."""

from __future__ import annotations

import logging
from concurrent.futures import ThreadPoolExecutor
from threading import RLock
from typing import Any

import torch

from data_prep.errors import InputError
from data_prep.geometry import Point
from data_prep.reading.sources import short_hash
from nodule_cad.clinical.advice import most_serious_first
from nodule_cad.clinical.findings import as_candidate
from nodule_cad.clinical.link import registered
from nodule_cad.clinical.wishes import Wish, select_finding_at
from nodule_cad.store.results import LOBE_NAMES
from nodule_cad.tools.desk import Desk, Sheet, refuse_unfinished
from nodule_cad.tools.review.slices import (
    compute_nodule_bounds,
    display_grid,
    find_mip_position,
    get_item_id,
    outlines_at,
    slice_at,
)
from nodule_cad.writers.index import groups_of, index_page
from nodule_cad.writers.pages import render, scan_name

_SHEETS = 2
_MARKS_SHOWN = 10


class Outdated(InputError):
    """The page that asks for a correction does not show the scan as it now is."""


class Session:
    """Slices are served from memory, also while a correction is being written."""

    def __init__(self, desk: Desk) -> None:
        self.desk, self._turn = desk, RLock()
        self._sheets: dict[str, Sheet] = {}
        self._order: list[str] = []
        self._overview_writer = ThreadPoolExecutor(max_workers=1)

    def index(self) -> str:
        """It fixes the order of the scans, so that a correction does not change which comes next."""
        with self._turn:
            outcomes = self.desk.cohort.outcomes()
        self._order = [row.outcome.seriesuid for one in groups_of(outcomes) for row in one.rows if row.outcome.result]
        return index_page(outcomes, "review")

    def page(self, scan_id: str) -> str:
        with self._turn:
            entry = self.desk.entry(scan_id)
        if scan_id not in self._order:
            self.index()
        at = self._order.index(scan_id) if scan_id in self._order else len(self._order)
        neighbours = {"previous": self._order[at - 1 : at], "next": self._order[at + 1 : at + 2]}
        return render("review.html", name=scan_name(entry.shown, entry.patient, entry.date), entry=entry, **neighbours)

    def state(self, scan_id: str) -> dict[str, Any]:
        sheet = self._open(scan_id)
        result, grid = sheet.examined.result, display_grid(sheet.examined.scan)
        known = (*result.findings, *result.rejected)
        candidates = map(as_candidate, sheet.measured.others)
        marks = [mark for mark in candidates if not any(finding.holds(mark.center_lps_mm) for finding in known)]
        lists = {"findings": most_serious_first(result.findings), "marks": marks[:_MARKS_SHOWN]}
        centers = {get_item_id(item): item.center_lps_mm for item in (*marks, *known)}
        centers |= {get_item_id(item, is_prior_only=True): item.center_lps_mm for item in result.gone}
        scan = sheet.examined.scan
        context = {"get_item_id": get_item_id, "lobes": LOBE_NAMES}
        return {
            "version": _version(sheet),
            "panel": render("review_panel.html", result=result, **context, **lists),
            "centers": centers,
            "findingIds": [get_item_id(finding) for finding in result.findings],
            "noduleBounds": {
                get_item_id(nodule.finding): compute_nodule_bounds(scan, nodule) for nodule in sheet.measured.nodules
            },
            "bounds": grid.bounds_lps_mm.tolist(),
            "steps": grid.spacing_kji_mm[::-1].tolist(),
            "hasPrior": sheet.prior is not None,
        }

    @torch.inference_mode()
    def slice(self, scan_id: str, plane: str, at: Point, window: str, *, slab: bool, prior: bool) -> dict[str, Any]:
        sheet = self._sheets.get(scan_id) or self._open(scan_id)
        scan, there, outlines = sheet.examined.scan, at, []
        display = display_grid(scan)
        if prior and sheet.prior:
            with self._turn:
                before = sheet.prior.images
                scan, there = before.scan, registered(sheet.measured.marked, before.marked).forward(at)
        else:
            outlines = outlines_at(sheet.measured.nodules, display, plane, at, slab)
        return {**slice_at(scan, display, plane, at, window, slab, there), "outlines": outlines}

    @torch.inference_mode()
    def find_mip_position(self, scan_id: str, plane: str, position_lps_mm: Point) -> Point:
        scan = (self._sheets.get(scan_id) or self._open(scan_id)).examined.scan
        return find_mip_position(scan, display_grid(scan), plane, position_lps_mm)

    def correct(self, scan_id: str, wish: Wish, version: str) -> dict[str, Any]:
        """Save a correction, write the scan's outputs and return its new state.

        The cohort's tables and index are written in the background. `close` waits for them.
        """
        with self._turn, self.desk.locked():
            sheet = self._open(scan_id)
            if version != _version(sheet):
                raise Outdated("This scan was changed elsewhere, so nothing was saved. It is now shown as it stands.")
            _validate_addition(wish, sheet)
            corrections = self.desk.apply_wish(sheet, wish)
            self.desk.check_the_way(sheet.entry)
            self._overview_writer.submit(self._write_overview)  # It waits for the lock, so it runs after a failure too.
            self.desk.save(sheet.entry, corrections)
            refuse_unfinished(self.desk.update(sheet.entry), {scan_id: corrections.revision})
            return self.state(scan_id)

    def close(self) -> None:
        """Wait until the tables and the index include every saved correction."""
        self._overview_writer.shutdown()

    def _write_overview(self) -> None:
        try:
            with self._turn, self.desk.locked():
                self.desk.cohort.write_overview()
        except Exception:
            logging.getLogger(__name__).exception("The tables and index.html in %s were not updated.", self.desk.output)

    def _open(self, scan_id: str) -> Sheet:
        with self._turn:
            sheet = self.desk.open(scan_id)
            others = [(name, one) for name, one in self._sheets.items() if name != scan_id]
            self._sheets = dict([*others, (scan_id, sheet)][-_SHEETS:])
            return sheet


def _version(sheet: Sheet) -> str:
    """Identify what the reader sees, including categories that a correction of an earlier visit can change."""
    result = sheet.examined.result
    centers = [finding.center_lps_mm for finding in result.findings]
    return f"{sheet.corrections.revision}-{short_hash([centers, result.paragraph])}"


def _validate_addition(wish: Wish, sheet: Sheet) -> None:
    """Raise `InputError` if `add` is within a finding, which it would accept instead of adding a nodule."""
    if (
        wish.action == "add"
        and wish.place
        and (finding := select_finding_at(wish.place, sheet.examined.result.findings))
    ):
        raise InputError(f"That position is within nodule {finding.number}. Accept it or change its size instead.")
