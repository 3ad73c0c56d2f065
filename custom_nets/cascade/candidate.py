"""The U-Net of inception and dilated-convolution blocks, which marks all that might be a nodule."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from custom_nets.cascade.unet import SliceUNet
from custom_nets.layers import Branches, conv


class CandidateUNet(SliceUNet):
    def __init__(self, *, widths: Sequence[int], dense: bool, slices_in: int, slices_out: int, cell: int) -> None:
        super().__init__(
            first=partial(_encoder_block, stride=1),
            down=partial(_encoder_block, stride=2),
            merge=_decoder_block,
            widths=widths,
            dense=dense,
            maps=1,
            slices_in=slices_in,
            slices_out=slices_out,
            cell=cell,
        )


def _encoder_block(inputs: int, width: int, stride: int) -> nn.Module:
    half = width // 2
    deep = nn.Sequential(conv(2, width, half, 1), conv(2, half, half, (1, 3)), conv(2, half, half, (3, 1)))
    return nn.Sequential(
        conv(2, inputs, width, strides=stride),
        Branches([conv(2, width, half, 1), deep]),
        conv(2, 2 * half, width, 1),
        conv(2, width, width, dilation=2),
    )


def _decoder_block(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(conv(2, inputs, width, dilation=2), conv(2, width, width, dilation=2))
