"""Low-rank adapters (Hu et al., 2021) on attention's queries and values, as in ExPLoRA (Khanna et al., 2024).

The weight of `qkv` stays frozen, and an adapter adds a learned offset to its first and its last third.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dinov2_win.models.layers import Linear

_STORED_OFFSET = ".adapter.offset"


class Adapter(nn.Module, ABC):
    """What is added to the query rows and to the value rows of a weight."""

    @abstractmethod
    def forward(self) -> Tensor:
        """Return the two offsets [2, D, D]."""


class LowRankAdapter(Adapter):
    """Each offset is scale * up @ down. Since `up` starts at 0, a model starts as it was."""

    def __init__(self, dim: int, rank: int, scale: float) -> None:
        super().__init__()
        bound = dim**-0.5
        self.scale = scale
        self.down = nn.Parameter(torch.empty(2, rank, dim).uniform_(-bound, bound))
        self.up = nn.Parameter(torch.zeros(2, dim, rank))

    def forward(self) -> Tensor:
        return self.offsets(self.down, self.up)

    def offsets(self, down: Tensor, up: Tensor) -> Tensor:
        """Return the offsets for these values of its weights."""
        return (self.scale * up) @ down


class DenseAdapter(Adapter):
    """Holds the offsets themselves. A moving average needs that: the mean of low-rank products is not of low rank."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(2, dim, dim))

    def forward(self) -> Tensor:
        return self.offset


class AdaptedQKV(Linear):
    """The layer that makes queries, keys and values, with an adapter."""

    adapter: Adapter

    def merged_weight(self) -> Tensor:
        return _with_offsets(self.weight, self.adapter())


def attach_adapter(qkv: nn.Module, adapter: Adapter) -> None:
    """Turn a plain layer into an `AdaptedQKV`. Its own parameters keep their names."""
    qkv.__class__ = AdaptedQKV
    qkv.adapter = adapter


def merge_dense_adapters(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the state dict of the plain model that computes the same as one with `DenseAdapter`s."""
    merged = dict(tensors)
    for name in tensors:
        if name.endswith(_STORED_OFFSET):
            weight_name = name.removesuffix(_STORED_OFFSET) + ".weight"
            merged[weight_name] = _with_offsets(merged[weight_name], merged.pop(name))
    return merged


def _with_offsets(weight: Tensor, offsets: Tensor) -> Tensor:
    thirds = weight.unflatten(0, (3, -1)).clone()  # [3, D, D]: queries, keys and values
    thirds[::2].add_(offsets)
    return thirds.flatten(0, 1)
