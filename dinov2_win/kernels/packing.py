"""Crops of several sizes packed into one matrix [tokens, D], and stochastic depth on the rows of that matrix."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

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


class Span(NamedTuple):
    """Consecutive rows with one factor on their branch. Stochastic depth usually makes one for each crop size."""

    rows: slice
    factor: float


UNSCALED = (Span(slice(None), 1.0),)


@dataclass
class DropPathRows:
    """The part of the packed matrix on which one residual branch runs."""

    rows: Tensor  # [kept tokens], indices into the packed matrix
    spans: Sequence[Span]  # of the kept rows
    layout: PackedLayout  # of the kept rows


def factor_column(spans: Sequence[Span], like: Tensor) -> Tensor:
    """Return the factor [rows, 1] of each row of `spans`, which end where they say."""
    return torch.cat([like.new_full((rows.stop - rows.start, 1), factor) for rows, factor in spans])


def times_factors(x: Tensor, spans: Sequence[Span]) -> Tensor:
    """Multiply each row of `x` by its factor."""
    return x if spans is UNSCALED else x * factor_column(spans, x)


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
    rows = _expand_to_rows(kept, lengths, x.device).split((kept @ lengths).tolist())
    for branch, branch_kept, branch_rows in zip(dropping, kept, rows, strict=True):
        spans = _spans_of(all_scales[branch, branch_kept], lengths[branch_kept])
        kept_layout = packed_layout(_kept_shapes(layout.shapes, branch_kept), x.device)
        by_branch[branch] = DropPathRows(branch_rows, spans, kept_layout)
    return by_branch


def _expand_to_rows(kept: np.ndarray, lengths: np.ndarray, device: torch.device) -> Tensor:
    """Return the rows of all `kept` [branches, sequences], branch after branch."""
    _, sequences = kept.nonzero()
    kept_lengths = lengths[sequences]
    # A sequence's rows are its places in the result, shifted by where it ends among all rows less where it ends there.
    shifts = lengths.cumsum()[sequences] - kept_lengths.cumsum()
    total = int(kept_lengths.sum())

    repeats, shift = upload_together([kept_lengths, shifts], device)
    return torch.arange(total, device=device) + torch.repeat_interleave(shift, repeats, output_size=total)


def _spans_of(factors: np.ndarray, lengths: np.ndarray) -> list[Span]:
    """Join neighboring sequences of these `lengths` whose `factors` are equal."""
    is_last = np.append(factors[1:] != factors[:-1], True)
    edges = [0, *lengths.cumsum()[is_last].tolist()]
    return [Span(slice(*rows), factor) for rows, factor in zip(pairwise(edges), factors[is_last].tolist(), strict=True)]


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
