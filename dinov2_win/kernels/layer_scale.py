"""A linear layer and the LayerScale after it as one product, in fp16.

Folding gamma into the weights saves a pass over the tokens, and their copy: gamma * (W x + b) = (gamma W) x + gamma b.
But gamma starts at 1e-5, and gamma W would underflow. So the folded weights are kept larger by a power of two, which
the product's kernel takes out again while its sums are still in fp32.
"""

from typing import Any

import torch
from torch import Tensor

_BOOST = 256.0  # With it, fp16 holds folded weights from about 2e-7 to 255.


def scaled_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gamma: Tensor) -> Tensor:
    """Return gamma * (x W^T + b) for `x` [tokens, in]."""
    with torch.no_grad():
        folded_weight = weight * (gamma * _BOOST)[:, None]
        folded_bias = torch.zeros_like(gamma) if bias is None else bias * gamma
    # Activation checkpointing computes a branch again only up to the last thing that was saved, and a custom function
    # saves as it returns. So the saving is a function of its own, and the product is never repeated.
    stand_in = _Gradients.apply(x, weight, bias, gamma, folded_weight)
    return _Product.apply(stand_in, x.detach(), folded_weight, folded_bias)


class _Gradients(torch.autograd.Function):
    """Returns a stand-in for the output, without memory or values, and takes the gradients from that one's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, gamma: Tensor, folded: Tensor) -> Tensor:
        is_trained = any(ctx.needs_input_grad[1:])
        ctx.save_for_backward(x if is_trained else None, weight, bias, gamma, folded)
        return x.new_empty(()).expand(len(x), len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, gamma, folded = ctx.saved_tensors
        grad_x = torch.addmm(grad.new_empty(()), grad, folded, beta=0, alpha=1 / _BOOST)
        if x is None:
            return grad_x, None, None, None, None

        # These two are the gradients by gamma W and by gamma b.
        by_weight = grad.T @ x
        grad_gamma = torch.linalg.vecdot(by_weight, weight)
        grad_bias = None
        if bias is not None:
            by_bias = grad.sum(0)
            grad_gamma.addcmul_(by_bias, bias)
            grad_bias = by_bias * gamma
        return grad_x, by_weight * gamma[:, None], grad_bias, grad_gamma, None


class _Product(torch.autograd.Function):
    """Computes the output, and hands its gradient to the stand-in."""

    @staticmethod
    def forward(ctx: Any, stand_in: Tensor, x: Tensor, folded_weight: Tensor, folded_bias: Tensor) -> Tensor:
        return torch.addmm(folded_bias, x, folded_weight.T, alpha=1 / _BOOST)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None, None
