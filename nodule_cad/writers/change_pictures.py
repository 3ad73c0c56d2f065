"""How the report shows change: a nodule then and now, and the curve of its volume."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

import numpy as np

from data_prep.geometry import Grid, as_point
from data_prep.volume import AIR_HU
from nodule_cad.clinical.examined import Examined
from nodule_cad.clinical.measure import slice_number
from nodule_cad.clinical.nodule import Seen
from nodule_cad.store.results import Finding, Plane, Sighting
from nodule_cad.writers.pictures import LUNG_WINDOW_HU, PIXELS, PLANES, as_picture, pixel_size_mm, upright

_CURVE_BOX = ((26, 120), (108, 16))  # The pixels of the first and the last day, and of no volume and the largest.


@dataclass(frozen=True)
class Look:
    """One slice. `calipers` is an SVG path, empty where there is no nodule. `edges` are its orientation labels."""

    caption: str
    picture: str
    calipers: str
    pixel_mm: float
    edges: str


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    seen: Sighting


def then_and_now(examined: Examined, finding: Finding) -> list[Look]:
    """At one scale. Empty unless it was compared with another scan."""
    if (then := examined.then.get(finding.track)) is None:
        return []
    is_there = any(finding is one for one in examined.result.findings)
    pixel_mm = pixel_size_mm(finding.long_axis_mm, then.finding.long_axis_mm if then.finding else 0)
    looks = [_look("Then", then, pixel_mm, finding.measurement_plane)]
    if examined.scan.volume.grid.contains(finding.center_lps_mm):
        now = Seen(examined.scan, finding.center_lps_mm, finding if is_there else None)
        looks.append(_look("Now", now, pixel_mm, finding.measurement_plane))
    return looks


def volume_curve(history: Sequence[Sighting]) -> list[Dot]:
    """Volumes start at 0, so that noise does not look like growth."""
    if len(history) < 2:
        return []
    days = [date.fromisoformat(str(seen.date)).toordinal() for seen in history]
    volumes = [seen.volume_mm3 for seen in history]
    xs, ys = np.interp(days, (days[0], days[-1]), _CURVE_BOX[0]), np.interp(volumes, (0, max(volumes)), _CURVE_BOX[1])
    return list(map(Dot, xs.round(1).tolist(), ys.round(1).tolist(), history))


def _look(when: str, seen: Seen, pixel_mm: float, default_plane: Plane) -> Look:
    """Render the section in which `seen.finding` was measured, or `default_plane` if there is no finding."""
    plane = seen.finding.measurement_plane if seen.finding else default_plane
    axis, edges = PLANES[plane]
    axes = list(filter(None, (seen.finding.long_axis_lps_mm, seen.finding.short_axis_lps_mm))) if seen.finding else []
    is_normal_kji = np.arange(3) == axis
    center = as_point(np.where(is_normal_kji[::-1], axes[0][0] if axes else seen.center_lps_mm, seen.center_lps_mm))
    grid = Grid.centered(np.where(is_normal_kji, 1, PIXELS), center, pixel_mm)
    calipers = ""
    for segment in axes:
        rows, columns = grid.kji_from_lps(segment)[:, ~is_normal_kji].T + 0.5
        rows = PIXELS - rows if axis else rows  # `upright` puts superior at the top.
        calipers += f"M{columns[0]:.1f},{rows[0]:.1f} {columns[1]:.1f},{rows[1]:.1f}"
    location = plane if axis else f"slice {slice_number(seen.scan, center)}"
    size = f", {seen.finding.size_mm:.1f} mm" if seen.finding else ""
    image = as_picture(upright(seen.scan.volume.resample(grid, fill=AIR_HU), axis)[0], *LUNG_WINDOW_HU)
    return Look(f"{when}: {seen.scan.study_date}, {location}{size}", image, calipers, pixel_mm, edges)
