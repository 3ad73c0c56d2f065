"""The three CSV tables of a batch."""

import csv
import io
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from data_prep.files import write_text
from nodule_cad.store.results import Candidate, Finding, Outcome, Result

TABLES = ("scans.csv", "candidates.csv", "findings.csv")
_SCAN = (
    "seriesuid",
    "source",
    "status",
    "message",
    "findings",
    "lung_rads",
    "seconds",
    "recommendation",
    "suggestions",
    "guideline",
    "recommendation_rule",
    "patient",
    "date",
    "primary",
    "reviewed",
)
_MARK = ("seriesuid", "coordX", "coordY", "coordZ", "probability", "diameter_mm")
_MEASURED = ("volume_mm3", "long_axis_mm", "short_axis_mm", "texture", "side", "lung_rads")
_MEASURED_TOO = ("number", "slice_number", "size_mm", "solid_mm", "mean_hu", "calcified")
_JUDGED = ("lobe", "spiculated", "brock_low", "brock_high", "brock_note", "other_lobe", "fissure_distance_mm")
_ADVISED = ("pleura_distance_mm", "advice", "advice_rule")
_FOLLOWED = ("patient", "date", "track", "review")
_PLANES = ("measurement_plane", "solid_measurement_plane")
_FINDING = (
    *_MARK,
    *_MEASURED,
    *_MEASURED_TOO,
    "change",
    "doubling_days",
    "suggestions",
    *_JUDGED,
    *_ADVISED,
    *_FOLLOWED,
    *_PLANES,
)
_EARLIER_WIDTHS = {"scans.csv": (7, 9, 11), "candidates.csv": (), "findings.csv": (12, 21, 31, 35)}


def is_our_table(path: Path) -> bool:
    """By its header, in this release or an earlier one, which had fewer columns."""
    columns = {"scans.csv": _SCAN, "candidates.csv": _MARK, "findings.csv": _FINDING}[path.name]
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.readline(4096)
    widths = (*_EARLIER_WIDTHS[path.name], len(columns))
    return any(header == ",".join(columns[:count]).encode() + b"\r\n" for count in widths)


def write_tables(outcomes: Sequence[Outcome], folder: Path, names: Collection[str]) -> None:
    results = [outcome.result for outcome in outcomes if outcome.result]
    if "findings.csv" in names:
        rows = (_finding(result, finding) for result in results for finding in result.findings)
        write_csv(folder / "findings.csv", _FINDING, rows)
    if "candidates.csv" in names:
        write_marks(folder / "candidates.csv", {result.seriesuid: result.candidates for result in results})
    write_csv(folder / "scans.csv", _SCAN, map(_scan, outcomes))


def write_marks(path: Path, marks: Mapping[str, Sequence[Candidate]]) -> None:
    write_csv(path, _MARK, (_mark(scan_id, mark) for scan_id, listed in marks.items() for mark in listed))


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([header, *([_as_text(cell) for cell in row] for row in rows)])
    write_text(path, text.getvalue())


def _as_text(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(cell, bool):
        return str(cell).lower()
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _mark(scan_id: str, mark: Candidate) -> list[object]:
    return [scan_id, *mark.center_lps_mm, mark.probability, mark.diameter_mm]


def _finding(result: Result, finding: Finding) -> list[object]:
    measured = [getattr(finding, name) for name in (*_MEASURED, *_MEASURED_TOO)]
    change = (finding.change.status, finding.change.doubling_days) if finding.change else (None, None)
    judged = [getattr(finding, name) for name in (*_JUDGED, *_ADVISED)]
    followed = (result.patient, result.date, finding.track, finding.review, *(getattr(finding, n) for n in _PLANES))
    return [*_mark(result.seriesuid, finding), *measured, *change, " ".join(finding.suggestions), *judged, *followed]


def _scan(outcome: Outcome) -> list[object]:
    start, result = [outcome.seriesuid, outcome.source, outcome.status, outcome.message], outcome.result
    visit = [outcome.patient, outcome.date, outcome.primary]
    if not (result and result.lung_rads):
        return [*start, None, None, outcome.seconds, None, None, None, None, *visit, None]
    advice = [result.recommendation, " ".join(result.suggestions), result.guideline, result.recommendation_rule]
    return [*start, len(result.findings), result.lung_rads, outcome.seconds, *advice, *visit, result.reviewed]
