"""Evidence from voxel values alone, for lesions that the networks miss: presence at a position, and segmentation."""

from __future__ import annotations

import itertools
import math
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy import ndimage

from data_prep.geometry import Grid, Point, as_point, equivalent_diameter_mm
from data_prep.reading.scan import Scan
from data_prep.volume import Volume
from nodule_cad.clinical.partial_volume import SliceGeometry
from nodule_cad.store.results import Candidate

SAME_CONTRAST_RATIO = 1.25  # Ground glass that turns solid about doubles its contrast.
PRESENT_FRACTION = 0.6  # From this `retained_fraction`, the position holds a comparable lesion.
_ABSENT_FRACTION = 0.35
_MIN_CONTRAST_HU, _PARENCHYMA_RANGE_HU, _SOFT_TISSUE_HU = 60, 150, 60
_MARGIN_MM, _MAX_SHIFT_MM = 8.0, 3.0
_REMNANT_CONTRAST_FRACTION, _REMNANT_RADIUS_MM = 0.4, 2.0
_MAX_GAIN_FRACTION, _MAX_PEAK_FRACTION = 0.4, 0.5
_SLICE_MARGIN_MM = 1.0  # A lesion must exceed the slice interval by this to intersect a slice at any phase.

DensityChange = Literal["same", "lower", "higher"]


class Presence(NamedTuple):
    """What another scan shows at a lesion's registered position.

    Attributes:
        position_lps_mm: The position after local refinement.
        retained_fraction: The density above the lung in the lesion's core, as a fraction of the lesion's own.
        is_absent: Whether the position shows aerated lung, with no remnant and no unexplained tissue beside it.
    """

    position_lps_mm: Point
    retained_fraction: float
    is_absent: bool


def assess_presence(lesion: Candidate, scan: Scan, other_scan: Scan, position_lps_mm: Point) -> Presence:
    """Compare `lesion` of `scan` with `position_lps_mm` of `other_scan`.

    A lesion that has no contrast in its own scan is neither retained nor absent. Nor is it absent if it could lie
    between two thick slices of `other_scan`, which may have gaps.
    """
    radius_mm, slice_mm = max(lesion.diameter_mm / 2, 2.0), max(scan.slice_mm, other_scan.slice_mm)
    spacing_mm = max(1.0, radius_mm / 8)
    edge_length, max_shift = 2 * round((radius_mm + _MARGIN_MM) / spacing_mm) + 1, math.ceil(_MAX_SHIFT_MM / spacing_mm)
    grid = Grid.centered(edge_length, lesion.center_lps_mm, spacing_mm)
    search_grid = Grid.centered(edge_length + 2 * max_shift, position_lps_mm, spacing_mm)
    distance_mm = np.linalg.norm(grid.points_lps_mm() - lesion.center_lps_mm, axis=-1)
    core, surroundings = distance_mm <= 0.8 * radius_mm, distance_mm > radius_mm + 2
    fixed_hu, search_hu = _sample_blurred(scan, grid, slice_mm), _sample_blurred(other_scan, search_grid, slice_mm)
    box = _find_best_box(fixed_hu, search_hu, surroundings)
    refined_lps_mm = as_point(search_grid.crop(box).bounds_lps_mm.mean(axis=0).round(2))

    fixed_hu = np.minimum(fixed_hu, _SOFT_TISSUE_HU)
    lung_hu = _estimate_lung_hu(fixed_hu[surroundings])
    fixed = (fixed_hu - lung_hu).clip(0)
    if (contrast_hu := float(np.quantile(fixed[core], 0.75))) < _MIN_CONTRAST_HU:
        return Presence(refined_lps_mm, 0.0, is_absent=False)
    # A denser background may be another breath-hold, but it may also hide the lesion.
    moving_hu = np.minimum(search_hu[box], _SOFT_TISSUE_HU)
    moving = moving_hu - min(_estimate_lung_hu(moving_hu[surroundings]), lung_hu + contrast_hu / 4)
    retained_fraction = float((fixed * moving)[core].sum() / (fixed * fixed)[core].sum())
    # A lesion that moved, or a cavity whose wall moved outwards, leaves its core empty and adds tissue nearby.
    gain = (moving - ndimage.maximum_filter(fixed, 5) - contrast_hu / 4).clip(0)
    has_gain = gain.sum() > _MAX_GAIN_FRACTION * fixed[distance_mm <= radius_mm].sum()
    # A lesion that shrank leaves a peak near its centre. One that is misregistered leaves a blob beside it.
    centre = distance_mm <= max(0.4 * radius_mm, 1.8)
    has_peak = moving[centre].max() > _MAX_PEAK_FRACTION * fixed[core].max()
    dense = moving > max(_REMNANT_CONTRAST_FRACTION * contrast_hu, _MIN_CONTRAST_HU)
    has_blob = _has_enclosed_blob(dense, distance_mm <= radius_mm + _MAX_SHIFT_MM, spacing_mm)
    slices = SliceGeometry.from_scan(other_scan)
    is_too_small = slices.excess_mm > 0 and lesion.diameter_mm < slices.thickness_mm + _SLICE_MARGIN_MM
    is_absent = retained_fraction < _ABSENT_FRACTION and not (has_gain or has_peak or has_blob or is_too_small)
    return Presence(refined_lps_mm, retained_fraction, is_absent)


