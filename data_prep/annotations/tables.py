"""CSV tables as spreadsheets save them."""

from __future__ import annotations

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from data_prep.annotations.columns import find_ambiguous_columns, find_columns, find_output_columns, normalize_name
from data_prep.annotations.unused import report_unused
from data_prep.errors import InputError
from data_prep.geometry import Point

COORDINATES = ("coordX", "coordY", "coordZ")
UNKNOWN_DIAMETER_MM = 10.0  # LUNA16 gives an excluded point, listed with a negative diameter, this size.
TEXTURE_RATINGS = {"solid": 5.0, "part-solid": 3.0, "ground-glass": 1.0}
SPLIT_COLUMNS = ("patient_id", "split")  # `prepare` also reads these from annotation and crop tables.
_TEXTURE_SYNONYMS = {
    "solid": "solid",
    **dict.fromkeys(("partsolid", "partlysolid", "semisolid", "mixed"), "part-solid"),
    **dict.fromkeys(("groundglass", "nonsolid", "ggo", "ggn"), "ground-glass"),
}
_NUMERIC_COLUMNS = (*COORDINATES, "diameter_mm", "probability")
_DELIMITERS = ",;\t|"
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True, slots=True)
class Sphere:
    """A reference nodule or an excluded finding. `texture` is LIDC's rating, 1 (ground glass) to 5 (solid)."""

    center_lps_mm: Point
    diameter_mm: float
    texture: float | None = None


@dataclass(frozen=True, slots=True)
class Row:
    """One table row. `output_cells` holds our own columns by normalized name, if nodule-cad wrote the table."""

    path: Path
    line: int
    cells: dict[str, str]
    mixed_decimals: bool
    output_cells: dict[str, str]

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {problem}")

    def get(self, column: str) -> str:
        return self.cells.get(column, "")

    def text(self, column: str) -> str:
        if not self.get(column):
            raise self.error(f"{column} is empty. Fill it in or delete the row.")
        return self.cells[column]

    def number(self, column: str) -> float:
        text = self.text(column).replace("\N{MINUS SIGN}", "-")
        if self.mixed_decimals and _THOUSANDS.fullmatch(text):
            raise self.error(f"{column} is {text!r}, in a table with both decimal points and commas. Use one of them.")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"{column} is {text!r}. Write a plain number, without units or thousands separators.")
        return value

    def center_lps_mm(self) -> Point:
        return self.number("coordX"), self.number("coordY"), self.number("coordZ")


def read_rows(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    any_of: Sequence[str] = (),
    ignored: Sequence[str] | None = (),
) -> list[Row]:
    """Read the rows under the header, which may follow a title, and report the columns that are not read.

    A column may have any letter case and punctuation, or a synonym; `Row.cells` uses the requested names.

    Args:
        required: Columns that the header must have.
        optional: Columns that it may have.
        any_of: Columns of which it must have at least one.
        ignored: Columns that another reader of the same file uses, and that are not reported. None reports no column.
    """
    text = _read_text(path)
    start, delimiter = _find_header(path, text, [*([name] for name in required), *filter(None, [any_of])])
    (_, header), *records = _records(path, text, start, delimiter)
    body = [(line, cells) for line, cells in records if any(cells) and cells != header]
    filled = {index for _, cells in body for index, cell in enumerate(cells) if cell}
    columns = _map_columns(f"{path}, line {start}", header, (*required, *optional, *any_of), filled)
    numeric = [index for name in _NUMERIC_COLUMNS for index in columns.get(name, ())]
    numbers = "".join(cells[index] for _, cells in body for index in numeric if index < len(cells))
    mixed = "," in numbers and "." in numbers
    output_indices, rows = find_output_columns(header), []
    for line, cells in body:
        cells = cells + [""] * (len(header) - len(cells))
        output_cells = {normalize_name(header[index]): cells[index] for index in output_indices}
        rows.append(row := Row(path, line, {}, mixed, output_cells))
        if any(cells[len(header) :]):
            raise row.error(f"{len(cells)} cells under {len(header)} columns. With decimal commas, separate by ';'.")
        for name, indices in columns.items():
            if len(values := {cells[index] for index in indices} - {""}) > 1:
                names = " and ".join(repr(header[index]) for index in indices)
                raise row.error(f"the columns {names} both mean {name}, but differ. Remove or rename one of them.")
            row.cells[name] = next(iter(values), "")
    if ignored is not None:
        used = output_indices.union(*columns.values(), *(find_columns(header, name) for name in ignored))
        if unused := [repr(header[index] or f"column {index + 1}") for index in sorted(filled - used)]:
            report_unused(f"{path}: unused columns: {', '.join(unused)}. Recognized: {', '.join(columns)}.")
    return rows


def _map_columns(location: str, header: Sequence[str], names: Sequence[str], filled: set[int]) -> dict[str, list[int]]:
    """Return each name's column indices. `filled` are the indices of the columns that have a value."""
    columns = {name: find_columns(header, name) for name in names}
    for name, indices in columns.items():
        if len({normalize_name(header[index]) for index in indices}) < len(indices):
            raise InputError(f"{location}: a column name appears twice. Keep one of each.")
        ambiguous = filled.intersection(find_ambiguous_columns(header, name))
        if ambiguous and filled.isdisjoint(indices):
            raise InputError(
                f"{location}: the column {header[min(ambiguous)]!r} is ambiguous. Convert it to {name}, or remove it."
            )
    return columns


