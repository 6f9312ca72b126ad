"""Products that torch's usual functions would compute more slowly.

GeForce cards multiply matrices much faster if the running sums are kept in fp16. That serves for outputs and for the
gradients of inputs, which sum over a layer's width. A weight's gradient sums over all tokens, and needs fp32.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@contextlib.contextmanager
def summing_in_fp16(enabled: bool = True) -> Iterator[None]:
    """Surround some products. The flag belongs to the whole process, so it is never left on."""
    if enabled:
        torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        yield
    finally:
        if enabled:
            torch.backends.cuda.matmul.allow_fp16_accumulation = False


def linear_with_fp16_sums(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` for `x` [tokens, in]."""
    return _LinearWithFp16Sums.apply(x, weight, bias)


def row_dots(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot product of each row of `a` with that of `b`, in fp32 or finer."""
    if a.is_cuda and a.itemsize == 2 and not torch.compiler.is_compiling():  # cuBLAS never writes the products out.
        return torch.bmm(a[:, None], b[:, :, None], out_dtype=torch.float32).flatten()
    return (a * b).sum(1, dtype=torch.promote_types(a.dtype, torch.float32))


class _LinearWithFp16Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        with summing_in_fp16():
            return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        with summing_in_fp16():
            grad_x = grad @ weight if needs_x else None
        return grad_x, grad.T @ x if needs_weight else None, grad.sum(0) if needs_bias else None
