"""The long and the short axis of a mask in the axial, coronal or sagittal plane."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from data_prep.geometry import as_point
from data_prep.volume import Volume
from nodule_cad.store.results import Plane, Segment

# For each plane, the array axes of an axial grid as (normal, row, column).
PLANE_AXES: dict[Plane, tuple[int, int, int]] = {"axial": (0, 1, 2), "coronal": (1, 0, 2), "sagittal": (2, 0, 1)}
_ANGLES = np.linspace(0, np.pi, 90, endpoint=False)
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)])


class Axis(NamedTuple):
    length_mm: float
    middle_lps_mm: np.ndarray
    direction_lps: np.ndarray

    def ends(self, length_mm: float) -> Segment:
        """Of a line of that length along it, about its middle."""
        first, last = (self.middle_lps_mm + sign * length_mm / 2 * self.direction_lps for sign in (-1, 1))
        return as_point(first.round(3)), as_point(last.round(3))


def measure_axes(mask: Volume, plane: Plane = "axial") -> tuple[Axis, Axis]:
    """Measure the longest diameter in any section parallel to `plane`, and the width perpendicular to it.

    `mask` must be on an axial grid. Its voxels may be anisotropic.
    """
    order = list(PLANE_AXES[plane])
    sections, spacing_mm = mask.numpy().transpose(order), mask.grid.spacing_kji_mm[order[1:]]
    areas = sections.sum(axis=(1, 2))
    rims_mm = {index: _rim(sections[index]) * spacing_mm for index in np.flatnonzero(areas > 0.6 * areas.max())}
    section_index = max(rims_mm, key=lambda index: _widths(rims_mm[index])[:2])
    rim_mm, to_kji = rims_mm[section_index], np.argsort(order)
    long_mm, short_mm, long_angle = _widths(rim_mm)

    def make_axis(length_mm: float, angle_index: int) -> Axis:
        direction = _DIRECTIONS[:, angle_index % len(_ANGLES)]
        projections = rim_mm @ direction
        middle = (rim_mm[projections.argmin()] + rim_mm[projections.argmax()]) / 2 / spacing_mm
        middle_lps_mm = mask.grid.lps_from_kji(np.array([section_index, *middle])[to_kji])
        return Axis(length_mm, middle_lps_mm, np.array([0, *direction])[to_kji][::-1])

    return make_axis(long_mm, long_angle), make_axis(short_mm, long_angle + len(_ANGLES) // 2)


def axial_axes_mm(mask: Volume) -> tuple[float, float]:
    long, short = measure_axes(mask)
    return long.length_mm, short.length_mm


def _rim(plane: np.ndarray) -> np.ndarray:
    """The first and the last pixel of each row, as (row, column)."""
    rows = np.flatnonzero(plane.any(axis=1))
    ends = np.concatenate([plane[rows].argmax(axis=1), plane.shape[1] - 1 - plane[rows, ::-1].argmax(axis=1)])
    return np.column_stack([np.tile(rows, 2), ends])


def _widths(points: np.ndarray) -> tuple[float, float, int]:
    """The greatest width, the one at right angles to it, and the index of the first one's angle."""
    widths = np.ptp(points @ _DIRECTIONS, axis=0).round(9)
    longest = int(widths.argmax())
    return float(widths[longest]), float(widths[(longest + len(_ANGLES) // 2) % len(_ANGLES)]), longest
