"""Reading and writing checkpoints."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from data_prep.errors import InputError, one_line
from data_prep.files import atomic


def read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise InputError(f"The checkpoint {path} does not exist. Restore it, or name trained weights.")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises many types for a damaged or unsafe file.
        raise InputError(f"The checkpoint {path} is corrupt, or holds more than weights. Copy it again.") from error
    if not isinstance(state, dict) or not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"The checkpoint {path} is not a bare state dict. Use the model.pt of a training run.")
    validate_finite_weights(state, f"The checkpoint {path}")
    return state


def validate_finite_weights(state: Mapping[str, Tensor], source_name: str) -> None:
    if not all(value.isfinite().all() for value in state.values()):
        raise InputError(f"{source_name} holds NaN or infinite weights. Train again at a lower learning rate.")


def load_weights(network: nn.Module, state: Mapping[str, Tensor], origin: Path) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(
            f"The checkpoint {origin} does not match the network ({one_line(error)[14:190]}...). "
            "Use the same config files as in its training."
        ) from error


def serialized(state: Mapping[str, Tensor]) -> bytes:
    """A bare state dict, the only kind that `monai.bundle.load` reads. The same weights give the same bytes."""
    plain = {name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in state.items()}
    torch.save(plain, file := io.BytesIO())
    return file.getvalue()


def save_weights(state: Mapping[str, Tensor], path: Path) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(serialized(state))


def part_of(state: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    """One network's weights, out of the pipeline's."""
    return {name.removeprefix(f"{part}."): value for name, value in state.items() if name.startswith(f"{part}.")}


def weights_hash(network: nn.Module) -> str:
    return hash_state_dict(network.state_dict())


def hash_state_dict(state: Mapping[str, Tensor]) -> str:
    values = torch.cat([value.detach().cpu().float().flatten() for value in state.values()])
    return hashlib.sha256(values.numpy().data).hexdigest()[:12]
