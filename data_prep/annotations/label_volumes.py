"""Nodules, lungs and lobes given as label volumes."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from skimage import measure

from data_prep.annotations.label_files import LabelFile, SegmentKey, read_label_file
from data_prep.annotations.label_names import assign_roles
from data_prep.annotations.tables import Sphere
from data_prep.annotations.unused import report_unused
from data_prep.errors import InputError
from data_prep.geometry import Grid, as_point, bounding_box, equivalent_diameter_mm
from data_prep.lung_codes import LEFT, LOBES, RIGHT
from data_prep.volume import Volume

LARGEST_NODULE_MM = 150


class NoduleLabels(NamedTuple):
    """The nodules of a label file, each with its mask, and the regions that it marks as ignored."""

    nodules: list[tuple[Sphere, Volume]]
    excluded: list[Sphere]


class _Region(NamedTuple):
    """A connected component of one segment. `indices_kji` has shape (N, 3)."""

    segment: SegmentKey
    indices_kji: np.ndarray


def read_labels(path: Path, scan_grid: Grid, *, merge_layers: bool = False) -> Volume:
    """Read a label map as uint8.

    Args:
        merge_layers: Accept several layers. If they reuse a value, the segments are numbered from 1 in their order.
    """
    label_file = read_label_file(path, scan_grid)
    labels = label_file.layers[0]
    if len(label_file.layers) > 1:
        if not merge_layers:
            raise InputError(f"{path} has {len(label_file.layers)} layers or channels. Save it as one label map.")
        segments = [(layer, value) for layer in label_file.layers for value in np.unique(layer[layer > 0])]
        has_distinct_values = len({value for _, value in segments}) == len(segments)
        labels = np.zeros_like(labels)
        for number, (layer, value) in enumerate(segments, start=1):
            labels[layer == value] = value if has_distinct_values else number
    return Volume(torch.from_numpy(labels.clip(max=255).astype(np.uint8)), label_file.grid)


def share_of_readers(bits: Volume) -> Volume:
    """From a volume in which bit n is reader n's outline, to the share of a nodule's readers who took in each voxel."""
    box = bounding_box(bits.numpy() > 0, margin=1) if bits.data.any() else (slice(0, 1),) * 3
    values = bits.crop(box).numpy()
    votes = np.unpackbits(values[..., None], axis=-1).sum(axis=-1)
    nodules, _ = ndimage.label(values > 0, np.ones((3, 3, 3)))
    who = np.zeros(nodules.max() + 1, np.uint8)
    np.bitwise_or.at(who, nodules, values)
    readers = np.unpackbits(who[:, None], axis=-1).sum(axis=-1).clip(min=1)
    return Volume(torch.from_numpy(votes / readers[nodules]).float(), bits.grid.crop(box))


def read_nodule_labels(path: Path, scan_grid: Grid, value_names: Mapping[int, str]) -> NoduleLabels:
    """Read each connected component of each segment as a nodule, unless the segment's name says otherwise.

    Args:
        value_names: The dataset's name for each voxel value. Segment names in the file take precedence.
    """
    label_file = read_label_file(path, scan_grid)
    grid, regions = label_file.grid, list(_find_regions(label_file))
    names = label_file.names or {(0, value): name for value, name in value_names.items()}
    volumes_ml: dict[SegmentKey, float] = defaultdict(float)
    for region in regions:
        volumes_ml[region.segment] += len(region.indices_kji) * grid.voxel_mm3 / 1000
    roles = assign_roles(names, volumes_ml)
    if anatomy := [repr(names[segment]) for segment, role in roles.items() if role == "anatomy"]:
        report_unused(f"{path}: the labels {', '.join(anatomy)} are anatomy, and are not used as nodules.")
    merged = _merge_concentric([region for region in regions if roles[region.segment] == "nodule"], grid)
    nodules = [described(_make_mask(indices_kji, grid)) for indices_kji in merged]
    excluded = [
        _compute_bounding_sphere(region.indices_kji, grid) for region in regions if roles[region.segment] == "ignore"
    ]
    if any(sphere.diameter_mm > LARGEST_NODULE_MM for sphere in (*excluded, *(sphere for sphere, _ in nodules))):
        raise InputError(f"its labels hold a region over {LARGEST_NODULE_MM} mm wide. Label the nodules only.")
    if not all(scan_grid.contains(sphere.center_lps_mm) for sphere, _ in nodules):
        raise InputError(f"{path} has a nodule outside the scan. Check that it belongs to this scan.")
    return NoduleLabels(nodules, excluded)


def _find_regions(label_file: LabelFile) -> Iterator[_Region]:
    """Yield the 26-connected components by layer, then by value."""
    for layer_index, layer in enumerate(label_file.layers):
        if layer.any():
            box = bounding_box(layer > 0)
            components = measure.regionprops(measure.label(layer[box], connectivity=3))
            indices = [component.coords + [axis_slice.start for axis_slice in box] for component in components]
            regions = [_Region((layer_index, int(layer[tuple(kji[0])])), kji) for kji in indices]
            yield from sorted(regions, key=lambda region: region.segment)


def _merge_concentric(regions: list[_Region], grid: Grid) -> list[np.ndarray]:
    """Merge each region into a larger one of another segment whose equivalent sphere contains its centre.

    Such regions are one nodule: its solid and ground-glass components, or the masks of two readers.
    """
    centers = np.reshape([grid.lps_from_kji(region.indices_kji.mean(axis=0)) for region in regions], (-1, 3))
    radii_mm = np.array([equivalent_diameter_mm(len(region.indices_kji) * grid.voxel_mm3) / 2 for region in regions])
    groups: dict[int, list[np.ndarray]] = {}
    for index in np.argsort(-radii_mm, kind="stable").tolist():
        enclosing = np.flatnonzero(np.linalg.norm(centers - centers[index], axis=1) < radii_mm).tolist()
        parents = (other for other in enclosing if other in groups and regions[other].segment != regions[index].segment)
        groups.setdefault(next(parents, index), []).append(regions[index].indices_kji)
    return [np.concatenate(groups[index]) for index in sorted(groups)]


def _make_mask(indices_kji: np.ndarray, grid: Grid) -> Volume:
    """Return a boolean mask of the voxels' bounding box, with a margin of one voxel."""
    start, stop = (indices_kji.min(axis=0) - 1).clip(min=0), (indices_kji.max(axis=0) + 2).clip(max=grid.shape)
    mask = np.zeros(stop - start, bool)
    mask[tuple((indices_kji - start).T)] = True
    return Volume(torch.from_numpy(mask), grid.crop(tuple(map(slice, start, stop))))


