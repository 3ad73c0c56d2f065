"""The slices of the review page. It lays them out in millimetres, as seen from the feet, the front and the left."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import ndimage

from data_prep.geometry import Grid, Point, as_point
from data_prep.reading.scan import Scan
from data_prep.volume import AIR_HU
from nodule_cad.clinical.measure import slice_number
from nodule_cad.clinical.nodule import Nodule
from nodule_cad.store.results import Candidate, Finding
from nodule_cad.writers.pictures import LUNG_WINDOW_HU, PLANES, as_picture, outline_path, upright

WINDOWS_HU = {"lung": LUNG_WINDOW_HU, "soft": (-160, 240)}
SLAB_MM = 10
_OUTLINE_STEP_MM = 0.25
_MOST_PIXELS = 768
_MIP_TOLERANCE_HU = 100


def display_grid(scan: Scan) -> Grid:
    """An axial grid with the scan's own steps, so that a slice of it is one of the scan's wherever that can be."""
    grid = scan.volume.grid
    nearest_axes = np.abs(grid.kji_to_lps[:3, :3] / grid.spacing_kji_mm).argmax(axis=1)
    steps_mm = grid.spacing_kji_mm[nearest_axes][::-1]
    steps_mm[1:] = np.maximum(steps_mm[1:], np.ptp(grid.bounds_lps_mm, axis=0)[1::-1] / _MOST_PIXELS)
    return Grid.covering(grid.bounds_lps_mm, steps_mm).snapped_to(grid)


def slice_at(scan: Scan, display: Grid, plane: str, at: Point, window: str, slab: bool, there: Point) -> dict[str, Any]:
    """The plane of `display` through `at`, showing `scan` with its place `there` at `at`."""
    axis = PLANES[plane][0]
    count = _count_slab_slices(display, axis) if slab else 1
    grid = _through(display, axis, at, count)
    moved = Grid.axial(grid.shape, grid.lps_from_kji([0, 0, 0]) + np.subtract(there, at), grid.spacing_kji_mm)
    hu = upright(scan.volume.resample(moved, fill=AIR_HU), axis).amax(dim=0)
    where = f"slice {slice_number(scan, there)}" if plane == "axial" else f"{there[2 - axis]:.1f} mm"
    return {
        "picture": as_picture(hu, *WINDOWS_HU[window], lossless=True),
        "box": _box(grid, axis),
        "halfThickness": _get_half_thickness_mm(display, axis, slab),
        "caption": f"{scan.study_date or ''} {where}{f', MIP {SLAB_MM} mm' if slab else ''}",
    }


def find_mip_position(scan: Scan, display: Grid, plane: str, position_lps_mm: Point) -> Point:
    """Return the position of the structure that a MIP centered on `position_lps_mm` displays at that pixel."""
    axis = PLANES[plane][0]
    shape = np.where(np.arange(3) == axis, _count_slab_slices(display, axis), 1)
    ray = Grid.centered(shape, position_lps_mm, display.spacing_kji_mm)
    hu = scan.volume.resample(ray, fill=AIR_HU).flatten().cpu().numpy()
    # Within a solid nodule the maximum is noise, so take the middle of the run of voxels around it.
    runs, _ = ndimage.label(hu >= hu.max() - _MIP_TOLERANCE_HU)
    indices = np.flatnonzero(runs == runs[hu.argmax()])
    return as_point(ray.points_lps_mm().reshape(-1, 3)[indices[len(indices) // 2]])


def get_item_id(item: Candidate, *, is_prior_only: bool = False) -> str:
    """Return an ID that is stable under renumbering and edits, and when a candidate becomes a finding."""
    source = item.mark if isinstance(item, Finding) and item.mark else item
    return "{}{:.3f},{:.3f},{:.3f}".format("prior:" if is_prior_only else "", *source.center_lps_mm)


def compute_nodule_bounds(scan: Scan, nodule: Nodule) -> list[list[float]]:
    """Return the lowest and highest LPS coordinates of the nodule's voxel centers and its own center, in mm."""
    voxels = scan.volume.grid.crop(nodule.box).lps_from_kji(np.argwhere(nodule.mask))
    points = np.vstack([voxels, nodule.finding.center_lps_mm])
    return [points.min(axis=0).tolist(), points.max(axis=0).tolist()]


def outlines_at(nodules: list[Nodule], display: Grid, plane: str, at: Point, slab: bool) -> list[dict[str, Any]]:
    """Return the contours in the slice or MIP through `at`, as SVG paths with their pixel-to-mm transforms."""
    axis, drawn = PLANES[plane][0], []
    half_thickness_mm = _get_half_thickness_mm(display, axis, slab)
    for nodule in nodules:
        bounds = nodule.outline.share.grid.bounds_lps_mm
        if bounds[0, 2 - axis] - half_thickness_mm <= at[2 - axis] <= bounds[1, 2 - axis] + half_thickness_mm:
            step_mm = max(_OUTLINE_STEP_MM, np.ptp(bounds, axis=0).max() / 100)
            grid = _through(Grid.covering(bounds, step_mm), axis, at, 2 * int(half_thickness_mm / step_mm) + 1)
            share = upright(nodule.outline.share.resample(grid, fill=0), axis).amax(dim=0)
            transform = "translate({} {}) scale({})".format(*_box(grid, axis)[:2], step_mm)
            path = outline_path(share, nodule.outline.level)
            item_id, is_rejected = get_item_id(nodule.finding), nodule.finding.review == "rejected"
            drawn.append({"id": item_id, "path": path, "transform": transform, "isRejected": is_rejected})
    return drawn


def _count_slab_slices(display: Grid, axis: int) -> int:
    return round(SLAB_MM / display.spacing_kji_mm[axis]) | 1


def _get_half_thickness_mm(display: Grid, axis: int, slab: bool) -> float:
    return float(_count_slab_slices(display, axis) // 2 * display.spacing_kji_mm[axis]) if slab else 0.0


def _through(grid: Grid, axis: int, at: Point, count: int) -> Grid:
    """`count` planes about a place."""
    first, shape = grid.lps_from_kji([0, 0, 0]), list(grid.shape)
    first[2 - axis], shape[axis] = at[2 - axis] - count // 2 * grid.spacing_kji_mm[axis], count
    return Grid.axial(shape, as_point(first), grid.spacing_kji_mm)


def _box(grid: Grid, axis: int) -> list[float]:
    """The picture's left, top, width and height. On the page, z grows upwards."""
    low, high = grid.bounds_lps_mm + np.outer([-0.5, 0.5], grid.spacing_kji_mm[::-1])
    across, down = (other for other in range(3) if other != 2 - axis)
    top = -high[down] if down == 2 else low[down]
    return np.round([low[across], top, high[across] - low[across], high[down] - low[down]], 3).tolist()
