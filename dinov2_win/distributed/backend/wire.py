"""Sums whose operands travel in half precision, and are added up in fp32. That halves the bytes on a slow link."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Sends each rank its count of elements, and receives likewise: (out, x, counts to receive, counts to send).
AllToAll = Callable[[Tensor, Tensor, list[int], list[int]], object]


class Wire(NamedTuple):
    """How the operands of a sum travel."""

    dtype: torch.dtype
    # After this event they are complete, whatever earlier collectives still do. So they can leave before those end.
    ready: torch.cuda.Event | None = None


def sum_own_part(all_to_all: AllToAll, rank: int, x: Tensor, counts: list[int], dtype: torch.dtype) -> Tensor:
    """Return this rank's part of `x` [n], summed over the ranks. `counts` has each part's length."""
    own_count = counts[rank]
    received = x.new_empty(len(counts), own_count, dtype=dtype)
    all_to_all(received.view(-1), x.to(dtype), [own_count] * len(counts), counts)
    return received.sum(0, dtype=x.dtype)


def sum_everywhere_(all_to_all: AllToAll, rank: int, size: int, x: Tensor, dtype: torch.dtype) -> None:
    """Sum `x` [n] over the ranks, in place. Each rank adds up one part, and hands it out rounded to `dtype`."""
    counts = [len(part) for part in x.tensor_split(size)]
    own_part = sum_own_part(all_to_all, rank, x, counts, dtype).to(dtype)
    parts = torch.empty_like(x, dtype=dtype)
    all_to_all(parts, own_part.repeat(size), counts, [len(own_part)] * size)
    x.copy_(parts)
