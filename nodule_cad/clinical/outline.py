"""One nodule's outline, from the determiner's map."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage

from data_prep.geometry import Box, Grid, Point, as_point, bounding_box, equivalent_diameter_mm
from data_prep.volume import Volume
from nodule_cad.clinical.axes import Axis, measure_axes
from nodule_cad.detection.marks import Mark
from nodule_cad.detection.outline_calibration import OutlineCalibration

_CORE, _FRINGE = 0.5, 0.3
_FINER = 3
_FAINTEST_PEAK = 0.7  # A fainter map is scaled up to this, so that every finding has an outline.
_CLEAR_CONTRAST_HU, _TISSUE_HU = 500, 60


@dataclass(frozen=True, eq=False)
class Outline:
    """`share` is a smooth map on an axial grid. The nodule is where it exceeds `level`.

    `fringe` takes in what the determiner thinks may belong to it too, as some readers would.
    """

    share: Volume
    fringe: Volume
    calibration: OutlineCalibration

    @classmethod
    def of(cls, mark: Mark, share: Volume, scan: Volume, calibration: OutlineCalibration) -> Outline:
        """The piece of the determiner's map that belongs to the mark; a sphere if the map is blank there."""
        distance = np.linalg.norm(share.grid.points_lps_mm() - mark.center_lps_mm, axis=-1)
        values, near = _drawn_to_the_edge(share, scan, calibration.edge_pull), distance <= max(mark.diameter_mm / 2, 2)
        if (peak := values[near].max()) < 0.1:
            values = (mark.diameter_mm / 2 - distance + 0.5).clip(0, 1)
        elif peak < _FAINTEST_PEAK:
            values = values * (_FAINTEST_PEAK / peak)
        pieces, _ = ndimage.label(values > _CORE)
        own = pieces == np.bincount(pieces[near], minlength=2)[1:].argmax() + 1
        wider = ndimage.binary_propagation(own, mask=(values > _FRINGE) & (own | (pieces == 0)))
        fringe = _finer(_piece(values, wider, _FRINGE, share.grid))
        return cls(_piece(values, own, _CORE, share.grid), Volume(fringe.data > _FRINGE, fringe.grid), calibration)

    def scaled(self, factor: float) -> Outline:
        """About its centre."""

        def scale(part: Volume) -> Volume:
            first = self.center_lps_mm + (part.grid.lps_from_kji([0, 0, 0]) - self.center_lps_mm) * factor
            return Volume(part.data, Grid.axial(part.grid.shape, first, part.grid.spacing_kji_mm * factor))

        return Outline(scale(self.share), scale(self.fringe), self.calibration)

    @cached_property
    def fine_share(self) -> Volume:
        return _finer(self.share)

    @cached_property
    def level(self) -> float:
        values = self.fine_share.numpy().ravel()
        core = int(np.count_nonzero(values > _CORE))
        core_mm = equivalent_diameter_mm(max(core, 1) * self.fine_share.grid.voxel_mm3)
        factor = min(self.calibration.volume_factor, (1 + self.calibration.most_added_mm / core_mm) ** 3)
        count = min(int(core * factor), len(values) - 1)
        return float(-np.partition(-values, count)[count])

    @cached_property
    def fine(self) -> Volume:
        """The nodule, on a grid a few times finer."""
        return Volume(self.fine_share.data >= self.level, self.fine_share.grid)

    @cached_property
    def volume_mm3(self) -> float:
        return int(self.fine.data.sum()) * self.fine.grid.voxel_mm3

    @cached_property
    def center_lps_mm(self) -> Point:
        return as_point(self.fine.grid.lps_from_kji(np.argwhere(self.fine.numpy()).mean(axis=0)))

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        return measure_axes(self.fine)

    def on(self, grid: Grid) -> tuple[Box, np.ndarray]:
        """A mask on the scan's grid: as many of the most certain voxels as make up the outline's volume."""
        box = grid.box_around(self.share.grid.bounds_lps_mm)
        local = grid.crop(box)
        count = max(1, round(self.volume_mm3 / grid.voxel_mm3))
        distance = np.linalg.norm(local.points_lps_mm() - self.center_lps_mm, axis=-1)
        order = np.argsort(1e-5 * distance - self.share.resample(local, fill=0).numpy(), axis=None)
        mask = np.zeros(local.shape, bool)
        mask.flat[order[:count]] = True
        return box, mask


def _piece(values: np.ndarray, own: np.ndarray, level: float, grid: Grid) -> Volume:
    """The map about one piece of it, with all else held under `level`."""
    values = np.where(own, values, np.minimum(values, level * 0.99) * ndimage.maximum_filter(own, 3))
    box = bounding_box(own, margin=2)
    return Volume(torch.from_numpy(values[box].astype(np.float32)), grid.crop(box))


def _finer(share: Volume) -> Volume:
    shape = (np.array(share.grid.shape) - 1) * _FINER + 1
    values = F.interpolate(share.data[None, None], tuple(shape.tolist()), mode="trilinear", align_corners=True)
    grid = Grid.axial(shape, share.grid.lps_from_kji([0, 0, 0]), share.grid.spacing_kji_mm / _FINER)
    return Volume(values[0, 0], grid)


def _drawn_to_the_edge(share: Volume, scan: Volume, pull: float) -> np.ndarray:
    """The determiner rounds small shapes off. Where a nodule stands out clearly, its density corrects the rim."""
    values, hu = share.numpy(), scan.resample(share.grid).cpu().numpy()
    peak = values.max()
    around = (ndimage.maximum_filter(values, 3) > 0.1 * peak) & (values < 0.05 * peak)
    if not around.any():
        return values
    lung, nodule = np.quantile(hu[around], 0.3), min(np.quantile(hu[values > 0.8 * peak], 0.75), _TISSUE_HU)
    if nodule - lung < _CLEAR_CONTRAST_HU:
        return values
    filled, doubt = ((hu - lung) / (nodule - lung)).clip(0, 1), np.sqrt((4 * values * (1 - values)).clip(0))
    return (values + pull * doubt * (filled - values)).astype(np.float32)
