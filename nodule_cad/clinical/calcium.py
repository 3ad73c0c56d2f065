"""Benign calcification and fat, from the scan's own voxels in a nodule's mask."""

import numpy as np
from scipy import ndimage

from data_prep.geometry import Grid, equivalent_diameter_mm

CALCIFIED_CORE_HU = 350  # Enhancing tumours and the noise of a sharp kernel stay well under this.
CALCIUM_HU, CALCIUM_SHARE = 200, 0.2
_THICK_SLICE_CALCIUM_FRACTION = 0.5
FAT_HU, SOFT_TISSUE_HU = (-150, -40), -10
_RIM_MM, _EVEN_HU = 2.5, 40
_SMALLEST_FAT_MM3 = 15


def is_calcified(hu: np.ndarray, mask: np.ndarray, grid: Grid, excess_thickness_mm: float = 0) -> bool:
    """Test whether calcium fills the nodule's centre and `CALCIUM_SHARE` of its volume, unlike an eccentric fleck.

    A thick slice projects a fleck above or below the centre onto it. The required fraction therefore rises to
    `_THICK_SLICE_CALCIUM_FRACTION` as `excess_thickness_mm` approaches the radius of the central region.
    """
    places, values = grid.lps_from_kji(np.argwhere(mask)), hu[mask]
    distances = np.linalg.norm(places - places.mean(axis=0), axis=1)
    half_radius = equivalent_diameter_mm(len(values) * grid.voxel_mm3) / 4
    core = values[distances <= max(half_radius, distances.min() + 1e-6)]
    min_fraction = np.interp(excess_thickness_mm, (0, half_radius), (CALCIUM_SHARE, _THICK_SLICE_CALCIUM_FRACTION))
    return bool(np.median(core) >= CALCIFIED_CORE_HU and np.mean(values >= CALCIUM_HU) >= min_fraction)


def may_hold_fat(hu: np.ndarray, mask: np.ndarray, grid: Grid) -> bool:
    """Tissue blurred with air has the density of fat too, but is neither enclosed by soft tissue nor even."""
    smooth = ndimage.gaussian_filter(hu.astype(np.float32), 0.6 / grid.spacing_kji_mm)
    is_fat, fewest = mask & (smooth >= FAT_HU[0]) & (smooth <= FAT_HU[1]), _SMALLEST_FAT_MM3 / grid.voxel_mm3
    tissue = smooth > SOFT_TISSUE_HU
    pockets, count = ndimage.label(ndimage.binary_fill_holes(tissue) & ~tissue)
    sizes = np.bincount(pockets[is_fat], minlength=count + 1)
    sizes[0] = sizes[pockets[smooth < FAT_HU[0]]] = 0
    depth_mm = ndimage.distance_transform_edt(np.pad(mask, 1), grid.spacing_kji_mm)[1:-1, 1:-1, 1:-1]
    inside = depth_mm > _RIM_MM + grid.spacing_kji_mm.max() / 2
    all_fat = (
        inside.sum() >= fewest
        and is_fat[inside].mean() > 0.9
        and np.ptp(np.quantile(smooth[inside], (0.1, 0.9))) < _EVEN_HU
    )
    return bool(sizes.max() >= fewest or all_fat)
