"""A column of dates, as people type them and spreadsheets save them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date, datetime

from data_prep.annotations.tables import Row

_TIME = r"(?:[ T]\d{1,2}:\d\d.*)?"
_YEAR_FIRST = re.compile(rf"(\d{{4}})[-./](\d\d?)[-./](\d\d?){_TIME}|(\d{{4}})(\d\d)(\d\d)(?:\.0)?")
_YEAR_LAST = re.compile(rf"(\d\d?)([-./]) ?(\d\d?)\2 ?(\d{{4}}){_TIME}")
_MONTH_NAME_FORMATS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")


def read_dates(rows: Sequence[Row], column: str) -> dict[int, date]:
    """By line. With the year last and slashes or dashes, some date in the column must show whether days come first."""
    year_last = [found for row in rows if (found := _YEAR_LAST.fullmatch(row.get(column)))]
    day_first, month_first = (any(int(found[group]) > 12 for found in year_last) for group in (1, 3))
    return {row.line: _date(row, column, day_first if day_first != month_first else None) for row in rows}


def _date(row: Row, column: str, day_first: bool | None) -> date:
    parts: list[str] = []
    if found := _YEAR_FIRST.fullmatch(row.get(column)):
        parts = list(filter(None, found.groups()))
    elif found := _YEAR_LAST.fullmatch(row.get(column)):
        first, separator, second, year = found.groups()
        if day_first is None and separator != "." and int(first) != int(second):
            raise row.error(f"{column} may have its day or its month first. Write dates as YYYY-MM-DD.")
        parts = [year, second, first] if day_first or separator == "." else [year, first, second]
    for date_format in _MONTH_NAME_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(re.sub(r"\W+", " ", row.get(column)), date_format).date()
    with suppress(ValueError, TypeError):
        return date(*map(int, parts))
    raise row.error(f"{column} is not understood. Write it as YYYY-MM-DD, or leave it empty.")
