"""Eq. 1 for both stages of the joint detector, with hard-negative mining."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from custom_nets.joint3d.boxes import encode, iou
from custom_nets.joint3d.network import JointDetector

_NEGATIVE_ANCHOR_IOU, _NEGATIVE_ROI_IOU = 0.02, 0.1
_NEGATIVES_PER_NODULE = 3
IGNORE_MARGIN = 2.0  # Voxels about a finding that counts neither way.
_ANCHORS_FOR_ROIS = 24


@dataclass(frozen=True)
class DetectorLosses:
    total: Tensor
    worst_logits: Tensor  # For each image, its highest-scoring negative anchor.
    worst_anchors: Tensor
    logits: Tensor  # Of each image and anchor.
    anchors: Tensor


@dataclass(frozen=True, kw_only=True)
class DetectorLoss:
    """An anchor is positive at `positive_iou`, or at `near_best` times the IoU of a nodule's best anchor.

    The hardest negatives, at least `min_negatives` a batch, are taken from all, or from `drawn_negatives` at random.
    The second stage samples up to `rois` boxes an image from the true ones and the proposals that reach `roi_floor`.
    """

    positive_iou: float
    near_best: float
    nodule_weight: float
    min_negatives: int
    drawn_negatives: int | None
    rois: int
    roi_floor: float
    roi_positive_iou: float

    def __call__(
        self,
        network: JointDetector,
        features: Tensor,
        nodules: Sequence[Tensor],
        ignored: Sequence[Tensor],
        *,
        second_stage: bool,
    ) -> DetectorLosses:
        scored = network.score_anchors(features).float()
        anchors = network.anchor_boxes(torch.arange(scored.shape[1], device=features.device), features)
        negative = torch.stack([_outside(anchors, spheres) for spheres in ignored])
        total = self._proposal_loss(scored, anchors, nodules, negative)
        if second_stage:
            total = total + self._roi_loss(network, features, scored.detach(), nodules, ignored)
        worst_logits, worst = scored[..., 0].detach().masked_fill(~negative, -torch.inf).max(dim=1)
        return DetectorLosses(total, worst_logits, anchors[worst], scored[..., 0], anchors)

    def _proposal_loss(self, scored: Tensor, anchors: Tensor, nodules: Sequence[Tensor], negative: Tensor) -> Tensor:
        """Also clears `negative` around the nodules."""
        matches = []
        for image, boxes in enumerate(nodules):
            if len(boxes):
                overlap = iou(boxes, anchors)
                negative[image] &= overlap.amax(0) < _NEGATIVE_ANCHOR_IOU
                positive = overlap >= (overlap.amax(1, keepdim=True) * self.near_best).clamp(1e-6, self.positive_iou)
                nodule, anchor = positive.nonzero().unbind(1)
                negative[image, anchor] = False
                share = 1 / positive.sum(1)[nodule]  # Each nodule counts once, however many anchors it has.
                matches.append((image * len(anchors) + anchor, share, encode(boxes[nodule], anchors[anchor])))
        count = sum(map(len, nodules))
        logits = scored[..., 0].masked_fill(~negative, -torch.inf).flatten()
        if self.drawn_negatives:
            logits = logits[torch.randint(len(logits), (self.drawn_negatives * len(scored),), device=logits.device)]
        hardest = logits.topk(min(len(logits), max(self.min_negatives, _NEGATIVES_PER_NODULE * count))).values
        loss = F.softplus(hardest).sum()
        if not matches:
            return loss / len(hardest)
        index, share, offsets = map(torch.cat, zip(*matches, strict=True))
        matched = scored.flatten(0, 1)[index]
        loss = loss + self.nodule_weight * (share * F.softplus(-matched[:, 0])).sum()
        regression = (share * (matched[:, 1:] - offsets).abs().mean(1)).sum() / count
        return loss / (len(hardest) + self.nodule_weight * count) + regression

    def _roi_loss(
        self,
        network: JointDetector,
        features: Tensor,
        scored: Tensor,
        nodules: Sequence[Tensor],
        ignored: Sequence[Tensor],
    ) -> Tensor:
        floor = float(torch.tensor(self.roi_floor).logit())
        proposals = network.propose(scored, features, max(_ANCHORS_FOR_ROIS, 4 * self.rois), floor)
        samples = []
        for image, ((_, proposed), truth) in enumerate(zip(proposals, nodules, strict=True)):
            boxes = torch.cat([proposed, truth])
            overlap, nearest = F.pad(iou(boxes, truth), (1, 0)).max(dim=1)
            positive = (overlap > self.roi_positive_iou).nonzero()[: self.rois // 2, 0]
            negative = ((overlap < _NEGATIVE_ROI_IOU) & _outside(boxes, ignored[image])).nonzero()[:, 0]
            chosen = torch.cat([positive, negative[: self.rois - len(positive)]])
            is_nodule = torch.arange(len(chosen), device=boxes.device) < len(positive)
            offsets = encode(truth[nearest[positive] - 1], boxes[positive])
            samples.append((boxes[chosen], torch.full_like(chosen, image), is_nodule, offsets))
        boxes, owners, is_nodule, offsets = map(torch.cat, zip(*samples, strict=True))
        if not len(boxes):
            return scored.new_zeros(())
        logits, predicted = network.refine(features, boxes, owners)
        regression = (predicted[is_nodule] - offsets).abs().sum() / max(offsets.numel(), 1)
        return F.binary_cross_entropy_with_logits(logits, is_nodule.float()) + regression


def _outside(boxes: Tensor, spheres: Tensor) -> Tensor:
    """Whether each box's centre is clear of all the spheres."""
    distances = torch.cdist(boxes[:, :3], spheres[:, :3], compute_mode="donot_use_mm_for_euclid_dist")
    return (distances > spheres[:, 3] / 2 + IGNORE_MARGIN).all(dim=1)
