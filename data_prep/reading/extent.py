"""How a series is cut and how much it spans, from its headers alone."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from data_prep.geometry import Grid

_AXIAL_COSINE = 0.85  # A gantry tilts by up to 30 degrees.


@dataclass(frozen=True, kw_only=True)
class Extent:
    """`length_mm` is from head to foot, and `width_mm` from right to left."""

    is_axial: bool
    slice_mm: float
    length_mm: float
    width_mm: float

    @classmethod
    def of(cls, grid: Grid, normal_lps: np.ndarray, slice_mm: float) -> Extent:
        width, _, length = np.ptp(grid.bounds_lps_mm, axis=0).round(1).tolist()
        is_axial = bool(abs(normal_lps[2]) > _AXIAL_COSINE)
        return cls(is_axial=is_axial, slice_mm=round(slice_mm, 2), length_mm=length, width_mm=width)

    @classmethod
    def of_volume(cls, grid: Grid) -> Extent:
        """A volume file does not say how it was cut. Its slices are taken to lie along its longest step."""
        spacing = grid.spacing_kji_mm
        directions = (grid.kji_to_lps[:3, :3] / spacing).T
        coarsest = directions[spacing > 0.99 * spacing.max()]
        return cls.of(grid, coarsest[np.abs(coarsest[:, 2]).argmax()], float(spacing.max()))
