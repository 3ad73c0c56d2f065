"""3D region-of-interest max pooling."""

import torch
import torch.nn.functional as F
from torch import Tensor

from custom_nets.joint3d.boxes import STRIDE

_GPU_SPAN = 5  # Cells of a bin, a side. That is all of them for a box of up to 64 voxels.


def roi_max_pool(features: Tensor, boxes: Tensor, owners: Tensor, bins: int) -> Tensor:
    """The maximum in each of bins^3 parts of each box, as [box, bin, channel]. `owners` index the batch.

    A bin holds every cell that it touches. The parts of a box outside the map repeat the map's edge.
    """
    _, channels, depth, height, width = features.shape
    steps = torch.arange(bins + 1, device=boxes.device) / bins - 0.5
    edges = (boxes[:, :3, None] + 0.5 + steps * boxes[:, 3, None, None]) / STRIDE
    last = torch.tensor([depth, height, width], device=boxes.device)[:, None] - 1
    low = edges[..., :-1].floor().long().clamp(min=0).minimum(last)
    high = (edges[..., 1:].ceil().long() - 1).minimum(last).maximum(low)
    table = features.permute(0, 2, 3, 4, 1).reshape(-1, channels)
    if table.requires_grad:  # On CUDA, this pooling has no backward pass in bf16.
        table = table.float()

    def pooled(low: Tensor, high: Tensor, owners: Tensor, span: int) -> Tensor:
        """From `span` cells a side of each bin: all of them, or in a wider bin some at even steps."""
        steps = torch.arange(span, device=low.device) * (high - low)[..., None].clamp(min=span - 1) // max(span - 1, 1)
        k, j, i = (low[..., None] + steps).minimum(high[..., None]).unbind(1)
        k = (k + owners[:, None, None] * depth) * (height * width)
        cells = k[:, :, None, None, :, None, None] + (j * width)[:, None, :, None, None, :, None]
        cells = cells + i[:, None, None, :, None, None, :]
        return F.embedding_bag(cells.reshape(-1, span**3), table, mode="max").view(len(low), bins**3, channels)

    if not (boxes.is_cpu or table.requires_grad):  # A GPU would have to stop to tell how wide its bins are.
        return pooled(low, high, owners, _GPU_SPAN)
    spans = (high - low).amax(dim=(1, 2)) + 1
    if table.requires_grad:
        return pooled(low, high, owners, int(spans.max()))
    result = table.new_empty(len(boxes), bins**3, channels)
    for span in spans.unique().tolist():  # Most boxes are small, and one large box would make all as slow.
        alike = spans == span
        result[alike] = pooled(low[alike], high[alike], owners[alike], span)
    return result
