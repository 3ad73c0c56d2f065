"""The report's overview: the lungs as in a radiograph from the front and from the feet, with the findings ringed."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from data_prep.geometry import Grid
from data_prep.volume import AIR_HU
from nodule_cad.clinical.examined import Examined
from nodule_cad.writers.pictures import PLANES, as_picture, upright

_LABEL_PIXELS = 10  # Labels keep this far from each other.
_DIRECTIONS = [(math.sin(turn * math.pi / 6), -math.cos(turn * math.pi / 6)) for turn in range(12)]


@dataclass(frozen=True)
class Ring:
    """In the picture's pixels. `label` is where its number stands."""

    number: int
    center: tuple[float, float]
    radius: float
    label: tuple[float, float] = (0, 0)


@dataclass(frozen=True)
class Overview:
    """`rings` come largest first, so that a small one lies on top."""

    plane: str
    edges: str
    picture: str
    width: int
    height: int
    rings: list[Ring]


def overviews(examined: Examined) -> list[Overview]:
    scan, lungs, bounds = examined.scan.volume, examined.lungs, examined.scan.volume.grid.bounds_lps_mm
    grid = lungs.field.grid if lungs else Grid.covering(bounds, np.ptp(bounds, axis=0).max() / 150)
    density = scan.resample(grid, fill=AIR_HU).sub_(AIR_HU).clamp_(0, 1000)
    if lungs:
        density *= lungs.field.data.abs()
    made = []
    for plane in ("coronal", "axial"):
        axis, edges = PLANES[plane]
        picture = upright(density, axis).square().mean(dim=0).sqrt_()
        (height, width), rings = picture.shape, []
        for finding in sorted(examined.result.findings, key=lambda finding: -finding.diameter_mm):
            y, x = (np.delete(grid.kji_from_lps(finding.center_lps_mm), axis) + 0.5).round(1).tolist()
            radius = round((finding.diameter_mm / 2 + 5) / float(grid.spacing_kji_mm[0]), 1)
            rings.append(Ring(finding.number, (x, height - y if axis else y), radius))
        shown = as_picture(picture, 0, float(picture.max()) + 1)
        made.append(Overview(plane, edges, shown, width, height, _labelled(rings, width, height)))
    return made


def _labelled(rings: list[Ring], width: int, height: int) -> list[Ring]:
    """Each label takes the nearest place that is in the picture, on no ring and near no other label."""
    placed: list[Ring] = []
    margin = _LABEL_PIXELS / 2

    def is_free(place: tuple[float, float]) -> bool:
        return (
            margin <= place[0] <= width - margin
            and margin <= place[1] <= height - margin
            and all(math.dist(place, ring.center) >= ring.radius + margin - 0.2 for ring in rings)
            and all(math.dist(place, ring.label) >= _LABEL_PIXELS for ring in placed)
        )

    for ring in rings:
        (x, y), distances = ring.center, np.arange(ring.radius + margin, max(width, height), margin).tolist()
        places = (
            (round(x + far * dx, 1), round(y + far * dy, 1))
            for far, (dx, dy) in itertools.product(distances, _DIRECTIONS)
        )
        placed.append(replace(ring, label=next(filter(is_free, places), ring.center)))
    return placed
