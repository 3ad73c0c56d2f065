"""Lung-RADS v2022 for one nodule, over its whole history. The rules come from secondary sources.

Each exam gives the highest category that any rule allows. A nodule only comes down from the category that it had.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, get_args

from data_prep.errors import InputError
from nodule_cad.store.results import MASS_OVER_MM, Texture, to_tenths

ORDER = ("1", "2", "0", "3", "4A", "4B")  # By the attention that each asks for.
GROWTH_MM = 1.5
THREE_MONTHS, SIX_MONTHS, YEAR = 89, 181, 366  # In days: the shortest three and six months, and the longest year.

# Each category, with the size in millimetres from which it holds.
SOLID = {"2": 0, "3": 6, "4A": 8, "4B": 15}
NEW_SOLID = {"2": 0, "3": 4, "4A": 6, "4B": 8}
GROWING_SOLID = {"4A": 0, "4B": 8}
SOLID_PART = {"3": 0, "4A": 6, "4B": 8}  # Of a part-solid nodule from PART_SOLID_FROM_MM.
NEW_OR_GROWING_SOLID_PART = {"4A": 0, "4B": 4}
GROUND_GLASS = {"2": 0, "3": 30}
PART_SOLID_FROM_MM = 6
STEPS_DOWN = {"3": ("2", SIX_MONTHS, "6 months"), "4A": ("3", THREE_MONTHS, "3 months")}


class Category(NamedTuple):
    """`name` is one of `ORDER`. `rule` says why, with the sizes that decided it."""

    name: str
    rule: str


@dataclass(frozen=True)
class Observation:
    """A nodule at one exam. Sizes are the mean of the long and short axis; a `size_mm` of 0 means that it is not there.

    `solid_mm` is the size of a part-solid nodule's solid part. `calcified` is for a benign pattern of calcium.
    """

    day: float
    texture: Texture
    size_mm: float
    solid_mm: float = 0.0
    calcified: bool = False

    def __post_init__(self) -> None:
        if self.texture not in get_args(Texture):
            raise InputError(f"texture is {self.texture!r}. Use one of {', '.join(get_args(Texture))}.")
        if not (math.isfinite(self.day) and 0 <= self.size_mm < math.inf and 0 <= self.solid_mm < math.inf):
            raise InputError(f"{self} needs a finite day, and sizes of 0 or more.")

    @property
    def size(self) -> float:
        return to_tenths(self.size_mm)

    @property
    def solid(self) -> float:
        """How much of it is solid: all, a part, or nothing."""
        return {"solid": self.size, "part-solid": to_tenths(self.solid_mm), "ground-glass": 0.0}[self.texture]


def lung_rads(history: Sequence[Observation]) -> Category:
    """The category at the last exam of one nodule's history, which is given oldest first."""
    if not history or any(later.day <= earlier.day for earlier, later in pairwise(history)):
        raise InputError("A history needs one or more observations, each on a later day than the one before.")
    if not history[-1].size:
        return Category("1", "the nodule is not there")
    absent = [index for index, look in enumerate(history) if not look.size]
    looks = history[absent[-1] + 1 :] if absent else history
    category = _new(looks[0]) if absent else _baseline(looks[0])
    since_day, was_4b, has_grown = looks[0].day, False, bool(absent)
    for count in range(2, len(looks) + 1):
        earlier, now = looks[: count - 1], looks[count - 1]
        was_4b |= category.name == "4B"
        has_grown |= _has_grown(earlier, now)
        had, raised = category, list(_raised(earlier, now))
        is_stable = not raised and not _is_growing(earlier, now)
        carried = _carried(had, earlier, now, now.day - since_day if is_stable else None)
        category = highest([*raised, *([_baseline(now)] if was_4b else []), carried])
        if category.name != had.name or not is_stable:
            since_day = now.day
    if looks[-1].calcified and not has_grown and looks[-1].size <= MASS_OVER_MM:
        return Category("1", f"nodule of {looks[-1].size:.1f} mm with benign calcification")
    return category


def highest(categories: Iterable[Category]) -> Category:
    """The first of those that ask for most attention."""
    return max(categories, key=lambda category: ORDER.index(category.name))


def grew(size_mm: float, earlier_mm: float) -> bool:
    return round(size_mm - earlier_mm, 1) > GROWTH_MM


def _baseline(now: Observation) -> Category:
    if now.texture == "solid":
        return _by_size(SOLID, "solid nodule", now.size)
    if now.texture == "ground-glass":
        return _by_size(GROUND_GLASS, "ground-glass nodule", now.size)
    if now.size < PART_SOLID_FROM_MM:
        return Category("2", f"part-solid nodule of {now.size:.1f} mm (under {PART_SOLID_FROM_MM} mm)")
    return _by_size(SOLID_PART, f"part-solid nodule of {now.size:.1f} mm with a solid part", now.solid)


def _new(now: Observation) -> Category:
    if now.texture == "solid":
        return _by_size(NEW_SOLID, "new solid nodule", now.size)
    if now.texture == "ground-glass":
        return _by_size(GROUND_GLASS, "new ground-glass nodule", now.size)
    if now.size < PART_SOLID_FROM_MM:
        return Category("3", f"new part-solid nodule of {now.size:.1f} mm (under {PART_SOLID_FROM_MM} mm)")
    return _by_size(
        NEW_OR_GROWING_SOLID_PART, f"new part-solid nodule of {now.size:.1f} mm with a solid part", now.solid
    )


