"""Solid, part-solid or ground glass, from the values inside an outline."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage

from data_prep.geometry import Grid
from data_prep.volume import Volume
from nodule_cad.clinical.axes import PLANE_AXES, Axis, measure_axes
from nodule_cad.clinical.lung_rads import ORDER, Observation, lung_rads
from nodule_cad.clinical.outline import Outline
from nodule_cad.clinical.partial_volume import SliceGeometry
from nodule_cad.store.results import Plane, Texture, mean_size_mm, to_tenths

SOLID_HU = -300
_SMALLEST_SOLID_PART_MM = 2.5
_MAX_GROUND_GLASS_HU = -450
_FLATNESS_PER_MM, _MAX_FLATNESS = 0.2, 0.3
_DENSITY_FEATURES = ("lightest", "median", "densest")  # In units of 1000 HU.


class Contents(NamedTuple):
    texture: Texture
    solid_mm: float
    solid_plane: Plane = "axial"


class DensitySample(NamedTuple):
    """The Hounsfield units on an outline's fine grid, the density of the lung around it, and its `stretch`."""

    hu: np.ndarray
    lung_hu: float
    stretch: float

    @classmethod
    def from_outline(cls, outline: Outline, scan: Volume, slices: SliceGeometry) -> "DensitySample":
        hu, outside = scan.resample(outline.fine.grid).cpu().numpy(), ~outline.fine.numpy()
        lung_hu = float(np.quantile(hu[outside] if outside.any() else hu, 0.25))
        return cls(hu, lung_hu, slices.estimate_stretch(outline.fine, hu, lung_hu))


def classify_texture(
    outline: Outline,
    features: Mapping[str, float],
    sample: DensitySample,
    slices: SliceGeometry,
    size_mm: float,
    plane: Plane,
) -> Contents:
    """Classify the nodule as measured and with partial volume corrected, and return the class of higher category."""
    rule, solid = outline.calibration.subsolid, Contents("solid", size_mm, plane)
    if rule.value(features) <= 0:
        return solid
    if slices.excess_mm and rule.value(_correct_features(features, sample, slices)) <= 0:
        uncorrected = _classify_subsolid(outline.fine, sample.hu, sample.hu, slices, size_mm)
        return max(solid, uncorrected, key=lambda contents: _rank_category(contents, size_mm))
    restored_hu = slices.restore_density(
        sample.hu, outline.fine.grid, _estimate_ground_glass_hu(outline.fine, sample.hu, slices)
    )
    return _classify_subsolid(outline.fine, sample.hu, restored_hu, slices, size_mm)


def _correct_features(features: Mapping[str, float], sample: DensitySample, slices: SliceGeometry) -> dict[str, float]:
    """Undo the loss of contrast and the halo, allowing for a nodule that is flatter than its short axis."""
    gain = sample.stretch * (1 + min(_FLATNESS_PER_MM * slices.excess_mm, _MAX_FLATNESS))
    lung_density = sample.lung_hu / 1000
    densities = {name: lung_density + max(features[name] - lung_density, 0) * gain for name in _DENSITY_FEATURES}
    return {**features, **densities, "near_haze": features["near_haze"] / gain}


def _classify_subsolid(
    mask: Volume, hu: np.ndarray, restored_hu: np.ndarray, slices: SliceGeometry, size_mm: float
) -> Contents:
    """Measure the solid part. `restored_hu` is valid only within the slice plane, so `hu` gives the other planes."""
    sizes_mm: dict[Plane, float] = dict.fromkeys(PLANE_AXES, 0.0)
    if core := _segment_solid_part(mask.numpy() & (hu > SOLID_HU), mask.grid):
        stretch = slices.estimate_stretch(core, hu, _estimate_ground_glass_hu(mask, hu, slices))
        sizes_mm = {plane: _compute_size_mm(axes) for plane, axes in slices.measure_planes(core, stretch).items()}
    if restored_hu is not hu and (core := _segment_solid_part(mask.numpy() & (restored_hu > SOLID_HU), mask.grid)):
        restored_mm = _compute_size_mm(measure_axes(core, slices.plane)) + slices.axis_loss_mm
        gain_mm = max(restored_mm - sizes_mm[slices.plane], 0)  # The other planes share one of its two axes.
        sizes_mm = {
            name: to_tenths(size + gain_mm / (1 if name == slices.plane else 2)) for name, size in sizes_mm.items()
        }
    plane = slices.select_plane(sizes_mm)
    if sizes_mm[plane] < _SMALLEST_SOLID_PART_MM:
        return Contents("ground-glass", 0.0)
    return Contents("part-solid", min(sizes_mm[plane], size_mm), plane)


def _segment_solid_part(is_dense: np.ndarray, grid: Grid) -> Volume | None:
    """Return the largest connected component after an opening, which removes the vessels in ground glass."""
    labels, count = ndimage.label(ndimage.grey_opening(is_dense, 2 * round(0.75 / grid.spacing_kji_mm[0]) + 1))
    return Volume(torch.from_numpy(labels == np.bincount(labels.ravel())[1:].argmax() + 1), grid) if count else None


def _estimate_ground_glass_hu(mask: Volume, hu: np.ndarray, slices: SliceGeometry) -> float:
    """Take the median of the maximum intensity projection, which partial volume lowers less than the voxels."""
    projection = np.where(mask.numpy(), hu, -np.inf).max(axis=slices.axis)
    return min(float(np.median(projection[np.isfinite(projection)])), _MAX_GROUND_GLASS_HU)


def _compute_size_mm(axes: tuple[Axis, Axis]) -> float:
    return mean_size_mm(axes[0].length_mm, axes[1].length_mm)


def _rank_category(contents: Contents, size_mm: float) -> int:
    return ORDER.index(lung_rads([Observation(0, contents.texture, size_mm, contents.solid_mm)]).name)
