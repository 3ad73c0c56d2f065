"""A small 3D U-Net that divides one lung into its lobes."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from custom_nets.layers import StrictModule, conv


class LobeUNet(StrictModule):
    """From [batch, 2, depth, height, width] to logits of the upper, middle and lower lobe, at half that resolution.

    The first channel is the image. The second is 1 in a right lung, and -1 in a left one that was mirrored to look
    like a right one. Each side must be a multiple of `multiple`.
    """

    def __init__(self, *, widths: Sequence[int], convolutions: Sequence[int]) -> None:
        super().__init__()
        self.multiple = 2 ** len(widths)
        self.down = nn.ModuleList(
            nn.Sequential(
                conv(3, inputs, width, strides=2 if level else 1), *(conv(3, width, width) for _ in range(count - 1))
            )
            for level, ((inputs, width), count) in enumerate(zip(pairwise([13, *widths]), convolutions, strict=True))
        )
        self.narrow = nn.ModuleList(conv(3, wide, width, 1) for wide, width in pairwise(widths[::-1]))
        self.up = nn.ModuleList(conv(3, width, width) for width in reversed(widths[:-1]))
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x: Tensor) -> Tensor:
        cells = _cells(x)
        skips: list[Tensor] = []
        for level in self.down:
            cells = level(cells)
            skips.append(cells)
        skips.pop()
        for narrow, up in zip(self.narrow, self.up):  # noqa: B905 (TorchScript has no strict)
            cells = up(skips.pop() + F.interpolate(narrow(cells), scale_factor=2.0))
        upper, middle, lower = self.head(cells).unbind(1)
        is_left = x[:, 1].flatten(1).amin(dim=1)[:, None, None, None] < 0
        return torch.stack([upper, middle.masked_fill(is_left, -30.0), lower], dim=1)


def _cells(x: Tensor) -> Tensor:
    """For each 2x2x2 cell: its eight voxels, its side, its share of lung, and its place from the lung's centre."""
    black, white = 0.11, 0.39  # About -1000 and -500 HU in the lung window. Fissures are faint, and lie between.
    image = ((x[:, 0] - black) / (white - black)).clamp(0, 1) * x[:, 1].abs()
    channels = [image[:, corner // 4 :: 2, corner // 2 % 2 :: 2, corner % 2 :: 2] for corner in range(8)]
    side = x[:, 1, ::2, ::2, ::2]
    channels += [side, side.abs()]
    lung, unit_cells = side.abs().float(), 20
    for axis in (1, 2, 3):
        profile = lung.sum([axis % 3 + 1, (axis + 1) % 3 + 1], keepdim=True)
        steps = torch.ones_like(profile).cumsum(axis)
        center = (profile * steps).sum(axis, keepdim=True) / profile.sum(axis, keepdim=True).clamp(min=1)
        channels.append(((steps - center) / unit_cells * lung).to(x.dtype))
    return torch.stack(channels, dim=-1).permute(0, 4, 1, 2, 3)
