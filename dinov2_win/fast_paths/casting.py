"""Casting fp32 weights to the compute dtype: several in one kernel, and once for all passes of a step."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dinov2_win.system.torch_private import foreach_copy_


class WeightCaster:
    """Casts groups of weights. Their gradients are cast back group by group, so DDP gets them as backward goes."""

    def __init__(self) -> None:
        self._kept: dict[int, list[Tensor]] | None = None  # each group's copies, by the id of its first weight

    def cast(self, weights: Sequence[Tensor], dtype: torch.dtype, may_keep: bool) -> Sequence[Tensor]:
        """Return `weights` in `dtype`. With `may_keep`, the copies last until the end of `reusing_copies`."""
        if weights[0].dtype == dtype or torch.compiler.is_compiling():  # FSDP gathers them in that dtype already.
            return [weight.to(dtype) for weight in weights]
        kept = self._kept if may_keep and self._kept is not None else {}
        key = id(weights[0])
        if key not in kept:
            kept[key] = _copies_in(dtype, weights)
        return _StandIn.apply(kept[key], *weights)

    @contextlib.contextmanager
    def reusing_copies(self) -> Iterator[None]:
        """Surround passes between which the weights do not change."""
        self._kept = {}
        try:
            yield
        finally:
            self._kept = None


class _StandIn(torch.autograd.Function):
    """Returns the `copies` of `weights`, and passes the copies' gradients on to the weights."""

    @staticmethod
    def forward(ctx: Any, copies: list[Tensor], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = weights[0].dtype
        return tuple(copy.detach() for copy in copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_copies_in(ctx.dtype, grads)


@torch.no_grad()
def _copies_in(dtype: torch.dtype, tensors: Sequence[Tensor]) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    foreach_copy_(copies, list(tensors))
    return copies
