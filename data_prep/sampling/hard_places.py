"""The places where a network has lately seen a nodule that is not there."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

_SAME_PLACE_VOXELS = 5
_FADE = 0.7
_FLOOR = 0.002


class Place(NamedTuple):
    case: int
    step: int
    k: float
    j: float
    i: float
    diameter_mm: float

    @property
    def key(self) -> tuple[int, ...]:
        cell = _SAME_PLACE_VOXELS * self.step
        return self.case, self.step, int(self.k // cell), int(self.j // cell), int(self.i // cell)


class HardPlaces:
    """Holds the `capacity` most probable. A place fades each time that it is shown, until it is mistaken again."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.load_state_dict({"rows": []})

    def __len__(self) -> int:
        return len(self._rows)

    def draw(self, rng: np.random.Generator) -> Place:
        return self._rows[int(np.searchsorted(self._cumulative, rng.random() * self._cumulative[-1]))][0]

    def update(self, shown: Iterable[Place], mistaken: Iterable[tuple[Place, float]]) -> None:
        known = {place.key: (place, probability) for place, probability in self._rows}
        for place in shown:
            known[place.key] = place, known[place.key][1] * _FADE
        for place, probability in mistaken:
            if place.key not in known or probability > known[place.key][1]:
                known[place.key] = place, probability
        self._keep(sorted(known.values(), key=lambda row: -row[1])[: self.capacity])

    def state_dict(self) -> dict[str, list]:
        return {"rows": [[*place, probability] for place, probability in self._rows]}

    def load_state_dict(self, state: dict[str, list]) -> None:
        self._keep([(Place(*row[:-1]), row[-1]) for row in state["rows"]])

    def _keep(self, rows: list[tuple[Place, float]]) -> None:
        self._rows = rows
        self._cumulative = np.sqrt(np.maximum([probability for _, probability in rows], _FLOOR)).cumsum()