def segment_by_density(volume: Volume, center_lps_mm: Point, diameter_mm: float) -> Volume | None:
    """Segment the opacity at `center_lps_mm` at half of its contrast with the lung, without thin vessels.

    Returns:
        Each voxel's occupancy on an axial grid. None if there is no opacity, or if lung does not enclose it within
        twice `diameter_mm` of the centre, as for a lesion that is broadly attached to the pleura or the hilum.
    """
    for radius_mm in (diameter_mm + 3, 2 * diameter_mm + 6):
        spacing_mm = max(0.7, radius_mm / 28)
        grid = Grid.centered(2 * round(radius_mm / spacing_mm) + 1, center_lps_mm, spacing_mm)
        hu = ndimage.gaussian_filter(volume.resample(grid).cpu().numpy(), 0.8 / spacing_mm)
        core = np.linalg.norm(grid.points_lps_mm() - center_lps_mm, axis=-1) <= max(diameter_mm / 4, 1.5)
        lung_hu = _estimate_lung_hu(hu)
        if (contrast_hu := min(float(np.median(hu[core])), _SOFT_TISSUE_HU) - lung_hu) < _MIN_CONTRAST_HU:
            continue
        occupancy = ((hu - lung_hu) / contrast_hu).clip(0, 1).astype(np.float32)
        opening_radius_mm = float(np.clip(diameter_mm / 5, 1.5, 4))
        labels, _ = ndimage.label(_open_mask(occupancy > 0.5, opening_radius_mm / spacing_mm))
        component = labels == np.bincount(labels[core], minlength=2)[1:].argmax() + 1
        if component[core].mean() >= 0.5 and not _touches_border(component):
            return Volume(torch.from_numpy(occupancy * ndimage.binary_dilation(component, iterations=2)), grid)
    return None


def measure_by_density(scan: Scan, lesion: Candidate) -> float | None:
    """Return the equivalent diameter in mm of `segment_by_density`'s result, or None if there is none."""
    if (occupancy := segment_by_density(scan.volume, lesion.center_lps_mm, lesion.diameter_mm)) is None:
        return None
    return equivalent_diameter_mm(int((occupancy.data > 0.5).sum()) * occupancy.grid.voxel_mm3)


