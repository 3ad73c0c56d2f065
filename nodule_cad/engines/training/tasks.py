"""What each network learns from a batch of patches."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from custom_nets import CandidateUNet, DetectorLoss, DeterminerUNet, JointDetector, LobeUNet, LungUNet
from custom_nets.cascade.chain import HAND_OVERS, Cascade, candidate_ball
from custom_nets.cascade.loss import weighted_loss
from custom_nets.joint3d.loss import IGNORE_MARGIN
from data_prep.errors import InputError
from data_prep.sampling.hard_places import Place
from nodule_cad import options
from nodule_cad.engines.training.patches import Batch, middle

_TYPICAL_VOXELS = 6.0
_REACH_VOXELS = 4.0  # Any place has an anchor this near.

Loss = Callable[..., Tensor]  # `SegmentationLoss`, or any that takes logits and a target, such as MONAI's.


class Step(NamedTuple):
    """`mistaken` has each patch's most probable false positive. A U-Net's `logits` and `label` are for metrics."""

    loss: Tensor
    mistaken: list[tuple[Place, float]]
    logits: Tensor | None = None
    label: Tensor | None = None


class Task(Protocol):
    def __call__(self, network: Any, batch: Batch) -> Step: ...


@dataclass(frozen=True)
class DetectorTask:
    """The first `proposal_share` of the epochs train the proposals alone, and the rest both stages.

    `consistency` weighs how far the scores differ between two views of one place.
    """

    loss: DetectorLoss
    proposal_share: float
    consistency: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.loss, DetectorLoss):
            raise InputError("The 3D detector learns boxes, so its loss must be a custom_nets.DetectorLoss.")

    def __call__(self, network: JointDetector, batch: Batch) -> Step:
        features = batch.inferer(batch.images[:, None], network.features)
        nodules = [patch.nodules.to(batch.device) for patch in batch.patches]
        ignored = [patch.ignored.to(batch.device) for patch in batch.patches]
        losses = self.loss(network, features, nodules, ignored, second_stage=batch.progress >= self.proposal_share)
        loss = losses.total
        if self.consistency:
            focus = batch.focus
            distance = (losses.anchors[None, :, :3] - focus[:, None, :3]).norm(dim=-1)
            first = losses.logits.masked_fill(distance > _REACH_VOXELS, -torch.inf).amax(dim=1)
            second, _ = network.refine(features, focus, torch.arange(len(focus), device=batch.device))
            in_view = first.isfinite()
            loss = loss + self.consistency * batch.disagreement((first.where(in_view, 0) + second) / 2, in_view)
        return Step(loss, batch.mistaken(losses.worst_anchors, losses.worst_logits))


@dataclass(frozen=True)
class LungTask:
    loss: Loss

    def __call__(self, network: LungUNet, batch: Batch) -> Step:
        logits = batch.inferer(batch.images, network.label_stack)
        label = middle(batch.maps("label"), logits)
        return Step(weighted_loss(self.loss, logits, label), [], logits, label)


@dataclass(frozen=True)
class LobeTask:
    """The loss is given the voxels of the batch's lungs in one row. Metrics are given probabilities."""

    loss: Loss

    def __call__(self, network: LobeUNet, batch: Batch) -> Step:
        lobes = batch.maps("label")
        side = lobes[:, :3].sum(dim=1) - lobes[:, 3:].sum(dim=1)
        logits = batch.inferer(torch.stack([batch.images, side], dim=1), network).float()
        right_upper, right_middle, right_lower, left_upper, left_lower = lobes[..., ::2, ::2, ::2].unbind(1)
        label = torch.stack([right_upper + left_upper, right_middle, right_lower + left_lower], dim=1)
        in_lung = label.sum(dim=1) > 0.5
        loss = self.loss(*(maps.movedim(1, 0)[None, :, in_lung] for maps in (logits, label)))
        return Step(loss, [], logits.softmax(dim=1) * in_lung[:, None], label)


@dataclass(frozen=True)
class CandidateTask:
    """Patches are laid `mosaic` by `mosaic`, so that the network does not come to rely on a nearby edge."""

    loss: Loss
    mosaic: int = 1

    def __call__(self, network: CandidateUNet, batch: Batch) -> Step:
        side = self.mosaic if len(batch.patches) % self.mosaic**2 == 0 else 1
        logits = _taken_apart(batch.inferer(_laid_out(batch.images_in_region, side), network.label_stack), side)
        label, weight = middle(batch.maps("label"), logits), middle(batch.counted(), logits)
        false = logits.detach().float().masked_fill(~middle(batch.background(), logits), -torch.inf)
        worst, at = false.flatten(1).max(dim=1)
        k, j, i = torch.unravel_index(at, logits.shape[2:])
        boxes = torch.stack([k + network.context(), j, i, torch.full_like(worst, _TYPICAL_VOXELS)], dim=1)
        return Step(weighted_loss(self.loss, logits, label, weight), batch.mistaken(boxes, worst), logits, label)


