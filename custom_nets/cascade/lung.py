"""The inception-dense U-Net, which labels the right and the left lung."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from custom_nets.cascade.unet import SliceUNet
from custom_nets.layers import Branches, conv


class LungUNet(SliceUNet):
    def __init__(
        self, *, widths: Sequence[int], branch_width: int, dense: bool, slices_in: int, slices_out: int, cell: int
    ) -> None:
        super().__init__(
            first=partial(_inception, width=branch_width),
            down=partial(conv, 2, strides=2),
            merge=None,
            widths=widths,
            dense=dense,
            maps=2,
            slices_in=slices_in,
            slices_out=slices_out,
            cell=cell,
        )


def _inception(inputs: int, outputs: int, width: int) -> nn.Module:
    def branch(pairs: int) -> nn.Module:
        thin = [conv(2, width, width, kernel) for _ in range(pairs) for kernel in ((1, 3), (3, 1))]
        return nn.Sequential(conv(2, inputs, width, 1), *thin)

    return nn.Sequential(Branches(map(branch, range(3))), conv(2, 3 * width, outputs, 1))
