"""The values of DICOM tags, however loosely they were written."""

import logging
import math
import re
import warnings
from functools import cache

from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.tag import BaseTag, Tag

_BINARY_NUMBERS = ("FD", "FL", "SL", "SS", "UL", "US")
_UID = re.compile(r"[0-2](\.(0|[1-9]\d*))+")

# pydicom's complaints quote the values of malformed tags, which may be names and birth dates.
warnings.filterwarnings("ignore", module=r"pydicom\.")
logging.getLogger("pydicom").propagate = False


@cache
def tag_of(keyword: str) -> BaseTag:
    """pydicom takes longer to look a keyword up than to read its value."""
    return Tag(keyword)


def text(dataset: Dataset, keyword: str) -> str:
    """A tag of ASCII text or numbers, with backslashes between its values. Empty if it is absent."""
    element = dataset.get_item(tag_of(keyword))
    if element is None:
        return ""
    value = element.value
    if isinstance(element, RawDataElement) and (element.VR or _usual_vr(keyword)) in _BINARY_NUMBERS:
        value = dataset[keyword].value
    if isinstance(value, bytes):
        return value.decode("latin-1").strip("\0 ")
    if isinstance(value, MultiValue | list):
        return "\\".join(map(str, value))
    return "" if value is None else str(value).strip("\0 ")


def numbers(dataset: Dataset, keyword: str) -> list[float]:
    """A tag's numbers, with NaN for each that is none. Decimal commas and other separators are understood."""
    written = text(dataset, keyword)
    if "." in written and "\\" not in written:  # The commas of "0.7,0.7" separate.
        written = written.replace(",", "\\")
    return [_number(part) for part in re.split(r"[\\/;\s\0]+", written) if part]


def number(dataset: Dataset, keyword: str) -> float | None:
    """A tag's first number, or None if it has none."""
    found = numbers(dataset, keyword)
    return found[0] if found and math.isfinite(found[0]) else None


def whole_number(dataset: Dataset, keyword: str) -> int | None:
    found = number(dataset, keyword)
    return None if found is None else round(found)


def is_uid(value: str) -> bool:
    return len(value) <= 64 and bool(_UID.fullmatch(value))


def _number(written: str) -> float:
    try:
        return float(written.replace(",", "."))
    except ValueError:
        return math.nan


@cache
def _usual_vr(keyword: str) -> str:
    """For files that do not state it. Where the standard allows 'US or SS', either is binary."""
    return dictionary_VR(keyword)[:2]
