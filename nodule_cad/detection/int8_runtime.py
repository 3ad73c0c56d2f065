"""The runtime that takes networks to 8-bit integers on a processor, and the file of ranges that it needs."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch

from custom_nets import JointDetector, int8
from custom_nets.cascade.unet import SliceUNet
from data_prep.errors import InputError
from data_prep.files import read_json_object, write_text
from nodule_cad import options
from nodule_cad.detection.finite import NonFiniteOutputError
from nodule_cad.detection.runtime import Loaded, Network, TorchRuntime
from nodule_cad.store.layout import PIPELINE, RANGES, find_bundle
from nodule_cad.store.networks import locate
from nodule_cad.store.weights import weights_hash

FORMAT_VERSION = 1


class Int8Runtime(TorchRuntime):
    """It does so for the weights whose ranges the pipeline's bundle holds. All others run as in `TorchRuntime`."""

    def __init__(self, *, bundle_root: object, enabled: object = True) -> None:
        is_on = options.flag("int8", enabled) and int8.is_supported()
        self.ranges = read_ranges(find_bundle(PIPELINE, locate(bundle_root)) / RANGES) if is_on else {}

    def load(self, network: Network, device: torch.device, dtype: torch.dtype) -> Loaded[Network]:
        loaded = super().load(network, device, dtype)
        if device.type != "cpu" or not (ranges := self.ranges.get(weights_hash(network))):
            return loaded
        _validate_ranges(ranges)
        exact = super().load(network, device, torch.float32).module
        assert isinstance(exact, JointDetector | SliceUNet)
        return replace(loaded, run=int8.in_int8(exact, ranges))


def _validate_ranges(ranges: int8.Ranges) -> None:
    """Quantization casts to integers, so a NaN scale would give a finite but meaningless output."""
    for layer_name, maxima in ranges.items():
        scales = torch.tensor(maxima, dtype=torch.float32)
        if not ((scales > 0) & scales.isfinite() & scales.reciprocal().isfinite()).all():
            raise NonFiniteOutputError(
                f"{RANGES} of {PIPELINE} is corrupt: the range of '{layer_name}' is NaN, infinite or not positive. "
                "Restore the file, or set int8 to false."
            )


def read_ranges(path: Path) -> dict[str, int8.Ranges]:
    """By the hash of the weights that they were measured on."""
    content = read_json_object(path)
    if content.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"{path} is from a later release. Upgrade nodule-cad, or set int8 to false.")
    return content.get("weights", {})


def write_ranges(path: Path, ranges: Mapping[str, int8.Ranges]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, "weights": ranges}) + "\n")
