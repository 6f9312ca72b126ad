"""Stochastic depth (Huang et al., 2016): during training, each residual branch skips a share of the sequences.

As in DINOv2, that share is exact rather than a probability, so that the skipped sequences need not be computed.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

# The indices of the sequences that one branch keeps, for each crop size. The list is empty if it keeps all.
Kept = list[np.ndarray]


def block_drop_rates(rate: float, depth: int, uniform: bool) -> list[float]:
    """Return each block's drop rate: `rate` everywhere if `uniform`, and otherwise rising from 0 to `rate`."""
    if uniform:
        return [rate] * depth
    return [rate * index / max(depth - 1, 1) for index in range(depth)]


def draw_kept(batch_sizes: Sequence[int], drop_rates: Sequence[float], rng: np.random.Generator) -> list[Kept]:
    """Choose the kept sequences for both branches of each block, in order.

    The choice is made on the host, so every device gets the same. Stored runs depend on the order of these draws.
    """
    branch_rates = [rate for rate in drop_rates for _ in ("attention", "feed-forward")]
    kept: list[Kept] = [[] for _ in branch_rates]
    for rate in sorted(set(branch_rates) - {0.0}):
        branches = [index for index, branch_rate in enumerate(branch_rates) if branch_rate == rate]
        for batch_size in batch_sizes:
            count = max(int(batch_size * (1 - rate)), 1)
            for branch in branches:
                kept[branch].append(rng.permutation(batch_size)[:count])
    return kept


def branch_scale(kept: np.ndarray, tokens: Tensor) -> Tensor:
    """Return the factors [B, 1, 1] for a branch: 0 where it is skipped, and elsewhere such that the mean is 1."""
    scale = tokens.new_zeros(len(tokens), 1, 1)
    scale[torch.from_numpy(kept)] = len(tokens) / len(kept)
    return scale
