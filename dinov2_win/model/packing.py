"""Crops of several sizes packed into one matrix [tokens, D], and stochastic depth on that matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinov2_win.system.transfer import upload

PackedLayout = tuple[tuple[int, int], ...]  # (sequences, tokens per sequence) for each crop size, in packing order


def unpack(x: Tensor, layout: PackedLayout) -> list[Tensor]:
    """[tokens, D] to one [sequences, length, D] view for each crop size."""
    parts = x.split([count * length for count, length in layout]) if len(layout) > 1 else [x]
    return [part.unflatten(0, shape) for part, shape in zip(parts, layout)]


def pack(parts: Sequence[Tensor]) -> Tensor:
    rows = [part.flatten(0, 1) for part in parts]
    return torch.cat(rows) if len(rows) > 1 else rows[0]


@dataclass
class DropPathRows:
    """The sequences on which one residual branch runs."""

    rows: Tensor  # [kept tokens], into the packed matrix
    scale: Tensor  # [kept tokens, 1]: all sequences over kept ones, for each crop size
    layout: PackedLayout


def draw_drop_path_rows(
    layout: PackedLayout, rates: Sequence[float], rng: np.random.Generator, like: Tensor
) -> list[DropPathRows | None]:
    """One subset for each drop rate; None where the rate is 0. Drawn on the host, so that any device gets the same."""
    subsets: list[DropPathRows | None] = [None] * len(rates)
    for rate in sorted(set(rates) - {0.0}):
        branches = [i for i, r in enumerate(rates) if r == rate]
        rows, scales, kept_layout, start = [], [], [], 0
        for count, length in layout:
            kept = max(int(count * (1 - rate)), 1)
            chosen = upload(np.stack([rng.permutation(count)[:kept] for _ in branches]), like.device)
            rows.append((start + chosen[..., None] * length + torch.arange(length, device=like.device)).flatten(1))
            scales.append(like.new_full((kept * length, 1), count / kept))
            kept_layout.append((kept, length))
            start += count * length
        scale = torch.cat(scales)
        for branch, branch_rows in zip(branches, torch.cat(rows, dim=1)):
            subsets[branch] = DropPathRows(branch_rows, scale, tuple(kept_layout))
    return subsets


class TakeRows(torch.autograd.Function):
    """x to (x, x[rows]). Valid only with `PutRows`, which replaces the same rows.

    The pair does what `index_select` and `index_add` would, but as the rows are distinct and get replaced, both
    directions are plain copies: no atomic additions, and no full-size matrix of zeros in backward.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows)
        return x.view_as(x), x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_taken: Tensor) -> tuple[Tensor, None]:
        return grad.index_copy(0, ctx.saved_tensors[0], grad_taken), None


class PutRows(torch.autograd.Function):
    """x with `rows` replaced. Backward leaves those rows' gradient for `TakeRows` to overwrite."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, new: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return x.index_copy(0, rows, new)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        return grad, None, grad.index_select(0, ctx.saved_tensors[0])
