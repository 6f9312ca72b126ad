"""Crops of several sizes packed into one matrix [tokens, D], and stochastic depth on the rows of that matrix."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinov2_win.model.drop_path import Kept
from dinov2_win.system.transfer import upload

PackedLayout = tuple[tuple[int, int], ...]  # (sequences, tokens in each) for each crop size, in packing order


def pack(batches: Sequence[Tensor]) -> Tensor:
    """Join one [sequences, length, D] for each crop size into [tokens, D]."""
    rows = [batch.flatten(0, 1) for batch in batches]
    return torch.cat(rows) if len(rows) > 1 else rows[0]


def unpack(x: Tensor, layout: PackedLayout) -> list[Tensor]:
    """Undo `pack`, without copying."""
    parts = x.split([count * length for count, length in layout]) if len(layout) > 1 else [x]
    return [part.unflatten(0, shape) for part, shape in zip(parts, layout, strict=True)]


@dataclass
class DropPathRows:
    """The part of the packed matrix on which one residual branch runs."""

    rows: Tensor  # [kept tokens], indices into the packed matrix
    scale: Tensor  # [kept tokens, 1]: all sequences over kept ones, for each crop size
    layout: PackedLayout  # of the kept rows


def drop_path_rows(kept: Sequence[Kept], layout: PackedLayout, x: Tensor) -> list[DropPathRows | None]:
    """Turn each branch's kept sequences into rows of `x`. A branch that keeps everything gets None."""
    # Branches that keep equally many sequences are converted together, which saves hundreds of small kernels.
    groups: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for branch, indices in enumerate(kept):
        if indices:
            groups[tuple(map(len, indices))].append(branch)

    converted: dict[int, DropPathRows] = {}
    for branches in groups.values():
        group_rows = _rows_of_group([kept[branch] for branch in branches], layout, x)
        converted.update(zip(branches, group_rows, strict=True))
    return [converted.get(branch) for branch in range(len(kept))]


def _rows_of_group(group: list[Kept], layout: PackedLayout, x: Tensor) -> list[DropPathRows]:
    rows = []
    scales = []
    kept_layout = []
    first_row = 0
    for size_index, (count, length) in enumerate(layout):
        sequences = upload(np.stack([branch[size_index] for branch in group]), x.device)  # [branches, kept]
        num_kept = sequences.shape[1]
        sequence_starts = first_row + sequences[..., None] * length
        rows.append((sequence_starts + torch.arange(length, device=x.device)).flatten(1))
        scales.append(x.new_full((num_kept * length, 1), count / num_kept))
        kept_layout.append((num_kept, length))
        first_row += count * length
    scale = torch.cat(scales)
    return [DropPathRows(branch_rows, scale, tuple(kept_layout)) for branch_rows in torch.cat(rows, dim=1)]


class TakeRows(torch.autograd.Function):
    """Maps x to (x, x[rows]). It is valid only together with `PutRows`, which replaces the same rows.

    The pair does what `index_select` and `index_add` would. But as the rows are distinct and get replaced, both
    directions are plain copies: there are no atomic additions, and no full-size matrix of zeros in backward.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows)
        return x.view_as(x), x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor, grad_taken: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        return grad_x.index_copy(0, rows, grad_taken), None


class PutRows(torch.autograd.Function):
    """Returns x with `rows` replaced. Backward leaves those rows of x's gradient for `TakeRows` to overwrite."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, replacement: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return x.index_copy(0, rows, replacement)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        (rows,) = ctx.saved_tensors
        return grad, None, grad.index_select(0, rows)
