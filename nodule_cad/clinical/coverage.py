"""What a reader must know about how well a scan shows the lungs."""

import numpy as np
import torch
from scipy import ndimage

from data_prep.geometry import Grid
from data_prep.lung_codes import LEFT, RIGHT
from data_prep.reading.scan import Scan
from data_prep.reading.voxel_checks import blank_slices
from data_prep.volume import AIR_HU, Volume
from nodule_cad.clinical.opacity import find_opacity_warnings
from nodule_cad.clinical.partial_volume import THIN_SLICE_MM
from nodule_cad.detection.lung_mask import Lungs
from nodule_cad.detection.pipeline import Marked

_CUT_MM2 = 600  # Less than this is the tip of an apex or of a recess.
_LUNG_HU = (-975, -500)  # Between the air outside and soft tissue.
_OWN_SHARE = 0.15  # Of a piece, in the lung mask. Bedding that the network marks in one place has far less.
_MOST_MISSED_LITRES = 0.3


def gaps_of(marked: Marked) -> list[str]:
    return marked.remembered("gaps", lambda: gaps(marked.volume, marked.search.lungs))


def gaps(searched: Volume, lungs: Lungs | None) -> list[str]:
    """The reasons why the lungs were not wholly seen. The scan's own values bear out the lung mask or belie it."""
    if lungs is None:
        return ["The whole volume was searched without a lung mask, so it may show only part of the lungs."]
    found = []
    if not lungs.shape.has_two_lungs:
        name = "right" if lungs.litres(RIGHT) < lungs.litres(LEFT) else "left"
        found.append(
            f"No {name} lung was found, or only a small part: it is outside the scan, collapsed, filled or removed, "
            "and was not searched."
        )
    by_density, scanned = _lung_by_density(lungs), without_blank_ends(searched)
    on_faces = max(_area_on_faces(scanned, mask) for mask in (lungs.field, by_density))
    if max(on_faces, _area_on_padding(searched, lungs)) > _CUT_MM2:
        found.append("Part of the lungs lies outside the scan and was not searched.")
    missed = (by_density.numpy() > 0) & ~ndimage.binary_dilation(lungs.shape.lung, iterations=2)
    if (litres := missed.sum() * by_density.grid.voxel_mm3 / 1e6) > _MOST_MISSED_LITRES:
        found.append(f"About {litres:.1f} litres that look like lung are not in the lung mask, and were not searched.")
    return found + find_opacity_warnings(lungs, is_fully_covered=not found)


def limits(scan: Scan) -> list[str]:
    found = []
    if round(scan.slice_mm, 1) > THIN_SLICE_MM:
        found.append(
            f"The slices are {scan.slice_mm:.3g} mm thick, over {THIN_SLICE_MM} mm: small nodules may be missed."
        )
    if scan.lossy:
        found.append("The images went through lossy compression: faint nodules may be missed, and densities be off.")
    return found


def _lung_by_density(lungs: Lungs) -> Volume:
    """1 for all that has the density of lung and is broadly joined to the lung mask."""
    hu = lungs.shape.hu
    like_lung = (hu > _LUNG_HU[0]) & (hu < _LUNG_HU[1])
    pieces, count = ndimage.label(ndimage.binary_erosion(like_lung))
    in_mask = np.bincount(pieces[lungs.shape.lung], minlength=count + 1)
    joined = in_mask > _OWN_SHARE * np.bincount(pieces.ravel())
    joined[0] = False
    return Volume(torch.from_numpy(ndimage.binary_dilation(joined[pieces])).float(), lungs.chest.grid)


def without_blank_ends(volume: Volume) -> Grid:
    """Padding is not part of what was scanned."""
    filled = [np.flatnonzero(~blank_slices(np.moveaxis(volume.numpy(), axis, 0))) for axis in range(3)]
    return volume.grid.crop(tuple(slice(at[0], at[-1] + 1) if len(at) else slice(None) for at in filled))


def _area_on_faces(grid: Grid, lung: Volume) -> float:
    """The largest area of lung on one face of the grid."""
    areas = []
    for axis in range(3):
        for index in (0, grid.shape[axis] - 1):
            face = grid.crop(tuple(slice(index, index + 1) if n == axis else slice(None, None, 2) for n in range(3)))
            inside = int((lung.resample(face, fill=0).abs() > 0.5).sum())
            areas.append(inside * face.voxel_mm3 / face.spacing_kji_mm[axis])
    return max(areas)


def _area_on_padding(volume: Volume, lungs: Lungs) -> float:
    """The area of lung beside the padding around a round field of view, which is air on every slice."""
    padding = volume.data[:: max(1, len(volume.data) // 16)].amax(dim=0, keepdim=True) <= AIR_HU
    if not padding.any():
        return 0.0
    beside = ndimage.binary_dilation(padding.cpu().numpy(), iterations=round(4 / volume.grid.spacing_kji_mm[1]) or 1)
    rim = Volume(torch.from_numpy(beside).expand(volume.grid.shape), volume.grid)
    grid = lungs.field.grid
    touching = np.count_nonzero(lungs.codes[rim.resample(grid, nearest=True, fill=0).numpy()])
    return touching * grid.voxel_mm3 / 3