def _raised(earlier: Sequence[Observation], now: Observation) -> Iterator[Category]:
    """The category of each rule for a nodule that has got worse."""
    last = earlier[-1]
    if now.texture == "solid" and last.texture == "solid":
        if grew(now.size, last.size):
            yield _by_size(GROWING_SOLID, f"growing solid nodule, from {last.size:.1f} mm to a size", now.size)
    elif now.texture == "solid":
        yield _by_size(NEW_OR_GROWING_SOLID_PART, f"{last.texture} nodule that has become a solid one", now.size)
    elif now.solid and not last.solid:
        yield _by_size(NEW_OR_GROWING_SOLID_PART, "new solid part", now.solid)
    elif grew(now.solid, last.solid):
        yield _by_size(NEW_OR_GROWING_SOLID_PART, f"growing solid part, from {last.solid:.1f} mm to a size", now.solid)

    if now.texture != "ground-glass":
        for what, sizes in (("nodule", _sizes(earlier, now)), ("solid part", _solid_parts(earlier, now))):
            if (start := _slow_growth_from(sizes)) is not None:
                yield Category("4B", f"{what} that keeps growing over several exams, from {start} to {sizes[-1]} mm")
    elif last.size >= GROUND_GLASS["3"] and _is_growing(earlier, now):
        yield _by_size(GROUND_GLASS, "ground-glass nodule that grows by over 1.5 mm a year, to a size", now.size)

    if ORDER.index(_baseline(now).name) > ORDER.index(_baseline(last).name):
        before = f"with a solid part of {last.solid:.1f} mm" if last.texture == "part-solid" else last.texture
        name, rule = _baseline(now)
        yield Category(name, f"{rule}, across a boundary from {last.size:.1f} mm, {before}")


def _carried(had: Category, earlier: Sequence[Observation], now: Observation, stable_days: float | None) -> Category:
    """What remains of the category that it had. `stable_days` is None unless it is stable or smaller."""
    last = earlier[-1]
    subject = f"{now.texture} nodule of {now.size:.1f} mm, from {last.size:.1f} mm"
    kept = Category(had.name, f"{subject}, which keeps its category")
    if stable_days is None:
        return highest([_baseline(now), kept])
    if had.name == "4B":  # Time alone never steps it down.
        is_smaller = grew(max(look.size for look in earlier), now.size)
        is_less_solid = grew(max(look.solid for look in earlier), now.solid)
        has_shrunk = is_smaller and is_less_solid and now.size < last.size
        return Category(_baseline(now).name, f"{_baseline(now).rule}, which has shrunk") if has_shrunk else kept
    if had.name == "3" and now.texture == last.texture == "ground-glass":
        return Category("2", f"{subject}, which is stable or grows slowly")
    if had.name in STEPS_DOWN:
        lower, days, months = STEPS_DOWN[had.name]
        if stable_days >= days:
            return Category(lower, f"{subject}, stable or smaller for {months} or more in category {had.name}")
    return kept


def _is_growing(earlier: Sequence[Observation], now: Observation) -> bool:
    """Ground glass of 30 mm or more is allowed 1.5 mm for each year. For the rest, the interval does not matter."""
    recent = earlier[_last_pause(_sizes(earlier, now)) :]
    if now.texture == "ground-glass" and earlier[-1].size >= GROUND_GLASS["3"]:
        rates = (round(now.size - look.size, 1) / max(1, (now.day - look.day) / 365) for look in recent)
        return now.size > earlier[-1].size and max(rates) > GROWTH_MM
    return now.size > earlier[-1].size and any(grew(now.size, look.size) for look in recent)


def _has_grown(earlier: Sequence[Observation], now: Observation) -> bool:
    return grew(now.size, min(look.size for look in earlier))


def _slow_growth_from(sizes: Sequence[float]) -> float | None:
    """The size from which it has kept growing, if that was over three exams or more and by over 1.5 mm in all."""
    start = min(sizes[_last_pause(sizes) : -1])
    return start if start < sizes[-2] < sizes[-1] and grew(sizes[-1], start) else None


def _last_pause(sizes: Sequence[float]) -> int:
    """The exam from which growth is counted. Growth that was followed by an exam without any is not counted again."""
    start = 0
    for index in range(1, len(sizes) - 1):
        if sizes[index] <= sizes[index - 1] and grew(sizes[index - 1], min(sizes[start:index])):
            start = index - 1
    return start


def _sizes(earlier: Sequence[Observation], now: Observation) -> list[float]:
    return [look.size for look in (*earlier, now)]


def _solid_parts(earlier: Sequence[Observation], now: Observation) -> list[float]:
    return [look.solid for look in (*earlier, now)]


def _by_size(bands: dict[str, int], subject: str, size_mm: float) -> Category:
    name = [name for name, start in bands.items() if size_mm >= start][-1]
    start, end = bands[name], min((start for start in bands.values() if start > size_mm), default=None)
    band = f"{start} mm or more" if end is None else f"{start} to under {end} mm" if start else f"under {end} mm"
    return Category(name, f"{subject} of {size_mm:.1f} mm ({band})")
