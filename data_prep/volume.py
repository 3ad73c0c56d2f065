"""A tensor with its grid, and resampling on the tensor's own device."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_prep.geometry import Box, Grid

AIR_HU = -1024
WINDOW_HU = (-1200.0, 600.0)
# On a processor, slabs that stay in the cache are several times faster than whole volumes. A GPU wants few steps.
_SLAB_VOXELS = {True: 1 << 20, False: 1 << 25}


def normalize(hu: Tensor) -> Tensor:
    """What every network sees, in training and inference: the lung window as 0 to 1."""
    low, high = WINDOW_HU
    return hu.sub(low).div_(high - low).clamp_(0, 1)


@dataclass(frozen=True, eq=False)
class Volume:
    data: Tensor
    grid: Grid

    def to(self, device: torch.device) -> Volume:
        return Volume(self.data.to(device), self.grid)

    def crop(self, box: Box) -> Volume:
        return Volume(self.data[box], self.grid.crop(box))

    def numpy(self) -> np.ndarray:
        return self.data.cpu().numpy()

    def resample(self, target: Grid, *, nearest: bool = False, fill: float | None = None) -> Tensor:
        """Values on another grid: float32 by linear interpolation, or the nearest in their own type.

        Points outside the volume take `fill`, or the closest voxel's value when it is None.
        """
        matrix = target.index_map_to(self.grid)
        drift = np.abs(matrix[:3, :3]) * target.shape
        order = drift.argmax(axis=0)
        parallel = len(set(order)) == 3 and drift.sum() - drift.max(axis=0).sum() < 0.02
        result = self.data.new_empty(target.shape, dtype=None if nearest else torch.float32)
        read_plane = drift[:, 1].max() * drift[:, 2].max()  # A coarser grid reads more voxels than it has.
        depth = max(1, int(_SLAB_VOXELS[self.data.is_cpu] // max(1, target.shape[1] * target.shape[2], read_plane)))
        for start in range(0, target.shape[0] if result.numel() else 0, depth):
            slab = result[start : start + depth]
            indices = [np.arange(start, start + len(slab)), np.arange(target.shape[1]), np.arange(target.shape[2])]
            if parallel:
                lines = [indices[axis] * matrix[row, axis] + matrix[row, 3] for axis, row in enumerate(order)]
                slab.copy_(_along_axes(self.data.permute(*order.tolist()), lines, nearest, fill))
            else:
                slab.copy_(_at_points(self.data, matrix, indices, nearest, fill))
        return result


def _along_axes(data: Tensor, lines: list[np.ndarray], nearest: bool, fill: float | None) -> Tensor:
    """Interpolate one axis at a time, the one that shrinks most first."""
    sizes = data.shape
    inside = [np.clip(line.round(3), 0, size - 1) for line, size in zip(lines, sizes, strict=True)]
    starts = [int(line.min()) for line in inside]
    data = data[tuple(slice(start, int(np.ceil(line.max())) + 1) for start, line in zip(starts, inside, strict=True))]
    for axis in sorted(range(3), key=lambda axis: (axis == 2) * 0.7 + len(lines[axis]) / data.shape[axis]):
        line = inside[axis] - starts[axis]
        if nearest:  # Ties go to the same side in the patient, whichever way the array is flipped.
            data = _take(data, axis, np.round(line + (1e-4 if lines[axis][-1] >= lines[axis][0] else -1e-4)))
        elif (weight := line % 1).any():
            share = torch.from_numpy(weight.astype(np.float32)).to(data.device).view(-1, *[1] * (2 - axis))
            data = _take(data, axis, np.floor(line)).float().lerp_(_take(data, axis, np.ceil(line)).float(), share)
        else:
            data = _take(data, axis, line)
    if fill is not None:
        for axis, (line, size) in enumerate(zip(lines, sizes, strict=True)):
            outside = np.flatnonzero((line < -0.501) | (line > size - 0.499))
            data.index_fill_(axis, torch.from_numpy(outside).to(data.device), fill)
    return data


def _take(data: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    index = torch.from_numpy(positions.astype(np.int64)).to(data.device)
    if axis == 2:  # On the last axis, gather is several times faster than index_select.
        return data.gather(2, index.expand(*data.shape[:2], -1))
    return data.index_select(axis, index)


def _at_points(
    data: Tensor, matrix: np.ndarray, indices: list[np.ndarray], nearest: bool, fill: float | None
) -> Tensor:
    """Interpolate on an oblique or sheared grid."""
    affine = torch.from_numpy(matrix[:3]).float().to(data.device)
    k, j, i = (torch.from_numpy(line).to(affine)[:, None] * affine[:, axis] for axis, line in enumerate(indices))
    points = (k + affine[:, 3])[:, None, None] + j[:, None] + i
    last = affine.new_tensor(data.shape) - 1
    corners = points[:: max(len(k) - 1, 1), :: max(len(j) - 1, 1), :: max(len(i) - 1, 1)].reshape(-1, 3)
    low = corners.amin(0).floor().clamp(min=0).minimum(last)
    high = corners.amax(0).ceil().clamp(min=0).minimum(last)
    part = data[tuple(slice(int(a), int(b) + 1) for a, b in zip(low, high, strict=True))].float()
    unit = ((points - low) * (2 / (high - low).clamp(min=1)) - 1).flip(-1)
    mode = "nearest" if nearest else "bilinear"
    values = F.grid_sample(part[None, None], unit[None], mode, padding_mode="border", align_corners=True)[0, 0]
    if fill is not None:
        values.masked_fill_(((points < -0.501) | (points > last + 0.501)).any(-1), fill)
    return values
