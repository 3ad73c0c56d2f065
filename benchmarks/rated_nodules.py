"""Nodules as the pipeline outlines them, beside what LIDC's radiologists made of them, and ellipsoids of known size."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from development_data import Development

from data_prep.annotations.tables import Sphere
from data_prep.geometry import Grid
from data_prep.phantom import paint_ellipsoid
from data_prep.reading.scan import Scan
from data_prep.volume import Volume
from nodule_cad import Detector
from nodule_cad.clinical.cues import cues_of
from nodule_cad.clinical.nodule import Nodule

SPICULATED_FROM = 3
SUBSOLID_UP_TO, SOLID_FROM = 3, 4.5  # LIDC's median texture. What lies between is left out.


@dataclass(frozen=True)
class Rated:
    """`means` are over the readers."""

    scan: Scan
    sphere: Sphere
    nodule: Nodule
    means: dict[str, float]

    @cached_property
    def cues(self) -> dict[str, float]:
        return cues_of(self.nodule.outline, self.scan.volume)

    @property
    def is_subsolid(self) -> bool | None:
        texture = self.sphere.texture
        return None if texture is None or SUBSOLID_UP_TO < texture < SOLID_FROM else texture <= SUBSOLID_UP_TO


def lenient_detector(bundles) -> Detector:
    return Detector(search_region="whole", bundles=bundles, threshold=0.01)


def rated_crops(data: Development, split: str, detector: Detector) -> Iterator[Rated]:
    """Those that have readers' ratings, and whose nodule the pipeline marks."""
    for scan, sphere, _ in (crop for crop in data.crops(split) if crop[0].id in data.readers):
        nodules = detector.examine(scan).nodules
        hits = [n for n in nodules if math.dist(n.finding.center_lps_mm, sphere.center_lps_mm) < sphere.diameter_mm / 2]
        if hits:
            names = ("long_axis_mm", "short_axis_mm", "spiculation")
            means = {name: float(np.mean([row.number(name) for row in data.readers[scan.id]])) for name in names}
            yield Rated(scan, sphere, hits[0], means)


def ellipsoids(detector: Detector, count: int, seed: int) -> Iterator[Rated]:
    """Solid, with axes of 5 to 30 mm, on 1 mm slices."""
    rng, grid = np.random.default_rng(seed), Grid.centered((64, 90, 90), (0, 0, 0), (1, 0.7, 0.7))
    for _ in range(count):
        axes = (5 * 6 ** rng.random() * np.exp(rng.uniform(-0.2, 0.2, 3))).clip(5, 30)
        hu = torch.full(grid.shape, -850.0)
        paint_ellipsoid(hu, grid, center := rng.uniform(-0.5, 0.5, 3), axes, 40)
        scan = Scan("ellipsoid", Volume((hu + torch.from_numpy(rng.normal(0, 20, grid.shape))).short(), grid), 1.0)
        means = {"long_axis_mm": axes[:2].max(), "short_axis_mm": axes[:2].min(), "spiculation": 1.0}
        yield Rated(scan, Sphere(tuple(center), np.cbrt(axes.prod()), 5), detector.examine(scan).nodules[0], means)
