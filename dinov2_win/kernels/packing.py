"""Crops of several sizes packed into one matrix [tokens, D], and stochastic depth on the rows of that matrix."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinov2_win.models.drop_path import BranchScales
from dinov2_win.system.transfer import upload, upload_together

Shapes = tuple[tuple[int, int], ...]  # (sequences, tokens in each) for each crop size, in packing order


@dataclass
class PackedLayout:
    """Where the sequences lie in a packed matrix."""

    shapes: Shapes
    starts: Tensor  # [sequences + 1] int32: the first row of each, and then the number of rows


@functools.lru_cache(maxsize=256)
def packed_layout(shapes: Shapes, device: torch.device) -> PackedLayout:
    """Return the layout of these shapes. Unless micro-batches are split, every step meets the same few."""
    starts = np.cumsum([0, *_sequence_lengths(shapes)], dtype=np.int32)
    return PackedLayout(shapes, upload(starts, device))


def pack(batches: Sequence[Tensor]) -> Tensor:
    """Join one [sequences, length, ...] for each crop size into [tokens, ...]."""
    rows = [batch.flatten(0, 1) for batch in batches]
    return torch.cat(rows) if len(rows) > 1 else rows[0]


def unpack(x: Tensor, layout: PackedLayout) -> list[Tensor]:
    """Undo `pack`, without copying."""
    shapes = layout.shapes
    parts = x.split([count * length for count, length in shapes]) if len(shapes) > 1 else [x]
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


@dataclass
class DropPathRows:
    """The part of the packed matrix on which one residual branch runs."""

    rows: Tensor  # [kept tokens], indices into the packed matrix
    scale: Tensor  # [kept tokens, 1]: the factor on the branch
    layout: PackedLayout  # of the kept rows


def drop_path_rows(scales: BranchScales, layout: PackedLayout, x: Tensor) -> list[DropPathRows | None]:
    """Turn each branch's kept sequences into rows of `x`. A branch that keeps everything gets None."""
    all_scales = np.concatenate(scales, axis=1)  # [branches, sequences]
    dropping = np.flatnonzero((all_scales != 1).any(1))
    by_branch: list[DropPathRows | None] = [None] * len(all_scales)
    if not len(dropping):
        return by_branch

    kept = all_scales[dropping] > 0
    # In a part of a micro-batch, a branch may keep nothing. Its weights still need a gradient, even if that is 0.
    kept[:, 0] |= ~kept.any(1)
    lengths = _sequence_lengths(layout.shapes)
    rows, row_scales = _expand_to_rows(kept, all_scales[dropping], lengths, x)

    row_counts = (kept @ lengths).tolist()
    parts = zip(dropping, kept, rows.split(row_counts), row_scales.split(row_counts), strict=True)
    for branch, branch_kept, branch_rows, branch_scale in parts:
        kept_layout = packed_layout(_kept_shapes(layout.shapes, branch_kept), x.device)
        by_branch[branch] = DropPathRows(branch_rows, branch_scale, kept_layout)
    return by_branch


def _expand_to_rows(kept: np.ndarray, scales: np.ndarray, lengths: np.ndarray, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of all `kept` [branches, sequences], branch after branch, and their scales [rows, 1]."""
    _, sequences = kept.nonzero()
    kept_lengths = lengths[sequences]
    # A sequence's rows are its places in the result, shifted by where it ends in `x` less where it ends there.
    shifts = lengths.cumsum()[sequences] - kept_lengths.cumsum()
    total = int(kept_lengths.sum())

    repeats, shift, scale = upload_together([kept_lengths, shifts, scales[kept].astype(np.float32)], x.device)
    sequence_of_row = torch.repeat_interleave(repeats, output_size=total)
    rows = torch.arange(total, device=x.device) + shift[sequence_of_row]
    return rows, scale.to(x.dtype)[sequence_of_row, None]


def _sequence_lengths(shapes: Shapes) -> np.ndarray:
    counts, lengths = zip(*shapes, strict=True)
    return np.repeat(lengths, counts).astype(np.int64)


def _kept_shapes(shapes: Shapes, kept: np.ndarray) -> Shapes:
    kept_shapes = []
    first = 0
    for count, length in shapes:
        kept_count = int(np.count_nonzero(kept[first : first + count]))
        if kept_count:
            kept_shapes.append((kept_count, length))
        first += count
    return tuple(kept_shapes)


class TakeRows(torch.autograd.Function):
    """Maps x to (x, x[rows]). It is valid only together with `PutRows`, which replaces the same rows.

    The pair does what `index_select` and `index_add` would. But as the rows are distinct and get replaced, both
    directions are plain copies of those rows: there are no atomic additions, and the other rows are not touched.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows)
        return x.view_as(x), x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor, grad_taken: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        return _overwrite_rows(grad_x, rows, grad_taken), None


class PutRows(torch.autograd.Function):
    """Overwrites `rows` of x. Backward leaves those rows of x's gradient for `TakeRows` to overwrite."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, replacement: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _overwrite_rows(x, rows, replacement)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        (rows,) = ctx.saved_tensors
        return grad, None, grad.index_select(0, rows)


def _overwrite_rows(x: Tensor, rows: Tensor, replacement: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # The compiler decides for itself what can be done in place.
        return x.index_copy(0, rows, replacement)
    # Nothing has saved x for backward, since the branch sees only its copy of the rows. Autograd would still refuse the
    # write, because x is a view that a custom function made. `data` is the same memory without that history.
    return x.data.index_copy_(0, rows, replacement)
