"""Frozen features for the perceptual loss: VGG-19's, as in the paper, or ResNet-18's as a stand-in."""

from collections.abc import Mapping
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from monai.networks.nets.resnet import ResNetBlock
from torch import Tensor, nn

_STAGES = ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4))
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class VggFeatures(nn.Module):
    """The output of convolution number `layer`. It needs weights, in torchvision's or timm's layout."""

    def __init__(self, weights: Mapping[str, Tensor], layer: int = 12) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        ends, channels = [], 3
        for width, count in _STAGES:
            for _ in range(count):
                layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
                ends.append(len(layers) - 1)
                channels = width
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        if not 1 <= layer <= len(ends):
            raise ValueError(f"VGG-19 has convolutions 1 to {len(ends)}, not {layer}.")
        self.features = nn.Sequential(*layers[: ends[layer - 1]])
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
        self.requires_grad_(False)

    def forward(self, maps: Tensor) -> Tensor:
        return self.features(_as_photograph(maps))


class ResNetFeatures(nn.Module):
    """The output of ResNet-18's second stage. Like VGG-19's twelfth convolution, it has an eighth of the resolution."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False), nn.BatchNorm2d(64)
        shortcut = nn.Sequential(nn.Conv2d(64, 128, 1, stride=2, bias=False), nn.BatchNorm2d(128))
        block = partial(ResNetBlock, spatial_dims=2)
        self.layer1 = nn.Sequential(block(64, 64), block(64, 64))
        self.layer2 = nn.Sequential(block(64, 128, stride=2, downsample=shortcut), block(128, 128))
        self.load_state_dict({name: weights[name] for name in self.state_dict()})
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Its batch norms never learn."""
        return super().train(False)

    def forward(self, maps: Tensor) -> Tensor:
        stem = self.bn1(self.conv1(_as_photograph(maps))).relu()
        return self.layer2(self.layer1(F.max_pool2d(stem, 3, stride=2, padding=1)))


def _as_photograph(maps: Tensor) -> Tensor:
    mean, deviation = (maps.new_tensor(values).view(3, 1, 1) for values in (_IMAGENET_MEAN, _IMAGENET_DEVIATION))
    return torch.sub(maps, mean) / deviation
