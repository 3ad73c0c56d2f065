"""What the samplers draw from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from data_prep.annotations.tables import Sphere
from data_prep.sampling.hard_places import HardPlaces
from data_prep.sampling.lesions import Lesion, lift
from data_prep.training_set.cases import Case

MASS_FROM_MM = 20.0  # A coarse view looks for lesions of this size and up.
LARGEST_VOXELS = 42.0  # Anything wider is left to a coarser view.
SMALLEST_MM = 3.3
_LARGEST_DONOR_MM = 35.0
_CLEAR_MM = 5


@dataclass(eq=False)
class Stock:
    """The cases of one split, sorted once into what samplers ask for. Nodules are (case, nodule) indices."""

    cases: Sequence[Case]
    hard: HardPlaces = field(default_factory=lambda: HardPlaces(0))

    def __post_init__(self) -> None:
        self.scans = [index for index, case in enumerate(self.cases) if not case.is_crop]
        self.nodules = [
            (index, number)
            for index, case in enumerate(self.cases)
            for number in range(min(len(case.nodules), 1) if case.is_crop else len(case.nodules))
        ]
        sizes = {(c, n): self.cases[c].nodules[n].diameter_mm for c, n in self.nodules}
        self.masses = [(c, n) for c, n in self.nodules if sizes[c, n] >= MASS_FROM_MM and not self.cases[c].is_crop]
        self.donors = [(c, n) for c, n in self.nodules if self.cases[c].outlined[n] and sizes[c, n] < _LARGEST_DONOR_MM]
        self.rejected = [(index, place) for index, case in enumerate(self.cases) for place in case.rejected]
        self.shapes = [pair for pair in self.donors if sizes[pair] >= 10]

    @cached_property
    def doubtful(self) -> list[tuple[int, int]]:
        """The excluded findings that are in view and are no part of a nodule, as (case, finding) indices."""
        return [
            (index, number)
            for index, case in enumerate(self.cases)
            for number, finding in enumerate(case.excluded)
            if _stands_alone(finding, case)
        ]

    def lesion(self, rng: np.random.Generator) -> Lesion:
        """Mostly a real nodule, else an ellipsoid, whose size is exact. At times it is faded to ground glass."""
        if not self.donors or rng.random() < 0.3:
            lesion = Lesion.ellipsoid(rng, diameter := 4 * 8 ** rng.random())
            return lesion.faded(rng) if diameter > 8 and rng.random() < 0.25 else lesion
        case, nodule = self.donors[rng.integers(len(self.donors))]
        lesion, sphere = lift(self.cases[case], nodule).flipped(rng), self.cases[case].nodules[nodule]
        fades = sphere.diameter_mm > 5.5 and (sphere.texture or 5) > 4 and rng.random() < 0.5
        return lesion.faded(rng) if fades else lesion

    def mass(self, rng: np.random.Generator, diameter: float) -> Lesion:
        if not self.shapes:
            return Lesion.ellipsoid(rng, 12).as_mass(rng, diameter)
        case, nodule = self.shapes[rng.integers(len(self.shapes))]
        return lift(self.cases[case], nodule).flipped(rng).as_mass(rng, diameter)

    def lung_point(self, rng: np.random.Generator, case: int) -> np.ndarray:
        points = self.cases[case].lung_points_kji()
        if not len(points):
            return rng.random(3) * self.cases[case].shape
        return points[rng.integers(len(points))] + rng.uniform(-1, 1, 3)


def _stands_alone(finding: Sphere, case: Case) -> bool:
    center = case.grid.kji_from_lps(finding.center_lps_mm)
    in_view = (center >= _CLEAR_MM).all() and (center < np.subtract(case.shape, _CLEAR_MM)).all()
    gaps = (math.dist(finding.center_lps_mm, one.center_lps_mm) - one.diameter_mm / 2 for one in case.nodules)
    return bool(in_view) and finding.diameter_mm < MASS_FROM_MM and all(gap > _CLEAR_MM for gap in gaps)
