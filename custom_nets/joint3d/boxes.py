"""Cubes as rows of (k, j, i, side), in input voxels about voxel centres."""

from collections.abc import Sequence

import torch
from torch import Tensor

STRIDE = 4
_MAX_LOG_SCALE = 3.0


def anchors_at(indices: Tensor, cells: Sequence[int], sides: Tensor) -> Tensor:
    """The anchors with these flat indices into [k, j, i, size]. A cell's centre is at 4n + 1.5."""
    cell = indices // len(sides)
    kji = torch.stack([cell // (cells[1] * cells[2]), cell // cells[2] % cells[1], cell % cells[2]], dim=-1)
    return torch.cat([kji * STRIDE + (STRIDE - 1) / 2, sides[indices % len(sides), None]], dim=-1)


def encode(boxes: Tensor, anchors: Tensor) -> Tensor:
    """The offsets of Eq. 2."""
    side = anchors[..., 3:]
    return torch.cat([(boxes[..., :3] - anchors[..., :3]) / side, (boxes[..., 3:] / side).log()], dim=-1)


def decode(offsets: Tensor, anchors: Tensor) -> Tensor:
    side = anchors[..., 3:]
    scale = offsets[..., 3:].clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()
    return torch.cat([anchors[..., :3] + offsets[..., :3] * side, scale * side], dim=-1)


def iou(first: Tensor, second: Tensor) -> Tensor:
    """Intersection over union of every pair, as [len(first), len(second)]."""
    a, b = first[:, None, 3], second[None, :, 3]
    reach, smaller = (a + b) / 2, torch.minimum(a, b)
    shared = torch.ones_like(reach)
    for axis in range(3):
        shared *= (reach - (first[:, None, axis] - second[None, :, axis]).abs()).clamp_(min=0).minimum(smaller)
    return shared / (a**3 + b**3 - shared)


def suppress(boxes: Tensor, threshold: float) -> list[int]:
    """Non-maximum suppression. The boxes come best first; returns the indices of those that stay."""
    overlaps = (iou(boxes, boxes) > threshold).cpu().numpy()
    kept: list[int] = []
    for index, row in enumerate(overlaps):
        if not row[kept].any():
            kept.append(index)
    return kept
