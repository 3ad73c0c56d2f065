"""The three U-Nets as one network. Each hands the next the image times its soft output, or a ball made from that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from custom_nets.cascade.candidate import CandidateUNet
from custom_nets.cascade.determiner import DeterminerUNet
from custom_nets.cascade.lung import LungUNet
from custom_nets.layers import StrictModule

HAND_OVERS = ("ball", "map")
_BALL_REACH, _BALL_FLOOR, _BALL_DIAMETERS = 8.0, 0.1, (3.5, 20.0)
_LUNG_MARGIN = 6  # Pixels. It keeps a nodule on the pleura whole.


class Cascade(StrictModule):
    def __init__(self, lung: LungUNet, candidate: CandidateUNet, determiner: DeterminerUNet) -> None:
        super().__init__()
        self.lung, self.candidate, self.determiner = lung, candidate, determiner

    def maps(
        self, image: Tensor, lung_step: int, hand_over: str, window: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The logits of the lungs, the candidates and the nodules, each as [batch, map, depth, height, width].

        `image` is [batch, depth, height, width]. The lung network sees every `lung_step`-th voxel. With `window`, the
        determiner sees only a square of that side in the middle of the middle slice. With the `hand_over` "map" it is
        given the candidates' map, and with "ball" a ball about the candidate in the middle.
        """
        sparse = image[:, ::lung_step, ::lung_step, ::lung_step]
        coarse = self.lung.label_range(sparse, 0, sparse.shape[1]).float()
        padded = F.pad(coarse, (0, 1) * 3, mode="replicate")
        size = [side * lung_step + 1 for side in coarse.shape[2:]]
        lungs = F.interpolate(padded, size, mode="trilinear", align_corners=True)
        lungs = lungs[..., : image.shape[1], : image.shape[2], : image.shape[3]]
        region = lungs.sigmoid().sum(1).clamp(max=1)
        for kernel, padding in (
            ((2 * _LUNG_MARGIN + 1, 1), (_LUNG_MARGIN, 0)),
            ((1, 2 * _LUNG_MARGIN + 1), (0, _LUNG_MARGIN)),
        ):
            region = F.max_pool2d(region, kernel, 1, padding)
        candidates = self.candidate.label_range(image * region, 0, image.shape[1]).float()
        soft, positions = candidates[:, 0].sigmoid(), list(range(image.shape[1]))
        if window:
            j, i = (slice((side - window + 1) // 2, (side + window + 1) // 2) for side in image.shape[2:])
            image, soft, positions = image[..., j, i], soft[..., j, i], [image.shape[1] // 2]
        if hand_over == "ball":
            soft = candidate_ball(_middle_candidate(soft), soft)
        nodules = self.determiner(self.determiner.slabs(image, soft, positions))
        return lungs, candidates, nodules.unflatten(0, (len(image), -1)).transpose(1, 2)


def _middle_candidate(soft: Tensor) -> Tensor:
    """The (k, j, i, diameter) of the blob near the middle of each map, found as in inference but with gradients."""
    indices = torch.stack(torch.meshgrid([torch.arange(n, device=soft.device) for n in soft.shape[1:]], indexing="ij"))
    from_middle = distances_to((soft.new_tensor([soft.shape[1:]]) - 1) / 2, soft)
    near = (soft * (from_middle <= _BALL_REACH)).flatten(1)
    peak = near.amax(1, keepdim=True).detach().clamp(min=1e-12)
    weights = (near / peak) ** 4
    centers = (weights[:, None] * indices.flatten(1)).sum(2) / weights.sum(1, keepdim=True).clamp(min=1)
    within = (soft * (from_middle <= _BALL_DIAMETERS[1] / 2 + 2)).flatten(1)
    voxels = (within > peak.clamp(min=_BALL_FLOOR) / 2).sum(1, keepdim=True)
    return torch.cat([centers, ((6 / torch.pi * voxels) ** (1 / 3)).clamp(*_BALL_DIAMETERS)], dim=1)


def distances_to(centers: Tensor, like: Tensor) -> Tensor:
    """From each voxel of [batch, depth, height, width] to its item's (k, j, i)."""
    k, j, i = (
        (torch.arange(side, device=like.device) - centers[:, axis, None]).square()
        for axis, side in enumerate(like.shape[1:])
    )
    squares = k[:, :, None, None] + j[:, None, :, None] + i[:, None, None, :]
    return squares.clamp(min=1e-12).sqrt()  # At 0, the root has no gradient.


def candidate_ball(candidates: Tensor, like: Tensor) -> Tensor:
    """The soft map that stands for a candidate given as (k, j, i, diameter), whichever network proposed it."""
    radius = candidates[:, 3, None, None, None] * 0.6 + 1
    return (radius - distances_to(candidates, like)).div(2).add(0.5).clamp(0, 1)
