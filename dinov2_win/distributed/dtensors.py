"""Helpers that treat FSDP2's sharded tensors and ordinary ones alike. FSDP2 cuts a tensor along its first dimension."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dinov2_win.system.torch_private import local_tensor


def is_sharded(tensor: Tensor) -> bool:
    """Return whether this rank holds only a shard of `tensor`."""
    return isinstance(tensor, DTensor)


def to_local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor`, which shares its memory."""
    return local_tensor(tensor) if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def full_tensor(tensor: Tensor) -> Tensor:
    """Return all of `tensor`. If it is sharded, every rank must make this call."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def shard_like(full: Tensor, like: Tensor) -> Tensor:
    """Return the rows of `full` that this rank holds of `like`."""
    if not isinstance(like, DTensor):
        return full
    rows = math.ceil(len(full) / like.device_mesh.size())
    start = like.device_mesh.get_local_rank() * rows
    return full[start : start + rows]


@torch.no_grad()
def copy_tensors_(destinations: Mapping[str, Tensor], sources: Mapping[str, Any]) -> None:
    """Fill each destination from the source of the same name, which is sharded in the same way."""
    for name, destination in destinations.items():
        if sources[name] is not destination:
            to_local(destination).copy_(to_local(sources[name]))
