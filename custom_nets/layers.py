"""The parts that all the networks share."""

from collections.abc import Mapping
from typing import Any

import torch
from monai.networks.blocks import Convolution
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

RARE_LOGIT = -4.6  # A first guess of 1%, so that the empty background does not swamp the first steps.


class StrictModule(nn.Module):
    """Refuses a checkpoint that does not fit, also when the caller, as MONAI Label does, asks it not to mind."""

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        return super().load_state_dict(state_dict, strict=True, assign=assign)


class Branches(nn.ModuleList):
    """Runs its modules side by side and concatenates their channels."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], dim=1)


def conv(
    dims: int, inputs: int, outputs: int, kernel: int | tuple[int, int] = 3, *, relu: bool = True, **options: Any
) -> nn.Module:
    """Convolution, batch norm and ReLU. `options` are those of MONAI's `Convolution`."""
    act = ("relu", {"inplace": True}) if relu else None
    return Convolution(dims, inputs, outputs, kernel_size=kernel, norm="batch", act=act, **options)


def fold_batch_norm(network: nn.Module) -> None:
    """Merge each batch norm into the convolution before it. Only for inference."""
    for unit in list(network.eval().modules()):
        if isinstance(unit, Convolution) and hasattr(unit.adn, "N"):
            unit.conv = fuse_conv_bn_eval(unit.conv, unit.adn.N, transpose=unit.is_transposed)
            del unit.adn.N


def to_channels_last(network: nn.Module) -> None:
    for weight in network.parameters():
        if weight.ndim in (4, 5):
            layout = torch.channels_last if weight.ndim == 4 else torch.channels_last_3d
            weight.data = weight.data.to(memory_format=layout)
