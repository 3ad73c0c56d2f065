"""Checking the type and range of options. MONAI's command line passes on whatever was typed."""

import math
import os
from collections.abc import Collection
from datetime import date
from pathlib import Path

from data_prep.errors import InputError

MODES = ("fused", "joint3d", "cascade")
SEARCH_REGIONS = ("lungs", "whole")
OUTPUTS = ("tables", "masks", "report", "markups", "dicom")
GUIDELINES = ("lung-rads", "fleischner")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")


def one_of(name: str, value: object, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{name} is {value!r}. Use one of {', '.join(allowed)}.")
    return value


def some_of(name: str, value: object, allowed: Collection[str]) -> tuple[str, ...]:
    """`all`, or a list of names. Fire turns a comma list into a tuple."""
    words = value if isinstance(value, list | tuple) else str(value).split(",")
    chosen = {one_of(name, str(word).strip(), ("all", *allowed)) for word in words or [""]}
    return tuple(word for word in allowed if word in chosen or "all" in chosen)


def flag(name: str, value: object) -> bool:
    return one_of(name, str(value).lower(), ("true", "false")) == "true"


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise InputError(f"{name} is {value!r}. Give a whole number of {minimum} or more.")
    return value


def number(name: str, value: object, low: float, high: float) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(str(value))
    except ValueError:
        result = math.nan
    if not low <= result <= high:
        raise InputError(f"{name} is {value!r}. Give a number from {low:g} to {high:g}.")
    return result


def path(name: str, value: object) -> Path:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or value == "":
        raise InputError(f"{name} is {'not set' if value is None else repr(value)}. Give a path.")
    return Path(str(value)).expanduser()


def day(name: str, value: object) -> date | None:
    try:
        return None if value is None else date.fromisoformat(str(value).split(" ")[0])
    except ValueError as error:
        raise InputError(f"{name} is {value!r}. Give a date as YYYY-MM-DD.") from error
