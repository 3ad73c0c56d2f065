"""Finding the lungs."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from custom_nets import LungUNet
from data_prep.errors import InputError, NoLungsError
from data_prep.geometry import Grid, bounding_box
from data_prep.volume import Volume, normalize
from nodule_cad.detection.finite import FiniteCheck
from nodule_cad.detection.lung_mask import Lungs
from nodule_cad.detection.runtime import Loaded
from nodule_cad.detection.slices import label_slices

_AERATED_HU, _MIN_AERATED_SHARE = -500, 0.25
_SOFT_TISSUE_HU, _MIN_WALL_SHARE = 200, 0.25
_VOTE_VOXELS = 11
_TALL_MM = 200


@dataclass(frozen=True, kw_only=True)
class LungStage:
    """Under `min_litres` there are no lungs in view. A piece under `smallest_piece` of the largest is dropped."""

    step_mm: int
    min_litres: float
    smallest_piece: float

    def __call__(self, network: Loaded[LungUNet], volume: Volume) -> Lungs:
        multiple = (network.module.slices_out, network.module.multiple, network.module.multiple)
        grid = Grid.covering(volume.grid.bounds_lps_mm, self.step_mm, multiple).snapped_to(volume.grid)
        hu = volume.resample(grid)
        check = FiniteCheck("lung")
        logits = check.record(label_slices(network, normalize(hu), hu > _AERATED_HU))
        (right, left), hu = check.transfer_to_host(logits.float().sigmoid_(), hu)
        lung = (right + left).clamp_(max=1)
        pieces, _ = ndimage.label((lung[::2, ::2, ::2] > 0.5).numpy())
        sizes = np.bincount(pieces.ravel(), minlength=2)
        sizes[0] = 0
        kept = (sizes > self.smallest_piece * sizes.max())[pieces]
        near, coarse = ndimage.maximum_filter(kept, 5), hu[::2, ::2, ::2].numpy()
        litres = kept.sum() * 8 * grid.voxel_mm3 / 1e6
        if not litres or litres < self.min_litres or not _are_lungs(coarse[kept], coarse[near & ~kept]):
            raise NoLungsError(
                "no lungs are in view. Give a chest CT, or set search_region to whole for a cropped volume."
            )
        half = bounding_box(kept, margin=4)
        box = tuple(slice(2 * part.start, 2 * part.stop) for part in half)
        lung, side = lung[box].contiguous(), right[box] - left[box]
        lung *= _doubled(near[half], lung)
        _fill_holes(lung)
        # A patch that is taken for the other lung is outvoted by its surroundings.
        side += 3 * _doubled(ndimage.uniform_filter(side[::2, ::2, ::2].numpy(), _VOTE_VOXELS), side)
        lungs = Lungs(Volume(lung.copysign_(side), grid.crop(box)), _halved(hu, grid))
        _check_orientation(lungs)
        return _as_one_lung(lungs) if lungs.shape.is_one_piece else lungs


def _check_orientation(lungs: Lungs) -> None:
    """A header that turns the chest over has most likely swapped its sides too."""
    shape = lungs.shape
    if not shape.has_two_lungs:
        return
    # The lung bases alone also widen upwards, so a short scan that is cut at the top proves nothing.
    can_tell = shape.height_mm >= _TALL_MM or not shape.lung[-2:].any()
    upside_down = can_tell and shape.is_wider_at_the_top
    if upside_down or shape.has_spine_in_front:
        raise InputError(
            f"by its header the chest is {'upside down' if upside_down else 'back to front'}, so its sides cannot be "
            "trusted. Export it again with the orientation and the patient position that it was scanned in."
        )


def _as_one_lung(lungs: Lungs) -> Lungs:
    """A lung that is alone in view takes the side that most of it was given."""
    field = lungs.field
    return Lungs(Volume(field.data.copysign(field.data.sum()), field.grid), lungs.chest)


def _halved(hu: Tensor, grid: Grid) -> Volume:
    mean = F.avg_pool3d(hu[None], 2, ceil_mode=True)[0]
    return Volume(mean, Grid.axial(mean.shape, grid.lps_from_kji([0.5] * 3), 2 * grid.spacing_kji_mm))


def _doubled(coarse: np.ndarray, like: Tensor) -> Tensor:
    return F.interpolate(torch.from_numpy(coarse).to(like)[None, None], scale_factor=2)[0, 0, : len(like)]


def _fill_holes(lung: Tensor) -> None:
    """What a lung encloses belongs to it."""
    pieces, _ = ndimage.label(np.pad((lung <= 0.5).numpy(), 1, constant_values=True))
    lung.masked_fill_(torch.from_numpy(pieces[1:-1, 1:-1, 1:-1] > 1), 1)


def _are_lungs(inside_hu: np.ndarray, around_hu: np.ndarray) -> bool:
    """Lungs hold air and lie in soft tissue. The network alone would take a hollow skull for them."""
    return bool(
        np.mean(inside_hu < _AERATED_HU) >= _MIN_AERATED_SHARE
        and np.sum(np.abs(around_hu) < _SOFT_TISSUE_HU) >= _MIN_WALL_SHARE * len(around_hu)
    )
