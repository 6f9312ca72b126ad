"""The gradients of a low-rank adapter, without the gradient of the whole weight that autograd would take first."""

from typing import Any

import torch
from torch import Tensor

from dinov2_win.model.adapters import LowRankAdapter


def with_adapter_gradients(qkv: Tensor, x: Tensor, adapter: LowRankAdapter) -> Tensor:
    """Return `qkv` [tokens, 3D], which the merged weight has made of `x`, such that backward reaches the adapter."""
    return _AdapterGradients.apply(qkv, x.detach(), adapter.down, adapter.up, adapter.scale)


class _AdapterGradients(torch.autograd.Function):
    """For y = x (W + s U V)^T with the gradient g, that of U is s g^T (x V^T), and that of V is s (g U)^T x."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, x: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(x, down, up)
        ctx.scale = scale
        return qkv.view_as(qkv)

    @staticmethod
    def backward(ctx: Any, grad_qkv: Tensor) -> tuple[Tensor | None, ...]:
        x, down, up = ctx.saved_tensors
        grad = grad_qkv.unflatten(1, (3, -1))[:, ::2].transpose(0, 1)  # [2, tokens, D]: of the queries and the values
        hidden = x @ down.to(x.dtype).flatten(0, 1).T  # [tokens, 2 * rank]
        grad_up = grad.mT @ hidden.unflatten(1, (2, -1)).transpose(0, 1)

        grad_hidden = (grad @ up.to(x.dtype)).transpose(0, 1).flatten(1)  # [tokens, 2 * rank]
        grad_down = (grad_hidden.T @ x).view(down.shape)
        return grad_qkv, None, ctx.scale * grad_down.float(), ctx.scale * grad_up.float(), None
