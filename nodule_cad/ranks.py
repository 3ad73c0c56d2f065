"""Working together with the other processes that `torchrun` started."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from data_prep.errors import InputError
from nodule_cad.devices import rank, world_size

_PATIENCE = timedelta(days=2)  # One rank may finish its scans long before another. torchrun notices a dead one.


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if world_size() == 1 or dist.is_initialized():
        yield
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def first_rank_first() -> Iterator[None]:
    if rank():
        dist.barrier()
    yield
    if not rank() and world_size() > 1:
        dist.barrier()


def on_first_rank(action: Callable[[], object]) -> None:
    """Once all ranks have come this far, the first acts. Its refusal is raised on each, so that none waits for ever."""
    from_all_ranks([])
    refusals = []
    try:
        if not rank():
            action()
    except InputError as error:
        refusals.append(error)
    for refusal in from_all_ranks(refusals):
        raise refusal


def from_all_ranks(items: list[Any]) -> list[Any]:
    if world_size() == 1:
        return items
    gathered: list[Any] = [None] * world_size()
    dist.all_gather_object(gathered, items)
    return [item for part in gathered for item in part]


def share_buffers(*networks: nn.Module) -> None:
    """Each rank's batch-norm statistics drift apart by one step. Take the first rank's."""
    for buffer in (buffer for network in networks for buffer in network.buffers()) if world_size() > 1 else ():
        dist.broadcast(buffer, 0)
