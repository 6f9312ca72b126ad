"""Stochastic depth (Huang et al., 2016): during training, each residual branch skips a share of the sequences.

As in DINOv2, that share is exact rather than a probability, so that the skipped sequences need not be computed.
"""

from collections.abc import Sequence

import numpy as np

# For each crop size, the factors [branches, sequences] on the residual branches: the first block's attention, then its
# feed-forward layer, and so on. A factor is 0 where a sequence skips the branch, and elsewhere such that the mean is 1.
BranchScales = list[np.ndarray]


def block_drop_rates(rate: float, depth: int, uniform: bool) -> list[float]:
    """Return each block's drop rate: `rate` everywhere if `uniform`, and otherwise rising from 0 to `rate`."""
    if uniform:
        return [rate] * depth
    return [rate * index / max(depth - 1, 1) for index in range(depth)]


def draw_branch_scales(
    batch_sizes: Sequence[int], drop_rates: Sequence[float], rng: np.random.Generator
) -> BranchScales:
    """Choose the sequences that each branch keeps.

    The choice is made on the host, so every device gets the same. Stored runs depend on the order of these draws.
    """
    branch_rates = np.repeat(drop_rates, 2)
    scales = [np.ones((len(branch_rates), batch_size)) for batch_size in batch_sizes]
    for rate in sorted(set(drop_rates) - {0.0}):
        for batch_size, scales_of_size in zip(batch_sizes, scales, strict=True):
            count = max(int(batch_size * (1 - rate)), 1)
            for branch in np.flatnonzero(branch_rates == rate):
                kept = rng.permutation(batch_size)[:count]
                scales_of_size[branch] = 0
                scales_of_size[branch, kept] = batch_size / count
    return scales
