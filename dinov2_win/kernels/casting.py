"""Casting fp32 weights to the compute dtype: several in one kernel, and once for all passes of a step."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dinov2_win.system.torch_private import foreach_copy_

_ALIGNMENT = 128  # elements, so that each copy starts where matrix products read fastest


class _Copies:
    """Room for a group of weights in another dtype. It can be freed and taken again without making new tensors."""

    def __init__(self, weights: Sequence[Tensor], dtype: torch.dtype) -> None:
        sizes = [math.ceil(weight.numel() / _ALIGNMENT) * _ALIGNMENT for weight in weights]
        flat = weights[0].new_empty(sum(sizes), dtype=dtype)
        self.weights = weights
        self.tensors = [part[: weight.numel()].view(weight.shape) for part, weight in zip(flat.split(sizes), weights)]
        self._storage = flat.untyped_storage()
        self._bytes = flat.nbytes

    def allocate(self) -> None:
        self._storage.resize_(self._bytes)

    def free(self) -> None:
        self._storage.resize_(0)


class WeightCaster:
    """Casts groups of weights. Their gradients are cast back group by group, so DDP gets them as backward goes."""

    def __init__(self) -> None:
        self._kept: dict[tuple[int, torch.dtype], _Copies] = {}  # by the id of a group's first weight
        self._is_reusing = False
        # By the id of a weight, memory that its next gradient may be cast into. DDP lends its buckets, to save a copy.
        self.grad_buffers: dict[int, Tensor] = {}

    def cast(self, weights: Sequence[Tensor], dtype: torch.dtype, may_keep: bool) -> Sequence[Tensor]:
        """Return `weights` in `dtype`. With `may_keep`, the copies last until the end of `reusing_copies`."""
        to_cast = [weight for weight in weights if weight.dtype != dtype]  # FSDP gathers matrices in that dtype.
        copies = iter(self._cast_group(to_cast, dtype, may_keep) if to_cast else ())
        return [weight if weight.dtype == dtype else next(copies) for weight in weights]

    @contextlib.contextmanager
    def reusing_copies(self) -> Iterator[None]:
        """Surround whole passes between which the weights do not change. All groups seen before are cast at once."""
        try:
            self._cast_all()
            self._is_reusing = True
            yield
        finally:
            self._is_reusing = False
            for group in self._kept.values():
                group.free()

    def _cast_group(self, weights: list[Tensor], dtype: torch.dtype, may_keep: bool) -> Sequence[Tensor]:
        if may_keep and self._is_reusing:
            key = (id(weights[0]), dtype)
            if key not in self._kept:
                self._kept[key] = _Copies(weights, dtype)
                _copied_into(self._kept[key].tensors, weights)
            copies = self._kept[key].tensors
        else:
            copies = _copied_into([torch.empty_like(weight, dtype=dtype) for weight in weights], weights)
        return _StandIn.apply(copies, self.grad_buffers, *weights) if torch.is_grad_enabled() else copies

    def _cast_all(self) -> None:
        groups = self._kept.values()
        for group in groups:
            group.allocate()
        if groups:
            copies = [copy for group in groups for copy in group.tensors]
            _copied_into(copies, [weight for group in groups for weight in group.weights])


class _StandIn(torch.autograd.Function):
    """Returns the `copies` of `weights`, and passes the copies' gradients on to the weights that are not frozen."""

    @staticmethod
    def forward(
        ctx: Any, copies: list[Tensor], grad_buffers: dict[int, Tensor], *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.weights = weights
        ctx.grad_buffers = grad_buffers
        stand_ins = tuple(copy.detach() for copy in copies)
        ctx.mark_non_differentiable(*(own for own, weight in zip(stand_ins, weights) if not weight.requires_grad))
        ctx.set_materialize_grads(False)
        return stand_ins

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        lent = ctx.grad_buffers
        present = {index: grad for index, grad in enumerate(grads) if grad is not None}
        weights = [ctx.weights[index] for index in present]
        buffers = [lent.pop(id(weight)) if id(weight) in lent else torch.empty_like(weight) for weight in weights]
        cast = dict(zip(present, _copied_into(buffers, list(present.values()))))
        return None, None, *map(cast.get, range(len(grads)))


@torch.no_grad()
def _copied_into(destinations: list[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
    foreach_copy_(destinations, list(sources))
    return destinations
