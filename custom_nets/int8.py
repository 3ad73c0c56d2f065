"""Running a trained network in 8-bit integers on a processor, through oneDNN.

Each channel of each map is scaled to 0 to 255 by its largest value on some sample inputs. The scales are folded into
the weights on both sides of a map, so concatenation and pooling work on the integers as they are.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from monai.networks.blocks import Convolution
from torch import Tensor, nn

from custom_nets.cascade.unet import SliceUNet
from custom_nets.joint3d.network import JointDetector, Residual

Ranges = Mapping[str, Sequence[float]]  # For the input and the output of each layer, the largest value of each channel.

_HEADROOM = 1.1  # Values beyond it are cut off.
_FLOATS_AT_ONCE = 1 << 22
_WEIGHT_LIMIT = 63  # AVX2 adds two products in 16 bits, which weights of up to 127 could overflow.


def is_supported() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@contextmanager
def recording(network: nn.Module) -> Iterator[dict[str, list[float]]]:
    """The `Ranges` of all that the network is run on meanwhile. Its batch norms must be folded."""
    ranges: dict[str, list[float]] = {}

    def record(name: str, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        for key, values in ((f"{name} in", inputs[0]), (f"{name} out", output)):
            largest = values.amax(dim=[0, *range(2, values.ndim)]).float().cpu()
            largest = largest.maximum(torch.tensor(ranges.get(key, 1e-3)))
            ranges[key] = [float(f"{value:.3g}") for value in largest.tolist()]

    with ExitStack() as hooks:
        for name, layer in _layers(network):
            hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        yield ranges


def in_int8(network: JointDetector | SliceUNet, ranges: Ranges) -> Callable[[Tensor], Tensor]:
    """A U-Net's `forward`, or the 3D detector's `features`, from floats to floats. Its batch norms must be folded."""
    fast = copy.deepcopy(network).float()

    def scales(name: str, side: str) -> Tensor:
        return torch.tensor(ranges[f"{name} {side}"]) * _HEADROOM / 255

    for name, layer in _layers(fast):
        if isinstance(layer, Residual):
            between, output = scales(f"{name}.body.0", "out"), scales(name, "out")
            _replace(fast, name, _Residual(layer, scales(name, "in"), between, output))
        elif name == "head":
            _replace(fast, name, _Conv(layer, scales(name, "in"), torch.ones(layer.out_channels), as_floats=True))
        elif ".body." not in name:
            kind = _Transposed if layer.is_transposed else _Conv
            _replace(fast, name, kind(layer.conv, scales(name, "in"), scales(name, "out")))
    fast.pool = _Pool()
    if isinstance(fast, SliceUNet):
        return fast
    last = scales([name for name, layer in _layers(network) if isinstance(layer, Residual)][-1], "out")
    return lambda image: fast.features(image).to(image.dtype).mul_(_by_channel(last, image))


def _layers(network: nn.Module) -> list[tuple[str, Any]]:
    """The residual blocks, the convolutions that end in a ReLU, and a U-Net's head."""
    return [
        (name, layer)
        for name, layer in network.named_modules()
        if isinstance(layer, Residual) or name == "head" or (isinstance(layer, Convolution) and hasattr(layer.adn, "A"))
    ]


def _replace(network: nn.Module, name: str, layer: nn.Module) -> None:
    parent, _, own = name.rpartition(".")
    setattr(network.get_submodule(parent), own, layer)


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


def _as_bytes(values: Tensor) -> Tensor:
    """It changes its input. The cast cuts fractions off, and the lower limit is the ReLU."""
    return values.add_(0.5).clamp_(0, 255).to(torch.uint8)


def _in_slabs(floats: Callable[[int, int], Tensor], result: Tensor) -> Tensor:
    """Fills a map of bytes from a few planes of floats at a time, since all of those would take much memory."""
    depth = result.shape[2]
    planes = max(16, _FLOATS_AT_ONCE * depth // result.numel())
    for start in range(0, depth, planes):
        result[:, :, start : start + planes] = _as_bytes(floats(start, start + planes))
    return result


class _Conv(nn.Module):
    """Its result is in units of `outputs`. Unless `as_floats`, it is cut to 0 to 255, as by a ReLU."""

    def __init__(self, conv: Any, inputs: Tensor, outputs: Tensor, as_floats: bool = False) -> None:
        super().__init__()
        weight = conv.weight.detach() * _by_channel(inputs, conv.weight)
        steps = weight.flatten(1).abs().amax(dim=1).clamp(min=1e-12) / _WEIGHT_LIMIT
        whole = (weight / _by_channel(steps, weight)[:, None]).round().to(torch.int8).contiguous()
        self.inputs, self.steps, self.bias = inputs, steps / outputs, conv.bias.detach() / outputs
        self.zeros, self.dtype = torch.zeros(len(steps), dtype=torch.long), torch.float32 if as_floats else None
        self.geometry = (list(conv.stride), list(conv.padding), list(conv.dilation), 1)
        self.packed = torch.ops.onednn.qconv_prepack(whole, self.steps, 1.0, 0, *self.geometry, None)

    def forward(self, x: Tensor) -> Tensor:
        if x.is_floating_point():
            floats, factors = x, _by_channel(1 / self.inputs, x)
            x = _in_slabs(
                lambda start, stop: floats[:, :, start:stop] * factors, torch.empty_like(x, dtype=torch.uint8)
            )
        weights = (self.packed, self.steps, self.zeros, self.bias)
        return torch.ops.onednn.qconv_pointwise(x, 1.0, 0, *weights, *self.geometry, 1.0, 0, self.dtype, "none", [], "")


class _Transposed(nn.Module):
    """torch has no such layer in integers."""

    def __init__(self, conv: Any, inputs: Tensor, outputs: Tensor) -> None:
        super().__init__()
        self.conv = conv
        conv.weight.data *= _by_channel(inputs, conv.weight)[:, None] / _by_channel(outputs, conv.weight)
        conv.bias.data /= outputs

    def forward(self, x: Tensor) -> Tensor:
        return _as_bytes(self.conv(x.float()))


class _Residual(nn.Module):
    def __init__(self, block: Any, inputs: Tensor, between: Tensor, outputs: Tensor) -> None:
        super().__init__()
        self.first = _Conv(block.body[0].conv, inputs, between)
        self.second = _Conv(block.body[1].conv, between, outputs, as_floats=True)
        is_plain = isinstance(block.shortcut, nn.Identity)
        self.shortcut = None if is_plain else _Conv(block.shortcut.conv, inputs, outputs, as_floats=True)
        self.ratios = inputs / outputs if is_plain else torch.ones(())

    def forward(self, x: Tensor) -> Tensor:
        between = self.first(x)

        def total(start: int, stop: int) -> Tensor:
            low, own = max(start - 1, 0), x[:, :, start:stop]  # The convolution reads one plane beyond each end.
            second = self.second(between[:, :, low : stop + 1])[:, :, start - low : stop - low]
            return second.add_(self.shortcut(own) if self.shortcut else own.float().mul_(_by_channel(self.ratios, x)))

        return _in_slabs(total, torch.empty_like(between))


class _Pool(nn.Module):
    """Halves each side. torch's own max pooling cannot take maps of bytes of this size."""

    def forward(self, x: Tensor) -> Tensor:
        for axis in range(2, x.ndim):
            x = torch.maximum(*x.unflatten(axis, (-1, 2)).unbind(axis + 1))
        return x
