"""The histories that a finding's data allow. Each guideline rates a finding by the worst of them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nodule_cad.clinical.lung_rads import ORDER, Category, Observation, grew, highest, lung_rads
from nodule_cad.store.results import MASS_OVER_MM, AlternativeHistory, Finding, Sighting, to_tenths

JUXTAPLEURAL_UNDER_MM = 10
MAX_ALTERNATIVE_HISTORIES = 12  # Without a limit, the count multiplies at each visit that cannot be compared.
MIN_SIZE_MM = 0.1  # A size of 0 would mean that the nodule is absent.
_ADJUSTED_NOTE = "; sizes are adjusted to the change between like measurements"


class PossibleHistory(NamedTuple):
    """`note` states the assumptions behind `observations`, as a suffix for a rule. It is empty if there are none."""

    observations: list[Observation]
    note: str = ""

    @property
    def since_absence(self) -> list[Observation]:
        """The observations after the last exam at which the nodule was absent."""
        return self.observations[_find_first_present([item.size for item in self.observations]) :]

    @property
    def is_new(self) -> bool:
        """Whether the nodule was absent at any exam."""
        return len(self.since_absence) < len(self.observations)

    @property
    def has_grown(self) -> bool:
        """Whether the nodule is larger or more solid than at any earlier exam."""
        *earlier, latest = self.since_absence
        return any(is_growth(before, latest) for before in earlier)


def is_growth(before: Observation, after: Observation) -> bool:
    """Return whether the size or the solid part grew by over 1.5 mm, or the texture class became more solid."""
    turned_solid = after.texture == "solid" != before.texture or (after.solid > 0 and not before.solid)
    return grew(after.size, before.size) or grew(after.solid, before.solid) or turned_solid


def get_possible_histories(finding: Finding) -> list[PossibleHistory]:
    """Return the like-with-like readings of `finding.history`, followed by those of its alternative histories."""
    if not finding.history:
        observation = Observation(0, finding.texture, finding.size_mm, finding.solid_mm, finding.calcified)
        return [PossibleHistory([observation])]
    histories = list(expand_history(finding.history))
    for alternative in finding.alternative_histories:
        histories += expand_history(alternative.sightings, f"; {alternative.assumption}")
    return histories


def expand_history(sightings: Sequence[Sighting], note: str = "") -> Iterator[PossibleHistory]:
    """Yield the series of sizes that `sightings` allow when consecutive ones were measured by different methods.

    The first series ends at the reported size, and takes a reader's sizes as reported. The others follow the changes
    between like measurements, and each passes through one reported size, from a reader's latest onwards.
    If that reader's nodule is not calcified, then neither is a machine's that is enlarged to match it.
    """
    start = _find_first_present([sighting.size_mm for sighting in sightings])
    prefix, present = list(map(_to_observation, sightings[:start])), sightings[start:]
    reported = list(map(_to_observation, present))
    reader_indices = [index for index, sighting in enumerate(present) if sighting.is_reader_measured]
    anchors = range(len(present) - 1, max(reader_indices, default=0) - 1, -1)
    machine_offsets, all_offsets = (_accumulate_offsets(present, include_reader=flag) for flag in (False, True))
    all_series = [machine_offsets - machine_offsets[-1], *(all_offsets - all_offsets[index] for index in anchors)]
    shift = partial(_shift_observation, keep_calcified=not reader_indices or present[reader_indices[-1]].calcified)
    for series in dict.fromkeys(tuple(map(shift, reported, offsets)) for offsets in all_series):
        yield PossibleHistory([*prefix, *series], note + _ADJUSTED_NOTE * (list(series) != reported))


def assign_worst_category(histories: Iterable[PossibleHistory]) -> Category:
    """Return the highest Lung-RADS category of `histories`. Of equal ones the first gives the rule."""
    categories = ((lung_rads(history.observations), history.note) for history in histories)
    return highest(Category(category.name, category.rule + note) for category, note in categories)


def select_worst_histories(alternatives: Iterable[AlternativeHistory]) -> tuple[AlternativeHistory, ...]:
    """Drop duplicates, and keep up to `MAX_ALTERNATIVE_HISTORIES`: by category, then new, then by growth."""

    def compute_severity(alternative: AlternativeHistory) -> tuple[int, bool, bool, float]:
        histories = list(expand_history(alternative.sightings))
        category_index = ORDER.index(assign_worst_category(histories).name)
        min_size_mm = min(sighting.size_mm for sighting in alternative.sightings)
        return category_index, histories[0].is_new, any(history.has_grown for history in histories), -min_size_mm

    unique = {alternative.sightings: alternative for alternative in alternatives}
    return tuple(sorted(unique.values(), key=compute_severity, reverse=True)[:MAX_ALTERNATIVE_HISTORIES])


def find_benign_conflict(finding: Finding, feature: str) -> str | None:
    """Return why `feature` ("juxtapleural", "fat" or "calcification") does not make `finding` benign, or None."""
    histories = get_possible_histories(finding)
    if feature != "calcification" and finding.texture != "solid":
        return "it is not solid"
    if feature == "calcification" and not all(history.observations[-1].calcified for history in histories):
        return "it may not be calcified"
    if feature == "juxtapleural" and finding.size_mm >= JUXTAPLEURAL_UNDER_MM:
        return f"it is {JUXTAPLEURAL_UNDER_MM} mm or more"
    if finding.size_mm > MASS_OVER_MM:
        return f"it is a mass over {MASS_OVER_MM} mm"
    if any(history.has_grown for history in histories):
        return "it has grown, or may have"
    if feature != "juxtapleural" and any(history.is_new for history in histories):
        return "it is new, or may be"
    return None


def _find_first_present(sizes_mm: Sequence[float]) -> int:
    """Return the index after the last size of 0."""
    return max((index + 1 for index, size_mm in enumerate(sizes_mm) if not size_mm), default=0)


def _to_observation(sighting: Sighting) -> Observation:
    day = date.fromisoformat(sighting.date).toordinal() if sighting.date else 0
    return Observation(day, sighting.texture, sighting.size_mm, sighting.solid_mm, sighting.calcified)


def _accumulate_offsets(sightings: Sequence[Sighting], *, include_reader: bool) -> np.ndarray:
    """Return the running sum of like-with-like change minus reported change, shape (N, 2) for size and solid part."""
    offsets = np.zeros((len(sightings), 2))
    for index, (before, after) in enumerate(pairwise(sightings), start=1):
        if include_reader or not (before.is_reader_measured or after.is_reader_measured):
            if after.size_change_mm is not None:
                offsets[index, 0] = after.size_change_mm - (after.size_mm - before.size_mm)
            if after.solid_change_mm is not None:
                offsets[index, 1] = after.solid_change_mm - (after.solid_mm - before.solid_mm)
    return offsets.cumsum(axis=0)


def _shift_observation(observation: Observation, offsets_mm: np.ndarray, *, keep_calcified: bool) -> Observation:
    if not offsets_mm.round(3).any():
        return observation
    size_mm = max(to_tenths(observation.size_mm + offsets_mm[0]), MIN_SIZE_MM)
    solid_part_mm = min(max(to_tenths(observation.solid_mm + offsets_mm[1]), MIN_SIZE_MM), size_mm)
    solid_mm = {"solid": size_mm, "part-solid": solid_part_mm, "ground-glass": 0.0}[observation.texture]
    calcified = observation.calcified and (keep_calcified or size_mm <= observation.size_mm)
    return replace(observation, size_mm=size_mm, solid_mm=solid_mm, calcified=calcified)
