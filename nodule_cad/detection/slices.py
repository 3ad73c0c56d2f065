"""Running a 2D network over a stack of slices, a few at a time."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from custom_nets.cascade.unet import SliceUNet
from nodule_cad.detection.runtime import Loaded, retrying_smaller

_CELLS_AT_ONCE = {"cpu": 40_000, "cuda": 2_000_000}  # On a processor, the maps should stay in the cache.
_WIDTH_STEP = 32  # Each new shape costs a compilation, so there should be few.
_NOTHING = -20.0


def label_slices(network: Loaded, image: Tensor, wanted: Tensor | None = None) -> Tensor:
    """From [depth, height, width] to logits [map, depth, height, width].

    A processor cuts the slices to the box around `wanted`. A GPU would lose more by telling the host where that is.
    """
    wanted = wanted if image.is_cpu else None
    _, height, width = image.shape
    slabs = max(1, _CELLS_AT_ONCE[image.device.type] * network.module.cell**2 // (height * width))
    return retrying_smaller(partial(_label, network, image, wanted), slabs)


def _label(network: Loaded, image: Tensor, wanted: Tensor | None, slabs_at_once: int) -> Tensor:
    module: SliceUNet = network.module
    depth, count = len(image), slabs_at_once * module.slices_out
    logits = torch.full((module.maps, *image.shape), _NOTHING, dtype=module.head.weight.dtype, device=image.device)
    for start in range(0, depth, count):
        stop, j, i = min(start + count, depth), slice(None), slice(None)
        if wanted is not None:
            plane = wanted[start:stop].view(torch.uint8).amax(dim=0).numpy()
            if not plane.any():
                continue
            j, i = (_span(plane.max(axis=axis), module.multiple) for axis in (1, 0))
        logits[:, start:stop, j, i] = module.label_range(image[None, :, j, i], start, stop, network.run)[0]
    return logits


def _span(filled: np.ndarray, multiple: int) -> slice:
    first, last = np.flatnonzero(filled)[[0, -1]].tolist()
    start = first - first % multiple
    size = min(len(filled), (last - start) // _WIDTH_STEP * _WIDTH_STEP + _WIDTH_STEP)
    start = min(start, len(filled) - size)
    return slice(start, start + size)
