"""Shared features, a proposal head and a false-positive head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from custom_nets.joint3d.boxes import STRIDE, anchors_at, decode, suppress
from custom_nets.joint3d.roi_pool import roi_max_pool
from custom_nets.layers import RARE_LOGIT, StrictModule, conv

NMS_IOU = 0.1
_BINS = 4


class JointDetector(StrictModule):
    """`forward` gives a logit and four offsets for each anchor of each cell; `refine` is the second stage.

    The encoder's levels are at strides 2, 4, 8 and so on, and the decoder climbs back to stride 4. The input's sides
    must be multiples of `multiple`. `roi_margin` widens each pooled box by that many voxels a side.
    """

    def __init__(
        self,
        *,
        stem_width: int,
        widths: Sequence[int],
        blocks: Sequence[int],
        up_width: int,
        decoder_widths: Sequence[int],
        decoder_blocks: Sequence[int],
        head_width: int,
        hidden_widths: Sequence[int],
        anchors: Sequence[float],
        roi_margin: float,
    ) -> None:
        super().__init__()
        self.anchors, self.roi_margin = [float(side) for side in anchors], float(roi_margin)
        self.multiple: int = 2 ** len(widths)
        strides = [2**level for level in range(1, len(widths) + 1)]
        counts = zip([*blocks, *decoder_blocks], [*strides, *strides[-2:0:-1]], strict=True)
        reach = 3 + sum(2 * count * stride for count, stride in counts) + self.multiple - STRIDE
        self.halo: int = -(-reach // self.multiple) * self.multiple  # No voxel further away changes a cell.

        self.pool: nn.Module = nn.MaxPool3d(2)
        self.stem = nn.Sequential(conv(3, 1, stem_width, strides=2), conv(3, stem_width, stem_width))
        self.encoders = nn.ModuleList(map(_blocks, [stem_width, *widths], widths, blocks))
        self.ups = nn.ModuleList(
            conv(3, inputs, up_width, 2, strides=2, padding=0, output_padding=0, is_transposed=True)
            for inputs in [widths[-1], *decoder_widths[:-1]]
        )
        joined = [up_width + skip for skip in widths[-2:0:-1]]
        self.decoders = nn.ModuleList(map(_blocks, joined, decoder_widths, decoder_blocks))

        last = nn.Conv3d(head_width, 5 * len(anchors), 1)
        nn.init.normal_(last.weight, std=0.01)
        last.bias = nn.Parameter(torch.tensor([RARE_LOGIT, 0, 0, 0, 0] * len(anchors)))
        self.proposal_head = nn.Sequential(nn.Conv3d(decoder_widths[-1], head_width, 1), nn.ReLU(inplace=True), last)
        sizes = [decoder_widths[-1] * _BINS**3, *hidden_widths]
        hidden = [layer for linear in map(nn.Linear, sizes, sizes[1:]) for layer in (linear, nn.ReLU(inplace=True))]
        self.false_positive_head = nn.Sequential(*hidden, nn.Linear(sizes[-1], 2 + 8))

    def forward(self, image: Tensor) -> Tensor:
        return self.proposal_head(self.features(image))

    def features(self, image: Tensor) -> Tensor:
        x = self.stem(image)
        skips: list[Tensor] = []
        for level, encoder in enumerate(self.encoders):
            if level > 1:
                skips.append(x)
            x = encoder(self.pool(x) if level > 0 else x)
        for up, decoder in zip(self.ups, self.decoders):  # noqa: B905 (TorchScript has no strict)
            x = decoder(torch.cat([up(x), skips.pop()], dim=1))
        return x

    def score_anchors(self, features: Tensor) -> Tensor:
        """[batch, anchor, 5]: the logit, then the offsets. Anchors are in the order of `anchors_at`."""
        return self.proposal_head(features).permute(0, 2, 3, 4, 1).reshape(len(features), -1, 5)

    def anchor_boxes(self, indices: Tensor, features: Tensor) -> Tensor:
        return anchors_at(indices, features.shape[2:], torch.tensor(self.anchors, device=indices.device))

    def best_boxes(self, scored: Tensor, features: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The logits and boxes of each image's `count` best anchors, best first."""
        logits, indices = scored[..., 0].float().topk(min(count, scored.shape[1]))
        offsets = scored.gather(1, indices[..., None].expand(-1, -1, 5))[..., 1:].float()
        return logits, decode(offsets, self.anchor_boxes(indices, features))

    def propose(self, scored: Tensor, features: Tensor, count: int, floor: float) -> list[tuple[Tensor, Tensor]]:
        """For each image, what suppression leaves of the best anchors whose logits reach `floor`."""
        proposals = []
        for logits, boxes in zip(*self.best_boxes(scored, features, count), strict=True):
            kept = kept_proposals(logits, boxes, floor)
            proposals.append((logits[kept], boxes[kept]))
        return proposals

    def refine(self, features: Tensor, boxes: Tensor, owners: Tensor) -> tuple[Tensor, Tensor]:
        """The second stage's logit that each box is a nodule, and its offsets from the box."""
        regions = torch.cat([boxes[:, :3], boxes[:, 3:] + 2 * self.roi_margin], dim=1)
        out = self.false_positive_head(roi_max_pool(features, regions, owners, _BINS).flatten(1)).float()
        return out[:, 1] - out[:, 0], out[:, 6:]


def kept_proposals(logits: Tensor, boxes: Tensor, floor: float) -> list[int]:
    """Of boxes that come best first, those that reach `floor` and that suppression leaves."""
    return suppress(boxes[logits >= floor], NMS_IOU)


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(conv(3, inputs, width), conv(3, width, width, relu=False))
        self.shortcut = nn.Identity() if inputs == width else conv(3, inputs, width, 1, relu=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def _blocks(inputs: int, width: int, count: int) -> nn.Module:
    return nn.Sequential(*(Residual(width if index else inputs, width) for index in range(count)))
