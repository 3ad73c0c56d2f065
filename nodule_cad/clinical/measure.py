"""Measuring a finding from its outline."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from data_prep.geometry import Box, Point, as_point, equivalent_diameter_mm
from data_prep.lung_codes import LEFT, RIGHT
from data_prep.reading.scan import Scan
from data_prep.reading.sources import short_hash
from nodule_cad.clinical.axes import Axis
from nodule_cad.clinical.calcium import is_calcified, may_hold_fat
from nodule_cad.clinical.cues import cues_of
from nodule_cad.clinical.histories import MIN_SIZE_MM
from nodule_cad.clinical.nodule import Nodule
from nodule_cad.clinical.outline import Outline
from nodule_cad.clinical.partial_volume import SliceGeometry
from nodule_cad.clinical.texture import DensitySample, classify_texture
from nodule_cad.detection.outline_calibration import OutlineCalibration
from nodule_cad.detection.pipeline import Marked
from nodule_cad.store.results import Finding, mean_size_mm

_ADDED_SHARES = (-0.1, 0.35)  # The least and the most that a rule may add to an axis.


def measure(scan: Scan, marked: Marked, outline: Outline, probability: float, others: list[Nodule]) -> Nodule | None:
    """None when `others` already hold most of its voxels, so that it is the same lesion. No voxel is counted twice."""
    grid, lungs = scan.volume.grid, marked.search.lungs
    box, mask = outline.on(grid)
    whole = mask.sum()
    for other in others:
        _clear_overlap(mask, box, other)
    if 2 * mask.sum() <= whole:
        return None
    volume_mm3, center = float(mask.sum() * grid.voxel_mm3), outline.center_lps_mm
    cues = cues_of(outline, scan.volume)
    slices = SliceGeometry.from_scan(scan)
    sample = DensitySample.from_outline(outline, scan.volume, slices)
    axes = slices.measure_planes(outline.fine, sample.stretch)
    lengths_mm = {plane: _calibrate_axes_mm(axes[plane], outline.calibration, cues, slices) for plane in axes}
    sizes_mm = {plane: max(mean_size_mm(*lengths_mm[plane]), MIN_SIZE_MM) for plane in axes}
    plane = slices.select_plane(sizes_mm)
    (long_mm, short_mm), size_mm = lengths_mm[plane], sizes_mm[plane]
    contents = classify_texture(outline, cues, sample, slices, size_mm, plane)
    part = scan.volume.crop(box)
    side = lungs.side_within(center, long_mm / 2 + 8) if lungs else 0
    voxels_lps_mm = part.grid.lps_from_kji(np.argwhere(mask))
    finding = Finding(
        number=len(others) + 1,
        center_lps_mm=as_point(np.round(center, 2)),
        probability=probability,
        diameter_mm=round(equivalent_diameter_mm(volume_mm3), 2),
        volume_mm3=round(volume_mm3, 1),
        long_axis_mm=long_mm,
        short_axis_mm=short_mm,
        size_mm=size_mm,
        mean_hu=round(float(part.numpy()[mask].mean()), 1),
        texture=contents.texture,
        solid_mm=contents.solid_mm,
        calcified=is_calcified(part.numpy(), mask, part.grid, slices.excess_mm),
        side="right" if side == RIGHT else "left" if side == LEFT else None,
        pleura_distance_mm=round(lungs.depth_mm(voxels_lps_mm, side), 1) if lungs and side else None,
        slice_number=slice_number(scan, center),
        long_axis_lps_mm=axes[plane][0].ends(long_mm),
        short_axis_lps_mm=axes[plane][1].ends(short_mm),
        measurement_plane=plane,
        solid_measurement_plane=contents.solid_plane,
        plane_sizes_mm={str(name): size for name, size in sizes_mm.items()},
        spiculated=rule.value(cues) > 0 if (rule := outline.calibration.spiculated) else None,
        track="T-" + short_hash(scan.id, [round(value) for value in center])[:12],
    )
    if side and marked.lobes:
        finding = replace(finding, **marked.lobes.locate(voxels_lps_mm, side)._asdict())
    nodule = Nodule(finding, outline, box, mask, fat=may_hold_fat(part.numpy(), mask, part.grid))
    return nodule.first_seen(scan)


def _calibrate_axes_mm(
    axes: tuple[Axis, Axis], calibration: OutlineCalibration, features: Mapping[str, float], slices: SliceGeometry
) -> tuple[float, float]:
    """Add the lobulations and margins that readers include and a segmentation omits, and the loss in thick slices."""
    rules = calibration.added_to_long_mm, calibration.added_to_short_mm
    long_mm, short_mm = (
        axis.length_mm
        + slices.axis_loss_mm
        + float(np.clip(rule.value(features), *np.multiply(_ADDED_SHARES, axis.length_mm)))
        for axis, rule in zip(axes, rules, strict=True)
    )
    return round(long_mm, 1), round(min(short_mm, long_mm), 1)


def _clear_overlap(mask: np.ndarray, box: Box, other: Nodule) -> None:
    shared = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, other.box, strict=True)]
    if all(start < stop for start, stop in shared):
        ours, theirs = (
            tuple(slice(start - part.start, stop - part.start) for (start, stop), part in zip(shared, own, strict=True))
            for own in (box, other.box)
        )
        mask[ours] &= ~other.mask[theirs]


def slice_number(scan: Scan, center_lps_mm: Point) -> int:
    """DICOM's instance number, or a multi-frame file's frame. For a volume file, from 1 along its head-foot axis."""
    grid = scan.volume.grid
    if scan.dicom is None:
        axis = int(np.abs(grid.kji_to_lps[2, :3] / grid.spacing_kji_mm).argmax())
        return int(np.clip(round(grid.kji_from_lps(center_lps_mm)[axis]), 0, grid.shape[axis] - 1)) + 1
    heights = grid.kji_from_lps(scan.dicom.positions_lps_mm)[:, 0]
    index = int(np.abs(heights - grid.kji_from_lps(center_lps_mm)[0]).argmin())
    return scan.dicom.slice_numbers[index]
