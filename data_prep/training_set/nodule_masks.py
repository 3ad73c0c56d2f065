"""Soft nodule masks for training."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage, optimize

from data_prep.annotations.tables import Sphere
from data_prep.geometry import Grid, cube_bounds, sphere_volume_mm3
from data_prep.volume import Volume


def paint_nodules(
    out: np.ndarray, grid: Grid, nodules: Sequence[Sphere], outlines: Sequence[Volume], drawn: Volume | None = None
) -> list[bool]:
    """Paint each nodule as 0 to 255 on a 1 mm grid. Returns whether each had an outline, and is no mere sphere.

    `drawn` is the share of readers who outlined each voxel, and is painted as it is. Other `outlines` are often too
    wide, so each is moved along its normal until it has the nodule's stated volume.
    """
    outlined = []
    for nodule in nodules:
        box = grid.box_around(cube_bounds(nodule.center_lps_mm, nodule.diameter_mm * 1.25 + 3))
        local = grid.crop(box)
        depth = nodule.diameter_mm / 2 - np.linalg.norm(local.points_lps_mm() - nodule.center_lps_mm, axis=-1)
        share = _as_drawn(depth > 0, local, drawn) if drawn else None
        if share is None and (shape := _outline_at(depth > 0, local, outlines)) is not None:
            share = _soft(_depth_with_volume(shape, sphere_volume_mm3(nodule.diameter_mm)))
        outlined.append(share is not None)
        out[box] = np.maximum(out[box], np.rint((_soft(depth) if share is None else share) * 255))
    return outlined


def _as_drawn(sphere: np.ndarray, grid: Grid, drawn: Volume) -> np.ndarray | None:
    """All that any reader joined to the nodule, if their consensus matches the sphere."""
    consensus = _outline_at(sphere, grid, [drawn])
    if consensus is None:
        return None
    share = drawn.resample(grid, fill=0).numpy()
    return share * ndimage.binary_propagation(consensus, np.ones((3, 3, 3)), mask=share > 0)


def _soft(depth_mm: np.ndarray) -> np.ndarray:
    return np.clip(depth_mm + 0.5, 0, 1)


def _outline_at(sphere: np.ndarray, grid: Grid, outlines: Sequence[Volume]) -> np.ndarray | None:
    """The connected outline that best matches the sphere, if any does."""
    best, best_dice = None, 0.2
    for outline in outlines:
        labels, count = ndimage.label(outline.resample(grid, fill=0).cpu().numpy() >= 0.5, np.ones((3, 3, 3)))
        for shape in (labels == label for label in range(1, count + 1)):
            dice = 2 * (shape & sphere).sum() / (shape.sum() + sphere.sum())
            if dice > best_dice:
                best, best_dice = shape, dice
    return best


def _depth_with_volume(shape: np.ndarray, volume_mm3: float) -> np.ndarray:
    inside, outside = ndimage.distance_transform_edt(shape), ndimage.distance_transform_edt(~shape)
    depth = ndimage.gaussian_filter(np.where(shape, inside - 0.5, 0.5 - outside), 0.6)
    shift = optimize.minimize_scalar(
        lambda shift: abs(_soft(depth + shift).sum() - volume_mm3), bounds=(-4, 4), method="bounded"
    ).x
    return depth + shift
