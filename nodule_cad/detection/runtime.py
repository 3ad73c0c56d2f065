"""The one call through which a stage reaches its network, so that another runtime can stand behind it."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor, nn

from custom_nets import JointDetector
from custom_nets.layers import fold_batch_norm, to_channels_last

Network = TypeVar("Network", bound=nn.Module)
Result = TypeVar("Result")


@dataclass(frozen=True)
class Loaded(Generic[Network]):
    """A network that is ready on its device.

    `run` does nearly all of the work, on a batch: a U-Net's `forward`, or the 3D detector's `features`.
    `module` gives the network's shapes, and the 3D detector's small heads.
    """

    module: Network
    run: Callable[[Tensor], Tensor]


class Runtime(Protocol):
    def load(self, network: Network, device: torch.device, dtype: torch.dtype) -> Loaded[Network]: ...


class TorchRuntime:
    """Runs a copy of the network with its batch norms folded in."""

    def load(self, network: Network, device: torch.device, dtype: torch.dtype) -> Loaded[Network]:
        fast = copy.deepcopy(network).requires_grad_(False)
        fold_batch_norm(fast)
        to_channels_last(fast.to(device, dtype))
        return Loaded(fast, fast.features if isinstance(fast, JointDetector) else fast)


def retrying_smaller(work: Callable[[int], Result], size: int, smallest: int = 1) -> Result:
    """Do the work in pieces of `size`. Each time the device's memory runs out, start again with half of that."""
    while size > smallest:
        try:
            return work(size)
        except torch.OutOfMemoryError:
            size //= 2  # The failed attempt's tensors are freed on leaving this block.
    return work(size)
