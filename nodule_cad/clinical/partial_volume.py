"""Correcting measurements for partial-volume averaging in thick slices.

A thick slice stretches a nodule along the slice axis and lowers its contrast by the same factor, so the integral of the
contrast along that axis is preserved. The outline calibration was fitted to slices of up to `THIN_SLICE_MM`, and those
get no correction.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from data_prep.geometry import Grid, bounding_box
from data_prep.reading.scan import Scan
from data_prep.volume import Volume
from nodule_cad.clinical.axes import PLANE_AXES, Axis, measure_axes
from nodule_cad.store.results import Plane

THIN_SLICE_MM = 2.5
_SOFT_TISSUE_HU = 40
_MAX_STRETCH_PER_MM = 2  # A nodule that straddles two slices appears in the whole of both.
_AXIS_LOSS_PER_MM, _MAX_AXIS_LOSS_MM = 0.2, 0.4  # Measured on spheres at the worst slice phase.
_PLANE_MARGIN_PER_MM, _PLANE_MARGIN_RANGE_MM = 0.6, (1.0, 1.5)
_STAIR_STEP_FRACTION_PER_MM = 0.05  # Stair-step artifacts lengthen the diagonals of a large nodule.
_REFERENCE_WINDOW_MM = 4


@dataclass(frozen=True)
class SliceGeometry:
    """`axis` is the array axis of an axial grid that is closest to the normal of the scan's slices."""

    thickness_mm: float
    axis: int = 0

    @classmethod
    def from_scan(cls, scan: Scan) -> SliceGeometry:
        grid = scan.volume.grid
        step_lps_mm = grid.kji_to_lps[:3, 0 if scan.dicom else grid.spacing_kji_mm.argmax()]
        is_thick = round(scan.slice_mm, 1) > THIN_SLICE_MM
        return cls(scan.slice_mm, int(np.abs(step_lps_mm[::-1]).argmax()) if is_thick else 0)

    @property
    def plane(self) -> Plane:
        return list(PLANE_AXES)[self.axis]

    @property
    def excess_mm(self) -> float:
        """The thickness beyond `THIN_SLICE_MM`."""
        return max(round(self.thickness_mm, 1) - THIN_SLICE_MM, 0.0)

    @property
    def axis_loss_mm(self) -> float:
        """How much an in-plane axis is underestimated, since a slice averages over a nodule's narrower sections."""
        return min(_AXIS_LOSS_PER_MM * self.excess_mm, _MAX_AXIS_LOSS_MM)

    def estimate_stretch(self, mask: Volume, hu: np.ndarray, background_hu: float) -> float:
        """Estimate the ratio of the mask's extent along the slice axis to the true extent. It is at least 1.

        The true extent is taken to be the largest of: the extent less the maximum blur, the in-plane short axis, and
        the length of soft tissue that the integral of the contrast amounts to.

        Args:
            mask: The region, on an axial grid.
            hu: Hounsfield units on the same grid.
            background_hu: The density around the region.
        """
        if not self.excess_mm:
            return 1.0
        values, spacing_mm = mask.numpy(), float(mask.grid.spacing_kji_mm[self.axis])
        axis_slice = bounding_box(values)[self.axis]
        extent_mm = (axis_slice.stop - axis_slice.start) * spacing_mm
        window = ndimage.maximum_filter1d(values, round(self.thickness_mm / spacing_mm) | 1, axis=self.axis)
        contrast_hu = (hu.clip(max=_SOFT_TISSUE_HU) - background_hu).clip(0) * window
        tissue_mm = contrast_hu.sum(axis=self.axis).max() * spacing_mm / max(_SOFT_TISSUE_HU - background_hu, 1)
        short_axis_mm = measure_axes(mask, self.plane)[1].length_mm
        true_extent_mm = max(extent_mm - _MAX_STRETCH_PER_MM * self.excess_mm, short_axis_mm, tissue_mm, spacing_mm)
        return float(max(extent_mm / true_extent_mm, 1))

    def measure_planes(self, mask: Volume, stretch: float) -> dict[Plane, tuple[Axis, Axis]]:
        """Measure the axes in each plane, after compressing the mask by `stretch` along the slice axis."""
        scale_kji = np.where(np.arange(3) == self.axis, 1 / stretch, 1)
        center_kji = np.array([(part.start + part.stop - 1) / 2 for part in bounding_box(mask.numpy())])
        origin_lps_mm = mask.grid.lps_from_kji(center_kji * (1 - scale_kji))
        compressed = Volume(mask.data, Grid.axial(mask.grid.shape, origin_lps_mm, mask.grid.spacing_kji_mm * scale_kji))
        return {plane: measure_axes(compressed, plane) for plane in PLANE_AXES}

    def select_plane(self, sizes_mm: Mapping[Plane, float]) -> Plane:
        """Select the plane of the largest size if it exceeds the in-plane size by more than the residual blur."""
        margin_mm = np.clip(_PLANE_MARGIN_PER_MM * self.thickness_mm, *_PLANE_MARGIN_RANGE_MM)
        margin_mm = max(margin_mm, self.excess_mm * min(_STAIR_STEP_FRACTION_PER_MM * sizes_mm[self.plane], 1))
        largest = max(sizes_mm, key=sizes_mm.__getitem__)
        return largest if round(sizes_mm[largest] - sizes_mm[self.plane], 6) > margin_mm else self.plane

    def restore_density(self, hu: np.ndarray, grid: Grid, background_hu: float) -> np.ndarray:
        """Concentrate the contrast of two adjacent slices into `_REFERENCE_WINDOW_MM`, for any slice phase."""
        if not self.excess_mm:
            return hu
        window_mm = 2 * self.thickness_mm
        window_size = round(window_mm / grid.spacing_kji_mm[self.axis]) | 1
        mean_contrast_hu = ndimage.uniform_filter1d((hu - background_hu).clip(0), window_size, axis=self.axis)
        return np.maximum(hu, background_hu + mean_contrast_hu * window_mm / _REFERENCE_WINDOW_MM)
