"""Detecting opacified, consolidated or collapsed lung, in which nodules cannot be assessed.

The lung network includes some opacities in its mask and excludes others. The first test covers the included ones; the
others use only the shape of the aerated lung, so they do not depend on where the mask ends.
"""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage

from data_prep.geometry import bounding_box
from data_prep.lung_codes import LEFT, RIGHT
from nodule_cad.detection.lung_mask import Lungs

_SIDE_NAMES = {RIGHT: "right", LEFT: "left"}
_MAX_AERATED_HU, _MIN_OPACITY_HU, _MIN_BONE_HU, _MAX_AIR_HU = -300, -400, 150, -500
_MIN_OPACITY_ML = 30
_MIN_ENCLOSED_ML = 50  # The cardiac notch gives up to 22 ml.
_APEX_HEIGHT_MM, _MIN_APEX_RATIO = 60, 0.4  # Normal lungs measure 0.58 or more.
_MIN_VOLUME_RATIO = {RIGHT: 0.75, LEFT: 0.6}  # Relative to the other lung. Normal: 0.9 (right), 0.67 (left) or more.
_MAX_RIB_DISTANCE_MM, _MAX_DETACHED_FRACTION = 30, 0.25
_RIB_PITCH_MM, _MIN_LUNG_DEPTH_MM = 28, 20


def find_opacity_warnings(lungs: Lungs, *, is_fully_covered: bool) -> list[str]:
    """Return one warning for each lung with a region that is not aerated.

    Args:
        lungs: The lung mask and the scan's Hounsfield units.
        is_fully_covered: Whether both lungs are entirely inside the scan and the mask. The shape tests require it.
    """
    hu, spacing_mm = lungs.shape.hu, lungs.shape.step_mm
    aerated = {side: (lungs.coarse_codes == side) & (hu < _MAX_AERATED_HU) for side in _SIDE_NAMES}
    has_valid_shape = is_fully_covered and all(mask.any() for mask in aerated.values())
    warnings = []
    for side, side_name in _SIDE_NAMES.items():
        opacity_ml = _measure_largest_region_ml((lungs.coarse_codes == side) & (hu > _MIN_OPACITY_HU), spacing_mm)
        reasons = [f"a dense region of about {opacity_ml:.0f} ml"] if opacity_ml >= _MIN_OPACITY_ML else []
        if has_valid_shape:
            reasons += _find_shape_anomalies(hu, aerated, side, spacing_mm)
        if reasons:
            warnings.append(
                f"Part of the {side_name} lung is opacified, collapsed or resected, and could not be assessed for "
                f"nodules: {'; '.join(reasons)}. Check the images for consolidation, atelectasis, effusion or a mass."
            )
    return warnings


def _find_shape_anomalies(
    hu: np.ndarray, aerated: dict[int, np.ndarray], side: int, spacing_mm: float
) -> Iterator[str]:
    mask, other_mask = aerated[side], aerated[LEFT if side == RIGHT else RIGHT]
    top_index = bounding_box(mask | other_mask)[0].stop
    apex = slice(max(top_index - round(_APEX_HEIGHT_MM / spacing_mm), 0), top_index)
    if mask[apex].sum() < _MIN_APEX_RATIO * other_mask[apex].sum():
        yield f"its apex has {mask[apex].sum() / other_mask[apex].sum():.0%} of the other apex's aerated volume"
    if (volume_ratio := mask.sum() / other_mask.sum()) < _MIN_VOLUME_RATIO[side]:
        yield f"it has {volume_ratio:.0%} of the other lung's aerated volume"
    if _measure_detached_fraction(hu, mask, spacing_mm) > _MAX_DETACHED_FRACTION:
        yield f"over {_MAX_RIB_DISTANCE_MM} mm of fluid or tissue separates it from the posterior ribs"
    if (enclosed_ml := _measure_enclosed_tissue_ml(hu, mask, side, spacing_mm)) >= _MIN_ENCLOSED_ML:
        yield f"about {enclosed_ml:.0f} ml of tissue has aerated lung above and below it"


def _measure_largest_region_ml(mask: np.ndarray, spacing_mm: float) -> float:
    """Measure the largest connected component after a morphological opening, which removes vessels."""
    if not mask.any():
        return 0.0
    labels, _ = ndimage.label(ndimage.grey_opening(mask[bounding_box(mask, margin=1)], 3))
    return float(np.bincount(labels.ravel(), minlength=2)[1:].max() * spacing_mm**3 / 1000)


def _measure_enclosed_tissue_ml(hu: np.ndarray, aerated: np.ndarray, side: int, spacing_mm: float) -> float:
    """Measure soft tissue between aerated voxels along k. Only the lateral half counts, which excludes the hilum."""
    is_enclosed = np.maximum.accumulate(aerated) & np.maximum.accumulate(aerated[::-1])[::-1]
    cumulative_count = aerated.sum(axis=(0, 1)).cumsum()
    is_right_half = cumulative_count < cumulative_count[-1] / 2
    is_lateral = is_right_half if side == RIGHT else ~is_right_half
    return _measure_largest_region_ml(is_enclosed & is_lateral & (hu > _MAX_AERATED_HU), spacing_mm)


def _measure_detached_fraction(hu: np.ndarray, aerated: np.ndarray, spacing_mm: float) -> float:
    """Measure the fraction of the lung's posterior surface that is over `_MAX_RIB_DISTANCE_MM` from the bone behind it.

    A ray that leaves the body before it reaches bone does not count as detached.
    """
    k, i = np.nonzero(aerated.sum(axis=1) * spacing_mm >= _MIN_LUNG_DEPTH_MM)
    if not len(k):
        return 0.0
    is_bone = ndimage.maximum_filter1d(hu > _MIN_BONE_HU, round(_RIB_PITCH_MM / spacing_mm), axis=0)[k, :, i]
    surface_j = hu.shape[1] - 1 - aerated[k, ::-1, i].argmax(axis=1)
    distance_mm = (np.arange(hu.shape[1]) - surface_j[:, None]) * spacing_mm
    is_ray_end = (is_bone & (distance_mm >= 0)) | ((hu[k, :, i] < _MAX_AIR_HU) & (distance_mm > 2 * spacing_mm))
    end_index = np.arange(len(k)), is_ray_end.argmax(axis=1)
    return float(np.mean(is_bone[end_index] & (distance_mm[end_index] > _MAX_RIB_DISTANCE_MM)))
