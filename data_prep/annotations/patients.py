"""What is known of a scan's patient, from a table or else the header. Only the user's id and the date are shared."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from data_prep.annotations.dates import read_dates
from data_prep.annotations.ids import loose_id, refuse_rounded
from data_prep.annotations.tables import Row, read_rows
from data_prep.annotations.unused import format_lines, report_unused
from data_prep.errors import InputError
from data_prep.reading.dicom_values import text
from data_prep.reading.scan import Scan

Facts = dict[str, Any]  # Some of a `Patient`'s fields, and perhaps `patient`, the user's id, and the scan's `date`.

_KEYS, _FACTS = ("seriesuid", "patient"), ("age", "sex", "family_history", "emphysema")
_UNKNOWN = ("", "?", "-", "na", "n/a", "#n/a", "nan", "null", "unknown", "u")
_FEMALE = {"f": True, "female": True, "m": False, "male": False, "o": None, "other": None}
_YES = {
    **dict.fromkeys(("yes", "y", "true", "1", "1.0"), True),
    **dict.fromkeys(("no", "n", "false", "0", "0.0"), False),
}
_OLDEST = 120
_PLACEHOLDER_YEAR = 1901  # Anonymisers write a birth date of this year or earlier.


@dataclass(frozen=True, repr=False)
class Patient:
    """None is unknown."""

    age: float | None = None
    is_female: bool | None = None
    family_history: bool | None = None
    emphysema: bool | None = None


class Patients:
    """The table at `path`, if there is one. A row is about one scan, or without a `seriesuid` about one patient."""

    def __init__(self, path: Path | None) -> None:
        self._rows: dict[str, dict[str, dict[str, Facts]]] = {key: defaultdict(dict) for key in _KEYS}
        self._path = path
        self._unmatched_lines: dict[tuple[str, str], list[int]] = defaultdict(list)
        rows = [] if path is None else read_rows(path, (), (*_FACTS, "date"), any_of=_KEYS)
        dated = [row for row in rows if row.get("seriesuid") and row.get("date").casefold() not in _UNKNOWN]
        dates = {line: {"date": day.isoformat()} for line, day in read_dates(dated, "date").items()}
        for row in rows:
            key = "seriesuid" if row.get("seriesuid") else "patient"
            refuse_rounded(name := row.text(key))
            refuse_rounded(row.get("patient"))
            known, facts = self._rows[key][loose_id(name)].setdefault(name, {}), _facts(row) | dates.get(row.line, {})
            if any(known.get(field, value) != value for field, value in facts.items()):
                raise row.error("it contradicts an earlier row with the same id. Keep one, or give each its seriesuid.")
            known.update(facts)
            self._unmatched_lines[key, name].append(row.line)
        if lines := [row.line for row in rows if row.line not in dates and row.get("date").casefold() not in _UNKNOWN]:
            report_unused(f"{path}, {format_lines(lines)}: date is unused, because a date needs its scan's seriesuid.")

    def report_unmatched_rows(self) -> None:
        """Report the rows that no call of `about` has matched. Call it after all scans were looked up."""
        if lines := [line for lines in self._unmatched_lines.values() for line in lines]:
            report_unused(
                f"{self._path}, {format_lines(lines)}: unused, because no scan has this seriesuid or patient."
            )

    def of(self, scan: Scan, listed: Facts | None = None) -> Patient:
        """`listed` is what another table said of it."""
        facts = {**_from_header(scan), **(listed or {}), **self.about(scan.id, scan.patient_id)}
        return Patient(**{name: value for name, value in facts.items() if name not in ("patient", "date")})

    def about(self, scan_id: str, header_id: str | None, patient: str | None = None) -> Facts:
        """All that the table says of a scan. It has `patient` only from the scan's own row, never a header's id."""
        own = self._find("seriesuid", scan_id)
        shared = self._find("patient", own.get("patient") or patient)
        if not shared and "patient" not in own:
            shared = self._find("patient", header_id)
        return {name: value for name, value in shared.items() if name != "patient"} | own

    def _find(self, key: str, name: str | None) -> Facts:
        alike = self._rows[key].get(loose_id(name), {}) if name else {}
        if name not in alike and len(alike) > 1:
            raise InputError(f"several rows of the patients table could be its {key}. Write the id exactly, as text.")
        listed_id = name if name in alike else next(iter(alike), "")
        self._unmatched_lines.pop((key, listed_id), None)
        return alike.get(listed_id, {})


def _facts(row: Row) -> Facts:
    facts = {
        "patient": None if row.get("patient").casefold() in _UNKNOWN else row.get("patient"),
        "age": _age(row),
        "is_female": _word(row, "sex", _FEMALE, "F or M"),
        "family_history": _word(row, "family_history", _YES, "yes or no"),
        "emphysema": _word(row, "emphysema", _YES, "yes or no"),
    }
    return {name: value for name, value in facts.items() if value is not None}


def _word(row: Row, column: str, meanings: Mapping[str, bool | None], allowed: str) -> bool | None:
    word = row.get(column).casefold()
    if word not in meanings and word not in _UNKNOWN:
        raise row.error(f"{column} is not understood. Write {allowed}, or leave it empty.")
    return meanings.get(word)


def _age(row: Row) -> float | None:
    if row.get("age").casefold() in _UNKNOWN:
        return None
    if (age := _years(row.get("age"))) is None:
        raise row.error(f"age is not understood. Write years, from 1 to {_OLDEST}, or leave it empty.")
    return age


def _years(written: str) -> float | None:
    """From 62, 62.5 or DICOM's 062Y. Anonymisers write 000Y."""
    found = re.fullmatch(r"(\d+(?:[.,]\d+)?) ?(?:y|years)?", written.casefold())
    years = float(found[1].replace(",", ".")) if found else 0
    return years if 0 < years <= _OLDEST else None


def _from_header(scan: Scan) -> Facts:
    if scan.dicom is None:
        return {}
    header = scan.dicom.headers[0]
    age = _years(text(header, "PatientAge"))
    if age is None and scan.study_date:
        with suppress(ValueError):
            born, day = date.fromisoformat(text(header, "PatientBirthDate")), scan.study_date
            years = day.year - born.year - ((day.month, day.day) < (born.month, born.day))
            age = _years(str(years)) if born.year > _PLACEHOLDER_YEAR else None
    return {"age": age, "is_female": _FEMALE.get(text(header, "PatientSex").casefold())}
