"""The U-Net frame that the three networks of the cascade fill with their own blocks."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from custom_nets.layers import RARE_LOGIT, StrictModule, conv

Block = Callable[[int, int], nn.Module]  # From input and output channels.
Run = Callable[[Tensor], Tensor]  # Stands in for a network's `forward`.


class SliceUNet(StrictModule):
    """Maps `slices_in` neighbouring slices, as channels, to `maps` logits for each of the middle `slices_out`.

    With `cell` above 1, each square of that many pixels a side becomes channels on the way in, and pixels again on
    the way out. With `dense`, each encoder level takes all earlier encoder maps, and each decoder level all earlier
    decoder maps. Height and width must be multiples of `multiple`.
    """

    def __init__(
        self,
        *,
        first: Block,
        down: Block,
        merge: Block | None,
        widths: Sequence[int],
        dense: bool,
        maps: int,
        slices_in: int,
        slices_out: int = 1,
        cell: int = 1,
        extra_inputs: int = 0,
    ) -> None:
        super().__init__()
        self.dense, self.maps, self.slices_in, self.slices_out, self.cell = dense, maps, slices_in, slices_out, cell
        self.multiple: int = cell * 2 ** (len(widths) - 1)
        self.pool: nn.Module = nn.MaxPool2d(2)
        self.first = first((slices_in + extra_inputs) * cell**2, widths[0])
        self.downs = nn.ModuleList(
            down(sum(widths[:level]) if dense else widths[level - 1], widths[level]) for level in range(1, len(widths))
        )
        self.ups, self.merges = nn.ModuleList(), nn.ModuleList()
        channels = widths[-1]
        for level, width in reversed(list(enumerate(widths))):
            earlier = sum(widths[level + 2 :]) if dense else 0
            stride = 1 if level == len(widths) - 1 else 2
            self.ups.append(conv(2, channels + earlier, width, strides=stride, is_transposed=True))
            self.merges.append(merge(2 * width, width) if merge else nn.Identity())
            channels = width if merge else 2 * width
        self.head = nn.Conv2d(channels, maps * slices_out * cell**2, 1)
        self.head.bias = nn.Parameter(torch.full([self.head.out_channels], RARE_LOGIT))

    def forward(self, image: Tensor) -> Tensor:
        x = self.first(self._to_cells(image))
        skips, gathered = [x], x
        for level, down in enumerate(self.downs):
            if level > 0:
                gathered = torch.cat([self.pool(gathered), x], dim=1) if self.dense else x
            x = down(gathered)
            skips.append(x)
        earlier: list[Tensor] = []
        for level, (up, merge) in enumerate(zip(self.ups, self.merges)):  # noqa: B905 (TorchScript has no strict)
            if self.dense and level > 1:
                grown = [F.interpolate(earlier[n], scale_factor=2.0 ** (level - 1 - n)) for n in range(level - 1)]
                x = torch.cat([x] + grown, dim=1)  # noqa: RUF005
            earlier.append(up(x))
            x = merge(torch.cat([earlier[-1], skips.pop()], dim=1))
        logits = self.head(x)
        return F.pixel_shuffle(logits, self.cell) if self.cell > 1 else logits

    def _to_cells(self, image: Tensor) -> Tensor:
        """As `pixel_unshuffle`, but straight into the channels-last layout, which saves a copy."""
        batch, channels, height, width = image.shape
        cells = image.reshape(batch, channels, height // self.cell, self.cell, width // self.cell, self.cell)
        return cells.permute(0, 2, 4, 1, 3, 5).flatten(3).permute(0, 3, 1, 2)

    @torch.jit.ignore
    def context(self) -> int:
        """The slices that it reads on either side of those that it labels."""
        return (self.slices_in - self.slices_out) // 2

    @torch.jit.ignore
    def label_stack(self, stack: Tensor, run: Run | None = None) -> Tensor:
        """From [batch, depth + 2 * context, height, width] to logits [batch, maps, depth, height, width]."""
        slabs = stack.unfold(1, self.slices_in, self.slices_out).movedim(-1, 2).flatten(0, 1)
        logits = (run or self)(slabs).unflatten(1, (self.maps, self.slices_out)).unflatten(0, (len(stack), -1))
        return logits.transpose(1, 2).flatten(2, 3)

    @torch.jit.ignore
    def label_range(self, volume: Tensor, start: int, stop: int, run: Run | None = None) -> Tensor:
        """Logits for these slices of [batch, depth, height, width]. Its first and last are repeated for context."""
        count, context = stop - start, self.context()
        index = torch.arange(start - context, stop + -count % self.slices_out + context, device=volume.device)
        stack = volume.index_select(1, index.clamp(0, volume.shape[1] - 1)).to(self.head.weight.dtype)
        return self.label_stack(stack, run)[:, :, :count]
