"""The U-Net with multi-resolution convolutions and multi-scale pooling, which judges and outlines candidates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from custom_nets.cascade.unet import SliceUNet
from custom_nets.layers import Branches, conv


class DeterminerUNet(SliceUNet):
    """Its last input channel is the middle slice times the candidate's map. Before it come `slices_in` plain slices.

    The first map is the verdict: is this a nodule? The last is the outline, as if it were. A single map is both.
    """

    def __init__(self, *, widths: Sequence[int], dense: bool, slices_in: int, maps: int) -> None:
        super().__init__(
            first=_block,
            down=lambda inputs, width: nn.Sequential(_multi_scale_pool(inputs, width), _multi_resolution(width)),
            merge=lambda inputs, width: nn.Sequential(conv(2, inputs, width, 1), _multi_resolution(width)),
            widths=widths,
            dense=dense,
            maps=maps,
            slices_in=slices_in,
            extra_inputs=1,
        )
        self.multiple *= 2  # The deepest block halves each axis once more.

    @torch.jit.ignore
    def slabs(self, image: Tensor, candidate: Tensor, positions: list[int]) -> Tensor:
        """Inputs for slices of [batch, depth, height, width], by batch and then position. The ends are repeated."""
        middle = torch.tensor(positions, device=image.device)
        around = middle[:, None] + torch.arange(self.slices_in, device=image.device) - self.slices_in // 2
        handed_over = (image[:, middle] * candidate[:, middle])[:, :, None]
        return torch.cat([image[:, around.clamp(0, image.shape[1] - 1)], handed_over], dim=2).flatten(0, 1)

    @torch.jit.ignore
    def verdict(self, logits: Tensor) -> Tensor:
        """One logit for the candidate in the middle of each slab."""
        j, i = logits.shape[2] // 2, logits.shape[3] // 2
        return logits[:, 0, j - 1 : j + 1, i - 1 : i + 1].float().mean((1, 2))


def _block(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(conv(2, inputs, width), _multi_resolution(width))


def _multi_resolution(width: int) -> nn.Module:
    routes = (
        nn.Sequential(conv(2, width, inner, strides=stride), conv(2, inner, width, strides=stride, is_transposed=True))
        for inner, stride in ((width, (1, 1)), (2 * width, (2, 1)), (2 * width, (1, 2)))
    )
    return nn.Sequential(Branches(routes), conv(2, 3 * width, width, 1))


def _multi_scale_pool(inputs: int, width: int) -> nn.Module:
    quarter = width // 4
    return Branches(
        nn.Sequential(conv(2, inputs, quarter, kernel, strides=2, padding=padding), conv(2, quarter, quarter, 1))
        for kernel, padding in ((2, 0), (3, 1), (4, 1), (5, 2))
    )
