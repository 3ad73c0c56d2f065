"""Places that may be nodules, on their way through the stages."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import null_space

from data_prep.geometry import Grid, Point, as_point
from data_prep.volume import Volume
from nodule_cad import options

_LUNG_BELOW_HU = -500


@dataclass(frozen=True)
class Mark:
    """`step_mm` is the voxel size at which it was seen. Each stage that has judged it leaves its logit."""

    center_lps_mm: Point
    diameter_mm: float
    step_mm: float = 1.0
    candidate: float | None = None
    detector: float | None = None
    determiner: float | None = None
    probability: float = 0.0

    @property
    def size(self) -> float:
        """A cue for the calibration. At equal scores, a speck is less often a nodule than something of 8 mm or more."""
        return math.log(min(max(self.diameter_mm, 3.0), 8.0) / 8.0)


def distinct(marks: Sequence[Mark], *, across_steps: bool = False) -> list[Mark]:
    """Of marks that come best first, those whose centre neither lies in an earlier one nor holds its centre."""
    distances, radii = _distances(marks), np.array([max(mark.diameter_mm / 2, 3.0) for mark in marks])
    same = distances < np.maximum(radii, radii[:, None])
    if not across_steps:
        steps = np.array([mark.step_mm for mark in marks])
        same &= steps == steps[:, None]
    kept: list[int] = []
    for index, row in enumerate(same):
        if not row[kept].any():
            kept.append(index)
    return [marks[index] for index in kept]


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """How the networks' marks become one for each lesion.

    Up to `most_judged` of each network's proposals are judged. A mark counts if it comes within `beyond_lung_mm` of a
    lung. A mass from `mass_probability` absorbs the marks on it if it is `much_larger` times as wide. Findings from
    `join_from_mm` may be parts of one mass.

    With `second_opinions`, the candidate network does not pass over the lungs beside the 3D detector. It looks only
    about the detector's proposals that are judged, and at that many of those that are too faint for it.
    """

    most_judged: int
    beyond_lung_mm: float
    mass_probability: float
    much_larger: float
    join_from_mm: float
    second_opinions: int | None = None

    def __post_init__(self) -> None:
        options.whole_number("most_judged", self.most_judged)
        if self.second_opinions is not None:
            options.whole_number("second_opinions", self.second_opinions)
        options.number("mass_probability", self.mass_probability, 0, 1)
        for name in ("beyond_lung_mm", "much_larger", "join_from_mm"):
            options.number(name, getattr(self, name), 0, 1000)

    def one_for_each_lesion(self, marks: Iterable[Mark]) -> list[Mark]:
        """Best first. A likely mass absorbs the bumps on it, which a finer view takes for nodules of their own."""
        ordered = sorted(marks, key=lambda mark: -mark.diameter_mm)
        distances, absorbed = _distances(ordered), set()
        for index, mass in enumerate(ordered):
            if mass.step_mm == 1 or mass.probability < self.mass_probability or index in absorbed:
                continue
            on_it = np.flatnonzero(distances[index] < 0.65 * mass.diameter_mm).tolist()
            bumps = [other for other in on_it if self.much_larger * ordered[other].diameter_mm < mass.diameter_mm]
            absorbed.update(bumps)
            ordered[index] = replace(mass, probability=max(ordered[one].probability for one in (index, *bumps)))
        left = [mark for index, mark in enumerate(ordered) if index not in absorbed]
        return distinct(sorted(left, key=lambda mark: -mark.probability), across_steps=True)

    def join_split_masses(self, marks: Sequence[Mark], scan: Volume) -> list[Mark]:
        """Best first. Two large marks that almost touch, with no lung on a line between them, are one mass.

        Nine lines are tried side by side, since a bronchus may cross the middle one.
        """
        for first, second in itertools.combinations((m for m in marks if m.diameter_mm >= self.join_from_mm), 2):
            start, span = np.array(first.center_lps_mm), np.subtract(second.center_lps_mm, first.center_lps_mm)
            distance, radii = float(np.linalg.norm(span)), (first.diameter_mm + second.diameter_mm) / 2
            if distance >= self.much_larger * radii:
                continue
            sideways = null_space(span[None]).T * min(first.diameter_mm, second.diameter_mm) / 6
            lines = Grid.from_steps((3, 3, 33), start - sideways.sum(axis=0), [*sideways, span / 32])
            if scan.resample(lines).amin(dim=-1).max() > _LUNG_BELOW_HU:
                share = second.diameter_mm**2 / (first.diameter_mm**2 + second.diameter_mm**2)
                center = as_point(start + share * span)
                both = replace(first, center_lps_mm=center, diameter_mm=0.8 * (distance + radii))
                return self.join_split_masses([both if m is first else m for m in marks if m is not second], scan)
        return list(marks)


def _distances(marks: Sequence[Mark]) -> np.ndarray:
    centers = np.reshape([mark.center_lps_mm for mark in marks], (-1, 3))
    return np.linalg.norm(centers[:, None] - centers, axis=-1)