def compare_density(later: Candidate, scan: Scan, earlier: Candidate, prior: Scan) -> DensityChange:
    """Compare the contrast of `later` in `scan` with that of `earlier` in `prior`. Within 25% it is the same."""
    slice_mm, diameter_mm = max(scan.slice_mm, prior.slice_mm), min(later.diameter_mm, earlier.diameter_mm)
    now = _compute_contrast_hu(scan, later.center_lps_mm, diameter_mm, slice_mm)
    before = _compute_contrast_hu(prior, earlier.center_lps_mm, diameter_mm, slice_mm)
    if (now >= SAME_CONTRAST_RATIO * before).any():
        return "higher"
    return "lower" if (before >= SAME_CONTRAST_RATIO * now).any() else "same"


def _compute_contrast_hu(scan: Scan, center_lps_mm: Point, diameter_mm: float, slice_mm: float) -> np.ndarray:
    """Return the median and the maximum of a sphere, relative to the lung around it."""
    spacing_mm = max(0.5, diameter_mm / 40)
    grid = Grid.centered(round((diameter_mm + 4 * slice_mm + 4) / spacing_mm) | 1, center_lps_mm, spacing_mm)
    hu = _sample_blurred(scan, grid, slice_mm)
    inside = np.linalg.norm(grid.points_lps_mm() - center_lps_mm, axis=-1) <= diameter_mm / 2
    return np.quantile(hu[inside], (0.5, 1)) - np.quantile(hu[~inside], 0.25)


def _sample_blurred(scan: Scan, grid: Grid, slice_mm: float) -> np.ndarray:
    """Resample `scan` and blur it to a little over `slice_mm`, so that slice thickness and kernel matter little."""
    # Averaging into slices and interpolating between them blurs with a sigma of half their thickness.
    sigma_mm = np.array([math.sqrt(2 * slice_mm**2 - scan.slice_mm**2) / 2, 0.8, 0.8])
    return ndimage.gaussian_filter(scan.volume.resample(grid).cpu().numpy(), sigma_mm / grid.spacing_kji_mm)


def _find_best_box(fixed_hu: np.ndarray, search_hu: np.ndarray, mask: np.ndarray) -> tuple[slice, ...]:
    """Return the box of `search_hu` that best matches `fixed_hu` within `mask`, preferring the central one."""
    edge_length, max_shift = len(fixed_hu), (len(search_hu) - len(fixed_hu)) // 2
    fixed, search = np.minimum(fixed_hu[mask], _SOFT_TISSUE_HU), np.minimum(search_hu, _SOFT_TISSUE_HU)

    def get_box(shift: tuple[int, ...]) -> tuple[slice, ...]:
        return tuple(slice(max_shift + offset, max_shift + offset + edge_length) for offset in shift)

    def compute_cost(shift: tuple[int, ...]) -> float:
        return float((search[get_box(shift)][mask] - fixed).var()) * (1 + 0.05 * math.hypot(*shift))

    return get_box(min(itertools.product(range(-max_shift, max_shift + 1), repeat=3), key=compute_cost))


def _estimate_lung_hu(hu: np.ndarray) -> float:
    """Return the median of the least dense tissue, which excludes vessels and the chest wall."""
    return float(np.median(hu[hu <= np.quantile(hu, 0.1) + _PARENCHYMA_RANGE_HU]))


def _has_enclosed_blob(dense: np.ndarray, region: np.ndarray, spacing_mm: float) -> bool:
    """Return whether `region` overlaps a dense component that is thicker than a small vessel and enclosed by lung."""
    labels, _ = ndimage.label(_open_mask(dense, _REMNANT_RADIUS_MM / spacing_mm))
    return any(not _touches_border(labels == label) for label in np.unique(labels[region]) if label)


def _open_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    """Apply a morphological opening with a ball of `radius` voxels. The mask is taken to continue beyond its border."""
    eroded = ndimage.distance_transform_edt(mask) > radius
    return ndimage.distance_transform_edt(~eroded) <= radius if eroded.any() else eroded


def _touches_border(mask: np.ndarray) -> bool:
    return bool(mask.sum() > mask[1:-1, 1:-1, 1:-1].sum())