def _compute_bounding_sphere(indices_kji: np.ndarray, grid: Grid) -> Sphere:
    points = grid.lps_from_kji(indices_kji)
    radius_mm = np.linalg.norm(points - points.mean(axis=0), axis=1).max()
    return Sphere(as_point(points.mean(axis=0)), float(2 * radius_mm + grid.spacing_kji_mm.min()))


def described(outline: Volume) -> tuple[Sphere, Volume]:
    voxels = np.argwhere(outline.numpy())
    center = as_point(outline.grid.lps_from_kji(voxels.mean(axis=0)))
    return Sphere(center, equivalent_diameter_mm(len(voxels) * outline.grid.voxel_mm3)), outline


def sides_from_labels(labels: np.ndarray) -> np.ndarray:
    """Recode an axial lung mask whose two largest labels are the lungs, in either order. LUNA16's trachea drops out."""
    sizes = np.bincount(labels.ravel(), minlength=3)[1:]
    pair = np.argsort(sizes)[-2:] + 1
    if not sizes[pair[0] - 1] or sizes[pair - 1].sum() < 0.9 * sizes.sum():
        raise InputError("its lung mask must have one label for each lung. Recode it, or leave it out.")
    columns = [np.average(np.arange(labels.shape[2]), weights=(labels == value).sum(axis=(0, 1))) for value in pair]
    codes = np.zeros(256, np.uint8)
    codes[pair[np.argsort(columns)]] = RIGHT, LEFT
    return codes[labels]


def checked_lobes(labels: np.ndarray) -> np.ndarray:
    """An axial lobe mask, if its labels lie as they should. Other tools number the lobes in other orders."""
    coarse = labels[::3, ::3, ::3]
    centers = {name: np.argwhere(coarse == value).mean(axis=0) for name, value in LOBES.items() if value in coarse}
    above = (("RUL", "RML"), ("RUL", "RLL"), ("LUL", "LLL"))
    orders = [(lower, upper, 0) for upper, lower in above] + [("RML", "RLL", 1)]
    orders += [(right, left, 2) for right in ("RUL", "RML", "RLL") for left in ("LUL", "LLL")]
    in_order = all(centers[a][axis] < centers[b][axis] for a, b, axis in orders if a in centers and b in centers)
    if not centers or labels.max() > len(LOBES) or not in_order:
        raise InputError(f"its lobe mask must have the labels 1 to 5 for {', '.join(LOBES)}. Recode it.")
    return labels
