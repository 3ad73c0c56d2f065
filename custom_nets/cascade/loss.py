"""The cascade's joint loss: squared error, perceptual distance and the modified Dice."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_SURELY_NOT = -20.0
_HALF_LOSS_PIXELS = 50.0  # An empty slice with this many pixels marked costs half of the bounded loss.


def modified_dice(predicted: Tensor, target: Tensor, *, bounded: bool) -> Tensor:
    """Eq. 7 over the last two axes: Dice loss where there is something to find, else the sum of the prediction.

    That sum starts near the number of pixels. `bounded` squeezes it under 1, the range of the other case.
    """
    marked, wanted = predicted.sum((-2, -1)), target.sum((-2, -1))
    dice = 1 - 2 * (predicted * target).sum((-2, -1)) / (marked + wanted).clamp(min=1e-6)
    return torch.where(wanted > 0, dice, marked / (marked + _HALF_LOSS_PIXELS) if bounded else marked).mean()


class SegmentationLoss(nn.Module):
    """Eq. 3, and a cross-entropy term that the paper lacks. A weight of 0 leaves a term out.

    The cross entropy takes the target's pixels and the hardest `hard_share` of the others.
    """

    def __init__(
        self,
        *,
        mse: float,
        perceptual: float,
        dice: float,
        bounded: bool,
        cross_entropy: float = 0.0,
        hard_share: float = 1.0,
        vgg: nn.Module | None = None,
    ) -> None:
        super().__init__()
        if perceptual and vgg is None:
            raise ValueError("The perceptual term needs a trained VGG-19.")
        self.mse, self.perceptual, self.dice, self.cross_entropy = mse, perceptual, dice, cross_entropy
        self.bounded, self.hard_share, self.vgg = bounded, hard_share, vgg

    def forward(self, logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
        """Maps of one shape, the last two axes being a slice. Pixels whose `weight` is 0 are ignored."""
        logits = logits.float()
        weight = torch.ones_like(logits) if weight is None else weight.expand_as(logits)
        predicted, wanted = logits.sigmoid() * weight, target * weight
        loss = self.mse * F.mse_loss(predicted, wanted)
        if self.dice:
            loss = loss + self.dice * modified_dice(predicted, wanted, bounded=self.bounded)
        if self.perceptual and self.vgg is not None:
            ours, theirs = (self.vgg(maps.reshape(-1, 1, *maps.shape[-2:])).float() for maps in (predicted, wanted))
            loss = loss + self.perceptual * (ours - theirs).square().sum(1).mean()
        if self.cross_entropy:
            loss = loss + self.cross_entropy * self._cross_entropy(logits, target, weight)
        return loss

    def _cross_entropy(self, logits: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        errors = F.binary_cross_entropy_with_logits(logits, target, reduction="none") * weight
        if self.hard_share >= 1:
            return errors.mean()
        inside = target > 0
        sizes = inside.flatten(1).sum(1).clamp(min=1)
        found = ((errors * inside).flatten(1).sum(1) / sizes).mean()  # A small nodule counts as much as a large one.
        others = (errors * ~inside).flatten()
        return found + others.topk(max(1, int(self.hard_share * len(others))), sorted=False).values.mean()


def weighted_loss(loss: Callable[..., Tensor], logits: Tensor, target: Tensor, weight: Tensor | None = None) -> Tensor:
    """For any loss of logits and a target, each [batch, channel, ...], such as MONAI's.

    Those take no weights, so a pixel whose `weight` is 0 is shown to them as background that was rightly left out.
    """
    if isinstance(loss, SegmentationLoss):
        return loss(logits, target, weight)
    logits = logits.float()
    if weight is not None:
        logits, target = logits.masked_fill(weight == 0, _SURELY_NOT), target * weight
    return loss(logits, target).mean()