@dataclass(frozen=True)
class DeterminerTask:
    """Besides the maps' loss, `verdict_weight` scores the verdict on each candidate that lies in its slab's middle.

    `hand_over` is the stage's. For "map", the frozen `candidate` network draws it. `consistency` weighs how far
    the verdicts differ between two views of one place.
    """

    loss: Loss
    verdict_weight: float
    hand_over: str
    candidate: CandidateUNet | None = None
    consistency: float = 0.0

    def __post_init__(self) -> None:
        if options.one_of("hand_over", self.hand_over, HAND_OVERS) == "map" and self.candidate is None:
            raise InputError("With the hand_over 'map', the determiner's task needs a candidate network.")

    def __call__(self, network: DeterminerUNet, batch: Batch) -> Step:
        focus, depth = batch.focus, batch.images.shape[1]
        if self.hand_over == "map" and self.candidate is not None:
            shown = self.candidate.label_range(batch.images_in_region, 0, depth)[:, 0].float().sigmoid()
        else:
            shown = candidate_ball(focus, batch.images)
        logits = batch.inferer(network.slabs(batch.images, shown, [depth // 2]), network)
        label, weight = batch.maps("label")[:, :, depth // 2], batch.counted()[:, :, depth // 2]
        is_nodule, is_ignored = batch.focus_is_in("nodules", margin=0.5), batch.focus_is_in("ignored", IGNORE_MARGIN)
        loss = _determiner_loss(self.loss, logits, label, weight, is_nodule)

        centered = (focus[:, 0] - depth // 2).abs() < 1
        judged = centered & (is_nodule | ~is_ignored)
        verdict = network.verdict(logits)
        errors = F.binary_cross_entropy_with_logits(verdict, is_nodule.float(), reduction="none")
        loss = loss + self.verdict_weight * (errors * judged).sum() / judged.sum().clamp(min=1)
        if self.consistency:
            loss = loss + self.consistency * batch.disagreement(verdict, centered)
        false = verdict.detach().masked_fill(is_nodule | ~judged, -torch.inf)
        return Step(loss, batch.mistaken(focus, false), logits[:, :1], label)


@dataclass(frozen=True)
class CascadeTask:
    """The three U-Nets as one. With both weights at 0, only the last map has a loss, as in the paper.

    `lung_step` and `hand_over` are those of the stages, so that training shows each network what inference will.
    `keep_statistics` holds the batch norms still: a batch of whole slices is no sample of what each network sees alone.
    """

    loss: Loss
    lung_loss: Loss
    lung_weight: float
    candidate_weight: float
    lung_step: int
    hand_over: str
    window: int | None
    keep_statistics: bool

    def __post_init__(self) -> None:
        options.one_of("hand_over", self.hand_over, HAND_OVERS)

    def __call__(self, network: Cascade, batch: Batch) -> Step:
        if self.keep_statistics:
            network.eval()
        chain = partial(network.maps, lung_step=self.lung_step, hand_over=self.hand_over, window=self.window)
        lungs, candidates, nodules = batch.inferer(batch.images, chain)
        label, weight = batch.maps("label"), batch.counted()
        last_label = middle(label, nodules)
        has_nodule = last_label.flatten(1).amax(1) > 0
        loss = _determiner_loss(self.loss, nodules, last_label, middle(weight, nodules), has_nodule)
        if self.lung_weight:
            loss = loss + self.lung_weight * weighted_loss(self.lung_loss, lungs, batch.maps("lungs"))
        if self.candidate_weight:
            loss = loss + self.candidate_weight * weighted_loss(self.loss, candidates, label, weight)
        return Step(loss, [], nodules[:, :1], last_label)


def _determiner_loss(loss: Loss, logits: Tensor, label: Tensor, weight: Tensor, has_nodule: Tensor) -> Tensor:
    """The first map learns from every patch. A second one, the outline, learns only from those with a nodule."""
    total = weighted_loss(loss, logits[:, :1], label, weight)
    if logits.shape[1] > 1 and has_nodule.any():
        total = total + weighted_loss(loss, logits[has_nodule, 1:], label[has_nodule], weight[has_nodule])
    return total


def _laid_out(images: Tensor, side: int) -> Tensor:
    """From [batch, depth, height, width] to fewer images that each hold `side` by `side` of them."""
    return images.unflatten(0, (-1, side, side)).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)


def _taken_apart(logits: Tensor, side: int) -> Tensor:
    """The inverse, for logits [batch, 1, depth, height, width]."""
    tiles = logits[:, 0].unflatten(3, (side, -1)).unflatten(2, (side, -1))
    return tiles.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)[:, None]
