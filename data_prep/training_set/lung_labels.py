"""Lung labels for training, by thresholding and morphology."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from skimage.segmentation import watershed

from data_prep.errors import InputError
from data_prep.geometry import bounding_box
from data_prep.lung_codes import LEFT, NEAR_LUNG, RIGHT, with_margin

_AIR_BELOW_HU = -400
_NOT_LUNG = 3
_IN_PLANE = np.pad(ndimage.generate_binary_structure(2, 1)[None], ((1, 1), (0, 0), (0, 0)))


def derive_lungs(hu: np.ndarray) -> np.ndarray:
    """The right and left lung of an axial 1 mm volume, with their vessels and without the trachea."""
    coarse = F.avg_pool3d(torch.from_numpy(hu).float()[None], 2, ceil_mode=True)[0].numpy()
    air = _air_in_body(coarse)
    box = bounding_box(air, margin=6)
    parts = _split(air[box], coarse[box])
    fine_box = tuple(slice(2 * part.start, 2 * part.stop) for part in box)
    fine_air = ndimage.uniform_filter(hu[fine_box], 3) < _AIR_BELOW_HU
    lungs = np.zeros(hu.shape, np.uint8)
    for side in (RIGHT, LEFT):
        grown = ndimage.distance_transform_edt(parts != side) <= 3
        closed = (ndimage.distance_transform_edt(grown) > 3) | (parts == side)
        # The diaphragm's dome is a hole in axial slices, but not in coronal ones.
        closed = _fill_in_plane(closed) & _fill_in_plane(closed.swapaxes(0, 1)).swapaxes(0, 1)
        closed &= np.isin(parts, (0, side))
        share = F.interpolate(torch.from_numpy(closed).float()[None, None], scale_factor=2, mode="trilinear")[0, 0]
        share = share[tuple(map(slice, fine_air.shape))]
        lungs[fine_box][(share.numpy() > np.where(fine_air, 0.2, 0.7)) & (lungs[fine_box] == 0)] = side
    return lungs


def include_nodules(lungs: np.ndarray, nodules: np.ndarray) -> None:
    """Add each nodule, and the dense rim that ties it to its lung, to the lung that it touches most."""
    labels, _ = ndimage.label(nodules > 0)
    for label, tight in enumerate(ndimage.find_objects(labels), start=1):
        box = tuple(slice(max(part.start - 12, 0), part.stop + 12) for part in tight)
        distance = ndimage.distance_transform_edt(labels[box] != label)
        side = np.bincount(lungs[box][distance <= 8], minlength=3)[1:].argmax() + 1
        joined = (lungs[box] == side) | (distance <= 1)
        closed = ndimage.distance_transform_edt(ndimage.distance_transform_edt(~joined) <= 5) > 5
        lungs[box][(joined | closed) & (distance <= 6) & (lungs[box] == 0)] = side


def derive_crop_region(hu: np.ndarray, nodules: np.ndarray) -> np.ndarray:
    """For a crop, where the side is unknown: all that a lung mask and its margin would keep."""
    lung = ndimage.binary_opening(hu < _AIR_BELOW_HU) | (nodules > 0)
    return (with_margin(lung.astype(np.uint8), np.ones(3)) > 0).astype(np.uint8) * np.uint8(NEAR_LUNG)


def _fill_in_plane(mask: np.ndarray) -> np.ndarray:
    labels, count = ndimage.label(~mask, _IN_PLANE)
    outside = np.zeros(count + 1, bool)
    outside[labels[:, [0, -1]]] = outside[labels[:, :, [0, -1]]] = True
    return mask | ~outside[labels]


def _air_in_body(hu: np.ndarray) -> np.ndarray:
    labels, _ = ndimage.label(hu >= _AIR_BELOW_HU - 200)
    sizes = np.bincount(labels.ravel(), minlength=2)
    body = _fill_in_plane(labels == sizes[1:].argmax() + 1)
    air = ndimage.binary_opening(body, _IN_PLANE, iterations=3) & (hu < _AIR_BELOW_HU)
    labels, _ = ndimage.label(air)
    sizes = np.bincount(labels.ravel(), minlength=2)
    if sizes[1:].max() < 12_500:  # 100 ml
        raise InputError("no lungs were found by thresholding. Give a lung mask, or leave the scan out.")
    return air & (sizes[labels] > 0.15 * sizes[1:].max())


def _split(air: np.ndarray, hu: np.ndarray) -> np.ndarray:
    """Flood from the two lungs' cores and the trachea. They meet at the narrowest necks between them."""
    depth = ndimage.distance_transform_edt(air | (_fill_in_plane(air) & (hu < 0)))
    for level in range(2, 12):
        cores, _ = ndimage.label(depth > level)
        sizes = np.bincount(cores.ravel(), minlength=3)[1:]
        pair = np.argsort(sizes)[-2:] + 1
        if sizes[pair[0] - 1] > 0.1 * sizes[pair[1] - 1]:
            break
    else:
        raise InputError("thresholding did not separate two lungs. Give a lung mask, or leave the scan out.")
    columns = [np.nonzero(cores == core)[2].mean() for core in pair]
    markers = np.zeros(air.shape, np.int32)
    for side, core in zip((RIGHT, LEFT), pair[np.argsort(columns)], strict=True):
        markers[(cores == core) & (depth > min(7, depth[cores == core].max() - 1))] = side
    markers[_trachea(air, hu, float(np.mean(columns))) | _bowel_gas(air, markers)] = _NOT_LUNG
    return watershed(-depth, markers, mask=air)


def _bowel_gas(air: np.ndarray, lung_cores: np.ndarray) -> np.ndarray:
    """Pockets in the lowest third that only a thread joins to a lung."""
    pockets, count = ndimage.label(ndimage.binary_erosion(air))
    is_gas = np.bincount(pockets.ravel(), minlength=count + 1) > 250  # 2 ml
    is_gas[0] = is_gas[pockets[lung_cores > 0]] = is_gas[pockets[len(air) // 3 :]] = False
    return is_gas[pockets]


def _trachea(air: np.ndarray, hu: np.ndarray, midline: float) -> np.ndarray:
    """The largest stack of small, dark cross-sections near the midline in the upper half."""
    sections, count = ndimage.label(air & (hu < -750), _IN_PLANE)
    k, _, i = np.nonzero(sections)
    owner = sections[sections > 0]
    area = np.bincount(owner, minlength=count + 1)
    height, column = (np.bincount(owner, values, count + 1) / area.clip(1) for values in (k, i))
    fits = (area >= 10) & (area <= 200) & (np.abs(column - midline) < 15) & (height > len(air) / 2)
    stacks, count = ndimage.label(fits[sections])
    if not count:
        return np.zeros_like(air)
    return stacks == np.bincount(stacks.ravel())[1:].argmax() + 1
