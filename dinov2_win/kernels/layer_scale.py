"""A branch's last layer, its LayerScale and the factors of stochastic depth, as one matrix product.

Folding gamma into the weights saves a pass over the tokens, and their copy: gamma * (W x + b) = (gamma W) x + gamma b.
But gamma starts at 1e-5, and gamma W would underflow fp16. So the folded weights are kept larger by a power of two, the
boost. The product's kernel takes that out again, and applies the factor, before it rounds its sums.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dinov2_win.kernels.packing import Span
from dinov2_win.kernels.products import row_dots, summing_in_fp16
from dinov2_win.system.compilation import fusible

_USUAL_BOOST = 256.0  # With it, fp16 holds folded weights from about 2e-7 to 255.


class Folding(NamedTuple):
    """How the product is computed."""

    boost: float = _USUAL_BOOST
    has_fp16_sums: bool = False

    @classmethod
    def with_fp16_sums(cls, largest_gamma: float) -> "Folding":
        """These sums would overflow under the usual boost, so a gamma is boosted to 1 at most."""
        is_small = largest_gamma * _USUAL_BOOST <= 1
        boost = _USUAL_BOOST if is_small else 2.0 ** -math.ceil(math.log2(min(1, largest_gamma)))
        return cls(boost, has_fp16_sums=True)


def scaled_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, gamma: Tensor, spans: Sequence[Span], folding: Folding
) -> Tensor:
    """Return factor * gamma * (x W^T + b) for `x` [tokens, in], where each of the `spans` of rows has its factor."""
    # Activation checkpointing computes a branch again only up to the last thing that was saved, and a custom function
    # saves as it returns. So the saving is a function of its own, and the product is never repeated.
    stand_in = _Gradients.apply(x, weight, bias, gamma, spans, folding)
    return _Product.apply(stand_in, x.detach(), weight, bias, gamma, spans, folding)


def add_scaled_product_(total: Tensor, x: Tensor, weight: Tensor, gamma: Tensor) -> Tensor:
    """Add gamma * x W^T to `total`, without gradients."""
    return total.addmm_(x, _product(weight, gamma[:, None], _USUAL_BOOST).T, alpha=1 / _USUAL_BOOST)


class _Gradients(torch.autograd.Function):
    """Returns a stand-in for the output, without memory or values, and takes the gradients from that one's."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gamma: Tensor,
        spans: Sequence[Span],
        folding: Folding,
    ) -> Tensor:
        is_trained = any(ctx.needs_input_grad[1:])
        ctx.save_for_backward(x if is_trained else None, weight, bias, gamma)
        ctx.spans = spans
        ctx.folding = folding
        return x.new_empty(()).expand(len(x), len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, gamma = ctx.saved_tensors
        folded = _product(weight, gamma[:, None], ctx.folding.boost)  # again, which is cheaper than keeping it
        zero = _zero(grad.dtype, grad.device)
        grad_x = grad.new_empty(len(grad), weight.shape[1])
        with summing_in_fp16(ctx.folding.has_fp16_sums):
            for rows, factor in ctx.spans:
                torch.addmm(zero, grad[rows], folded, beta=0, alpha=factor / ctx.folding.boost, out=grad_x[rows])
        if x is None:
            return grad_x, *[None] * 5

        # These two are the gradients by gamma W and by gamma b.
        (rows, factor), *later_spans = ctx.spans
        by_weight = torch.addmm(zero, grad[rows].T, x[rows], beta=0, alpha=factor)
        by_bias = grad[rows].sum(0) if factor == 1 else grad[rows].sum(0) * factor
        for rows, factor in later_spans:
            by_weight.addmm_(grad[rows].T, x[rows], alpha=factor)
            by_bias.add_(grad[rows].sum(0), alpha=factor)
        unfolded = _unfold(by_weight, by_bias, weight.data, None if bias is None else bias.data, gamma.data)
        return grad_x, *unfolded, None, None


class _Product(torch.autograd.Function):
    """Computes the output, and hands its gradient to the stand-in."""

    @staticmethod
    def forward(
        ctx: Any,
        stand_in: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gamma: Tensor,
        spans: Sequence[Span],
        folding: Folding,
    ) -> Tensor:
        folded = _product(weight, gamma[:, None], folding.boost)
        output = x.new_empty(stand_in.shape)
        with summing_in_fp16(folding.has_fp16_sums):
            for rows, factor in spans:
                offset = torch.zeros_like(gamma) if bias is None else _product(bias, gamma, factor)
                torch.addmm(offset, x[rows], folded.T, alpha=factor / folding.boost, out=output[rows])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * 6


@fusible
def _unfold(
    by_weight: Tensor, by_bias: Tensor, weight: Tensor, bias: Tensor | None, gamma: Tensor
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Turn the gradients by gamma W and by gamma b into those by W, b and gamma."""
    grad_weight = by_weight * gamma[:, None]
    grad_gamma = row_dots(by_weight, weight).to(gamma.dtype)
    if bias is None:
        return grad_weight, None, grad_gamma
    return grad_weight, by_bias * gamma, grad_gamma.addcmul_(by_bias, bias)


def _product(a: Tensor, b: Tensor, factor: float) -> Tensor:
    """Return factor * a * b, from one kernel and rounded once."""
    return torch.addcmul(_zero(a.dtype, a.device), a, b, value=factor)


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros((), dtype=dtype, device=device)
