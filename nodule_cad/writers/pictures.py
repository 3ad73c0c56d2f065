"""Slices for the pages. All are as a radiologist sees them: the patient's right on the left, the head at the top."""

from __future__ import annotations

import base64
import io
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from skimage.measure import find_contours

from data_prep.geometry import Grid, as_point
from data_prep.reading.scan import Scan
from data_prep.volume import AIR_HU
from nodule_cad.clinical.measure import slice_number
from nodule_cad.clinical.nodule import Nodule

PIXELS = 128
LUNG_WINDOW_HU = (-1350, 150)
_SLICES_A_SIDE = 6
_BEYOND_MM = 2

# The array axis that is looked along, and the labels of the left, right and top edge.
PLANES = {"axial": (0, "RLA"), "coronal": (1, "RLS"), "sagittal": (2, "APS")}


@dataclass(frozen=True)
class Stack:
    """Slices through a nodule, one under the other in one picture. `outline` is an SVG path in its pixels."""

    plane: str
    edges: str
    picture: str
    outline: str
    captions: list[str]
    pixel_mm: float


def stacks(scan: Scan, nodule: Nodule) -> list[Stack]:
    """Each goes on past both ends of the nodule."""
    center = np.array(nodule.finding.center_lps_mm)
    reach_kji_mm = np.abs(nodule.outline.share.grid.bounds_lps_mm - center).max(axis=0)[::-1]
    pixel_mm, made = pixel_size_mm(nodule.finding.long_axis_mm, 2 * reach_kji_mm.max() / 1.6), []
    for plane, (axis, edges) in PLANES.items():
        along, step_mm = (
            np.arange(3) == axis,
            np.ceil(10 * max(1, (reach_kji_mm[axis] + _BEYOND_MM) / _SLICES_A_SIDE)) / 10,
        )
        grid = Grid.centered(
            np.where(along, 2 * _SLICES_A_SIDE + 1, PIXELS), center, np.where(along, step_mm, pixel_mm)
        )
        hu = upright(scan.volume.resample(grid, fill=AIR_HU), axis).flatten(0, 1)
        share = upright(nodule.outline.share.resample(grid, fill=0), axis).flatten(0, 1)
        offsets_mm = np.arange(-_SLICES_A_SIDE, _SLICES_A_SIDE + 1) * step_mm
        captions = [f"{offset:+.1f} mm" if offset else "" for offset in offsets_mm]
        if plane == "axial":
            numbers = (slice_number(scan, as_point(np.add(center, [0, 0, offset]))) for offset in offsets_mm)
            captions = [
                f"{caption}, slice {number}".removeprefix(", ")
                for number, caption in zip(numbers, captions, strict=True)
            ]
        outline = outline_path(share, nodule.outline.level)
        made.append(Stack(plane, edges, as_picture(hu, *LUNG_WINDOW_HU), outline, captions, pixel_mm))
    return made


def pixel_size_mm(*sizes_mm: float) -> float:
    """For a picture that shows a nodule of any of these sizes with its surroundings."""
    return max(48.0, 1.9 * max(sizes_mm)) / PIXELS


def upright(values: torch.Tensor, axis: int) -> torch.Tensor:
    """From an axial grid to [slice, row, column] along that axis."""
    return values.movedim(axis, 0).flip(1) if axis else values


def outline_path(share: torch.Tensor, level: float, every: int = 2) -> str:
    lines = (line[::every] + 0.5 for line in find_contours(share.numpy(), level))
    return "".join("M" + " ".join(f"{x:.1f},{y:.1f}" for y, x in line.tolist()) + "Z" for line in lines)


def as_picture(values: torch.Tensor, low: float, high: float, *, lossless: bool = False) -> str:
    grey = values.sub(low).mul_(255 / (high - low)).clamp_(0, 255).to(torch.uint8)
    kind, settings = ("png", {"compress_level": 0}) if lossless else ("jpeg", {"quality": 90})
    Image.fromarray(grey.numpy()).save(file := io.BytesIO(), kind, **settings)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
