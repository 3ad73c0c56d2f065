"""LIDC-IDRI's reader XML, reduced to LUNA16's reference: what at least three of the four readers outlined."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from skimage import draw

from data_prep.annotations.label_volumes import described
from data_prep.annotations.tables import UNKNOWN_DIAMETER_MM, Sphere
from data_prep.errors import InputError
from data_prep.geometry import Grid, as_point, cube_bounds
from data_prep.volume import Volume

CONSENSUS_READERS = 3


@dataclass(frozen=True)
class _Outline:
    reader: int
    sphere: Sphere
    mask: Volume
    texture: float | None


@dataclass(frozen=True)
class Consensus:
    nodules: list[Sphere]
    outlines: list[Volume]
    excluded: list[Sphere]


def series_of(path: Path) -> str | None:
    """The series that a file of LIDC's CT readings is about; None for any other XML."""
    with path.open("rb") as file:
        found = re.search(rb"<LidcReadMessage.*?<SeriesInstanceUid>\s*([\d.]+)", file.read(8192), re.DOTALL)
    return found[1].decode() if found else None


def read_consensus(path: Path, grid: Grid) -> Consensus:
    try:
        sessions = ElementTree.parse(path).findall("{*}readingSession")
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML ({error}). Download it again.") from error
    outlines, excluded = [], []
    for reader, session in enumerate(sessions):
        for mark in (*session.findall("{*}unblindedReadNodule"), *session.findall("{*}nonNodule")):
            contours = [(_points_kji(part, grid), part.findtext("{*}inclusion", "TRUE").strip().upper() == "TRUE")
                        for part in mark.findall("{*}roi") or [mark]]  # fmt: skip
            contours = [(points, included) for points, included in contours if len(points)]
            mask = _fill(contours, grid) if any(len(points) > 1 for points, _ in contours) else None
            if mask is not None and mask.data.any():
                rating = mark.findtext("{*}characteristics/{*}texture")
                outlines.append(_Outline(reader, described(mask)[0], mask, float(rating) if rating else None))
            elif contours:
                excluded.append(Sphere(as_point(grid.lps_from_kji(contours[0][0][0])), UNKNOWN_DIAMETER_MM))
    consensus = Consensus([], [], excluded)
    for group in _groups(outlines):
        center = as_point(np.mean([outline.sphere.center_lps_mm for outline in group], axis=0))
        ratings = [outline.texture for outline in group if outline.texture]
        diameter = float(np.mean([outline.sphere.diameter_mm for outline in group]))
        sphere = Sphere(center, diameter, float(np.median(ratings)) if ratings else None)
        if len(group) < CONSENSUS_READERS:
            excluded.append(sphere)
            continue
        local = grid.crop(grid.box_around(cube_bounds(center, diameter * 1.5)))
        votes = torch.stack([outline.mask.resample(local, nearest=True, fill=0) for outline in group]).sum(0)
        consensus.nodules.append(sphere)
        consensus.outlines.append(Volume(2 * votes >= len(group), local))
    return consensus


def _points_kji(contour: ElementTree.Element, grid: Grid) -> np.ndarray:
    heights = grid.lps_from_kji(np.arange(grid.shape[0])[:, None] * [1, 0, 0])[:, 2]
    distances = np.abs(heights - float(contour.findtext("{*}imageZposition", "nan")))
    if not distances.min() <= grid.spacing_kji_mm[0]:
        raise InputError("its XML has an outline on a slice that the scan lacks. Download the whole series again.")
    points = (*contour.findall("{*}edgeMap"), *contour.findall("{*}locus"))
    rows = [(distances.argmin(), p.findtext("{*}yCoord"), p.findtext("{*}xCoord")) for p in points]
    return np.array(rows, dtype=float).round().astype(int)


def _fill(contours: list[tuple[np.ndarray, bool]], grid: Grid) -> Volume:
    """An outline runs just outside its nodule, so its own pixels are left out."""
    everything = np.concatenate([points for points, _ in contours])
    low, high = np.maximum(everything.min(axis=0) - 1, 0), everything.max(axis=0) + 2
    local = grid.crop(tuple(map(slice, low, high)))
    mask = np.zeros(local.shape, bool)
    for points, included in sorted(contours, key=lambda contour: not contour[1]):
        k, j, i = (points - low).T
        edge = np.zeros(mask.shape[1:], bool)
        for ends in zip(j, i, np.roll(j, 1), np.roll(i, 1), strict=True):
            edge[draw.line(*ends)] = True
        mask[k[0]][ndimage.binary_fill_holes(edge) & ~edge] = included
    return Volume(torch.from_numpy(mask), local)


def _groups(outlines: list[_Outline]) -> list[list[_Outline]]:
    """Join outlines closer than the sum of their radii, then keep each reader's nearest to the group's middle."""
    if not outlines:
        return []
    centers = np.array([outline.sphere.center_lps_mm for outline in outlines])
    radii = np.array([outline.sphere.diameter_mm / 2 for outline in outlines])
    distances = np.linalg.norm(centers[:, None] - centers, axis=-1)
    count, labels = connected_components(distances < radii[:, None] + radii)
    groups = []
    for members in (np.flatnonzero(labels == label) for label in range(count)):
        offsets = np.linalg.norm(centers[members] - np.median(centers[members], axis=0), axis=1)
        nearest = {outlines[index].reader: outlines[index] for index in members[np.argsort(-offsets)]}
        groups.append(list(nearest.values()))
        groups += [[outlines[index]] for index in members if outlines[index] is not nearest[outlines[index].reader]]
    return groups
