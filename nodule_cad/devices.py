"""Choosing the device and the number format, and this process's place under `torchrun`."""

import os

import torch
from torch import Tensor

from data_prep.errors import InputError
from nodule_cad.options import PRECISIONS, one_of, whole_number

GPU_WORKERS = 8


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if "WORLD_SIZE" in os.environ else 0


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def choose_device(name: object) -> torch.device:
    """`auto` is CUDA where there is one. Under `torchrun`, each process takes its own GPU."""
    text = ("cuda" if torch.cuda.is_available() else "cpu") if name in (None, "auto") else str(name)
    kind, _, index = text.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"device is {name!r}. Use auto, cpu, cuda or cuda:N.")
    if kind == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count()
    if int(index or 0) >= count:
        raise InputError(f"device is {text}, but torch sees {count} GPUs. Use cpu, or install torch for CUDA.")
    return torch.device("cuda", int(index) if index else int(os.environ.get("LOCAL_RANK", 0)) % count)


def choose_dtype(precision: object, device: torch.device) -> torch.dtype:
    """`auto` is bf16 where the hardware has it; else fp16 on a GPU and fp32 on a processor."""
    if one_of("precision", precision, PRECISIONS) != "auto":
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[str(precision)]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    has_bf16 = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if has_bf16 else torch.float32


def to_host(*tensors: Tensor) -> list[Tensor]:
    """In one transfer, since each makes the processor wait for the GPU. Tensors of different types become alike."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    parts = torch.cat([tensor.flatten() for tensor in tensors]).cpu().split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Mixed precision for training."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def choose_workers(workers: int | None, device: torch.device) -> int:
    """The number of processes that draw patches."""
    usual = min(GPU_WORKERS, os.cpu_count() or 1) if device.type == "cuda" else 0
    return usual if workers is None else whole_number("workers", workers, minimum=0)
