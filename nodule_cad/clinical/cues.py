"""Numbers that describe a nodule's density, shape and surroundings. The outline calibration's rules weigh them."""

import math

import numpy as np
from scipy import ndimage

from data_prep.geometry import Grid, equivalent_diameter_mm
from data_prep.volume import Volume
from nodule_cad.clinical.axes import axial_axes_mm
from nodule_cad.clinical.outline import Outline

_SPHERE_SURFACE = (36 * math.pi) ** (1 / 3)  # Of a sphere with a volume of 1.
_WIDEST_VOXELS = 24
_WALL_HU, _LUNG_HU = -300, -850
_HAZE, _STRAND = 0.12, 0.45  # Densities, from 0 for the lung to 1 for the nodule.


def cues_of(outline: Outline, scan: Volume) -> dict[str, float]:
    """A small nodule looks fainter than it is, so its size is a cue too."""
    diameter, size = equivalent_diameter_mm(outline.volume_mm3), sum(axis.length_mm for axis in outline.axes) / 2
    fine_hu = scan.resample(outline.fine.grid).cpu().numpy()
    levels = np.quantile(np.minimum(fine_hu[outline.fine.numpy()], 100), (0.1, 0.5, 0.75, 0.9))
    lightest, median, _, densest = (levels / 1000).tolist()
    return {
        "lightest": lightest,
        "median": median,
        "densest": densest,
        "smallness": 5 / max(diameter, 3),
        "log_size": math.log(max(diameter, 3)),
        "drawn_out_mm": size - diameter,
        "fringe_mm": sum(axial_axes_mm(outline.fringe)) / 2 - size,
        "roughness": _roughness(outline),
        **_surroundings(outline, scan, diameter, float(levels[2])),
    }


def _roughness(outline: Outline) -> float:
    """The logarithm of its surface over that of a sphere. The surface is the slope of the map, summed along its rim."""
    rim = outline.fine_share.numpy().clip(outline.level - 0.1, outline.level + 0.1)
    surface = np.linalg.norm(np.gradient(rim), axis=0).sum() / 0.2
    return math.log(max(surface / int(outline.fine.data.sum()) ** (2 / 3) / _SPHERE_SURFACE, 0.5))


def _surroundings(outline: Outline, scan: Volume, diameter_mm: float, nodule_hu: float) -> dict[str, float]:
    """How much of it touches a wall, how hazy the lung is near and further off, and how ragged it is with strands."""
    step = max(1.0, diameter_mm / _WIDEST_VOXELS)
    side = int(max(outline.axes[0].length_mm, diameter_mm) / step + 14) | 1
    grid = Grid.centered(side, outline.center_lps_mm, step)
    hu, inside = scan.resample(grid).cpu().numpy(), outline.share.resample(grid, fill=0).numpy() >= outline.level
    inside[(side // 2,) * 3] |= not inside.any()
    distance = ndimage.distance_transform_edt(~inside)
    wall = ndimage.maximum_filter(ndimage.minimum_filter((hu > _WALL_HU) & ~inside, 3), 5)
    free = ~wall & ~inside & (distance < 7)
    lung_hu = np.quantile(hu[free], 0.25) if free.any() else _LUNG_HU
    density = (hu - lung_hu) / max(nodule_hu - lung_hu, 100)

    def haze(nearest: float, furthest: float) -> float:
        shell = ~wall & (distance > nearest) & (distance <= furthest)
        return float((density[shell] > _HAZE).sum() / max(shell.sum(), 1))

    whole = ndimage.binary_propagation(inside, mask=inside | ((density > _STRAND) & ~wall & (distance <= 3.2)))
    faces = sum(np.diff(whole, axis=axis).sum() for axis in range(3))
    return {
        "on_a_wall": float(wall[~inside & (distance < 3)].mean()),
        "near_haze": haze(1.5, 3),
        "far_haze": haze(5, 7),
        "raggedness": math.log(faces / whole.sum() ** (2 / 3) / 6),
    }