def read_spheres(paths: Iterable[Path], *, excluded: bool = False) -> dict[str, list[Sphere]]:
    """LUNA16's annotation layout, by scan. A row with an id alone stands for a scan without nodules."""
    spheres: dict[str, list[Sphere]] = defaultdict(list)
    columns = (*COORDINATES, "diameter_mm")
    for path in paths:
        for row in read_rows(path, ("seriesuid", *columns), ("texture",), ignored=() if excluded else SPLIT_COLUMNS):
            found = spheres[row.text("seriesuid")]
            if not any(map(row.get, columns)):
                continue
            diameter = row.number("diameter_mm")
            if diameter <= 0 and not excluded:
                raise row.error(f"diameter_mm is {diameter:g}. A nodule needs a diameter above 0.")
            sphere = Sphere(row.center_lps_mm(), UNKNOWN_DIAMETER_MM if diameter < 0 else diameter, texture(row))
            if not excluded and sphere in found:
                raise row.error("this nodule is listed twice. Delete one of the rows.")
            found.append(sphere)
    return dict(spheres)


def texture(row: Row) -> float | None:
    named = {**TEXTURE_RATINGS, "": None}
    word = normalize_texture(row.get("texture"))
    return named[word] if word in named else row.number("texture")


def normalize_texture(text: str) -> str:
    """Return the key of `TEXTURE_RATINGS` that `text` means, or else `text`."""
    return _TEXTURE_SYNONYMS.get(normalize_name(text), text)


def read_statuses(path: Path) -> dict[str, str]:
    """A list of scans, each with its status if it has one: one id a line, or a table with a seriesuid column."""
    text = _read_text(path)
    # In a single column, a fallback name such as "scan" may be an id.
    lines = [cells for _, _, cells in _split_leading_lines(text)]
    if any(find_columns(cells, "seriesuid", use_fallbacks=sum(map(bool, cells)) > 1) for cells in lines):
        rows = read_rows(path, ("seriesuid",), ("status",), ignored=None)
        # A series' scout or stray image is skipped under the series' own id.
        skipped = {row.get("seriesuid"): "skipped" for row in rows if row.get("status").lower() == "skipped"}
        others = (row for row in rows if row.get("status").lower() != "skipped")
        statuses = skipped | {row.text("seriesuid"): row.get("status").lower() for row in others}
    else:
        statuses = {line.strip().strip(_DELIMITERS).strip('"').strip(): "" for line in text.splitlines()}
        if any(set(scan_id) & set(_DELIMITERS) for scan_id in statuses):
            raise InputError(f"{path} has several columns but none named seriesuid. Add that header.")
    statuses.pop("", None)
    if not statuses:
        raise InputError(f"{path} lists no scans. Give one seriesuid a line.")
    return statuses


def _read_text(path: Path) -> str:
    """UTF-8, or what Excel saves: cp1252, or UTF-16 with its byte-order mark. Lines end in a plain newline."""
    from bs4 import UnicodeDammit

    try:
        text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}). Check the path.") from error
    if text is None or "\0" in text:
        raise InputError(f"{path} is not a table in plain text. Save it as 'CSV UTF-8'.")
    return io.StringIO(text, newline=None).read()


def _records(path: Path, text: str, start: int, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of the header, which is on line `start`, and of each row, with the line that it begins on."""
    lines = io.StringIO(text).readlines()[start - 1 :]
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), start
    cells_of_a_row = min(max(lines[0].count(delimiter), 2), 5)
    try:
        for cells in reader:
            # A note may have several lines. If one of them looks like a row, a stray quote has swallowed it.
            further = [part for cell in cells for part in cell.split("\n")[1:]]
            if any(part.count(delimiter) + 1 >= cells_of_a_row or delimiter not in lines[0] for part in further):
                raise InputError(f'{path}, line {line}: a " opens a cell that runs into the next rows. Remove it.')
            yield line, [cell.strip() for cell in cells]
            line = start + reader.line_num
    except csv.Error as error:
        raise InputError(f'{path}, line {line}: {error}. Look for a stray ", or save the table again.') from error


def _split_leading_lines(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Yield (line number, delimiter, cells) for each possible header, the most frequent delimiter first."""
    for number, line in enumerate(text.split("\n", 50)[:50], start=1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            yield number, delimiter, line.split(delimiter)


def _find_header(path: Path, text: str, required: Sequence[Sequence[str]]) -> tuple[int, str]:
    """Return the header's line number and delimiter. It must have one column of each group in `required`."""
    missing = list(required)
    for number, delimiter, cells in _split_leading_lines(text):
        absent = [names for names in required if not any(find_columns(cells, name) for name in names)]
        if not absent:
            return number, delimiter
        missing = min(missing, absent, key=len)
    missing_text, required_text = (", ".join(map(" or ".join, groups)) for groups in (missing, required))
    raise InputError(f"{path} has no column {missing_text}. Its header must name {required_text}.")
