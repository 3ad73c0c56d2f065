"""Matching small blocks of one image in another, so that neighbouring blocks move alike.

Images are tensors indexed [k, j, i], and all lengths are in their voxels.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

_FLAT = 0.015  # In thousands of HU. Less contrast than this is not blown up.
_PULLS = (0.002, 0.006, 0.02, 0.06)  # Score lost for each squared voxel between a block's shift and its neighbours'.
_BLOCKS_AT_ONCE = 128
_TAIL, _BAND = 4, 24  # A Gaussian ends after so many deviations, and is applied to so many planes at once.


def blurred(values: Tensor, sigma: float) -> Tensor:
    """A Gaussian mean along the last three axes."""
    shape = values.shape
    along_i = _mixed(values.reshape(-1, shape[-1]).T, sigma).T
    along_j = _mixed(along_i.reshape(-1, *shape[-2:]), sigma)
    return _mixed(along_j.view(-1, shape[-3], shape[-2] * shape[-1]), sigma).view(shape)


def _mixed(values: Tensor, sigma: float) -> Tensor:
    """Blurred along the axis before the last, a band at a time, since most of the matrix is 0."""
    size, reach, mixed = values.shape[-2], int(_TAIL * sigma) + 1, torch.empty_like(values)
    for start in range(0, size, _BAND):
        near = slice(max(start - reach, 0), start + _BAND + reach)
        mixed[..., start : start + _BAND, :] = (
            _gaussian(size, sigma)[start : start + _BAND, near] @ values[..., near, :]
        )
    return mixed


def weighted_blur(values: Tensor, weights: Tensor, sigma: float) -> Tensor:
    return blurred(values * weights, sigma) / (blurred(weights, sigma) + 1e-6)


def pattern(image: Tensor, in_view: Tensor, sigma: float = 1.5) -> Tensor:
    """The image's detail, with the same contrast everywhere, so that small vessels count as much as the pleura."""
    detail = (image - weighted_blur(image, in_view, sigma)) * in_view
    return detail * (blurred(detail.square(), sigma) + _FLAT**2).rsqrt_()


def best_shift(fixed: Tensor, moving: Tensor) -> Tensor:
    """Where the first voxel of `fixed` lies in `moving`, when the two agree best as wholes."""
    size = [ours + theirs for ours, theirs in zip(fixed.shape, moving.shape, strict=True)]
    scores = torch.fft.irfftn(torch.fft.rfftn(moving, size) * torch.fft.rfftn(fixed, size).conj(), size)
    best = torch.stack(torch.unravel_index(scores.argmax(), size))
    return torch.where(best < torch.tensor(moving.shape), best, best - torch.tensor(size))


def block_shifts(fixed: Tensor, moving: Tensor, wanted: Tensor, *, every: int, side: int, reach: int) -> Tensor:
    """How far the block about `every` so many voxels has moved, as [3, k, j, i] on that lattice.

    Only the blocks that are `wanted` are matched. The others follow them.
    """
    used = wanted[::every, ::every, ::every] > 0.5
    if not used.any():
        return torch.zeros(3, *used.shape)
    scores = _scores(fixed, moving, used.nonzero() * every, side, reach)
    line = torch.arange(-reach, reach + 1).float()
    shifts, lengths = (shifts := torch.cartesian_prod(line, line, line)), shifts.square().sum(dim=1)

    def on_lattice(rows: Tensor) -> Tensor:
        lattice = torch.zeros(rows.shape[1], *used.shape)
        lattice[:, used] = rows.T
        return lattice

    # A block alone often fits several places. Its neighbours' scores decide between them.
    shared = weighted_blur(on_lattice(scores), used.float(), 1.0)[:, used].T
    best = (shared - _PULLS[0] / 4 * lengths).argmax(dim=1)
    for pull in _PULLS:
        trust = on_lattice(scores.gather(1, best[:, None]).clamp(min=0.05) ** 2)[0]
        usual = weighted_blur(on_lattice(shifts[best]), trust, 1.0)[:, used].T
        best = torch.addmm(scores - pull * lengths, usual, shifts.T, alpha=2 * pull).argmax(dim=1)
    trust = on_lattice(scores.gather(1, best[:, None]).clamp(min=0.05) ** 2)[0]
    return _filled_in(on_lattice(shifts[best] + _to_the_peak(scores, best, reach)), trust)


def _scores(fixed: Tensor, moving: Tensor, centers: Tensor, side: int, reach: int) -> Tensor:
    """For each block and shift, about 1 for a perfect match and 0 for none."""
    wide, count = side + 2 * reach, 2 * reach + 1
    size = [wide + wide % 2] * 3  # The transform is faster on even sides.
    blocks, around = _cubes(fixed, side), _cubes(moving, size[0], middle=wide // 2)
    scores = []
    for k, j, i in (part.T for part in centers.split(_BLOCKS_AT_ONCE)):
        block = blocks[k, j, i]
        products = torch.fft.irfftn(torch.fft.rfftn(around[k, j, i], size) * torch.fft.rfftn(block, size).conj(), size)
        energy = block.square().sum(dim=(1, 2, 3)) + 0.05 * side**3
        scores.append(products[:, :count, :count, :count].flatten(1) / energy[:, None])
    return torch.cat(scores)


def _cubes(image: Tensor, side: int, middle: int | None = None) -> Tensor:
    """A view whose item [k, j, i] is the cube that has that voxel at `middle`."""
    before = side // 2 if middle is None else middle
    return F.pad(image, (before, side - before) * 3).unfold(0, side, 1).unfold(1, side, 1).unfold(2, side, 1)


def _to_the_peak(scores: Tensor, best: Tensor, reach: int) -> Tensor:
    """The fraction of a voxel to the top of a parabola through the best shift and its two neighbours, on each axis."""
    count = 2 * reach + 1
    strides, peak = torch.tensor([count**2, count, 1]), scores.gather(1, best[:, None])
    position = best[:, None] // strides % count
    inner = (position > 0) & (position < count - 1)
    before, after = (scores.gather(1, best[:, None] + sign * strides * inner) for sign in (-1, 1))
    return ((after - before) / (2 * (2 * peak - before - after).clamp(min=1e-3))).clamp(-0.5, 0.5)


def _filled_in(shifts: Tensor, trust: Tensor) -> Tensor:
    """Smooth, and carried on from ever further away where no block is near."""
    both = torch.cat([shifts * trust, trust.expand_as(shifts[:1])])
    sums = blurred(both, 0.7) + 0.02 * blurred(both, 2) + 0.0004 * blurred(both, 8)
    return sums[:3] / (sums[3] + 1e-12)


@lru_cache(maxsize=256)
def _gaussian(size: int, sigma: float) -> Tensor:
    """As a matrix, which is faster than a convolution at these sizes."""
    distance = (torch.arange(size)[:, None] - torch.arange(size)).abs() / sigma
    weights = torch.exp(-(distance**2) / 2) * (distance < _TAIL)
    return weights / weights.sum(dim=1, keepdim=True)
