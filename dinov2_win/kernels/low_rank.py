"""An adapted layer in training: its weight is merged in one pass, and gets no gradient as a whole."""

from typing import Any

import torch
from torch import Tensor

from dinov2_win.kernels.linear import OpenLinear
from dinov2_win.models.adapters import AdaptedQKV, LowRankAdapter


class OpenAdaptedQKV(AdaptedQKV, OpenLinear):
    """Its weight is rounded after the sum with the offsets, or small ones would be lost."""

    @torch.no_grad()
    def effective_weight(self, dtype: torch.dtype) -> Tensor:
        queries, keys, values = self.weight.chunk(3)
        query_offset, value_offset = self.adapter()
        merged = torch.empty_like(self.weight, dtype=dtype)
        merged_queries, merged_keys, merged_values = merged.chunk(3)
        torch.add(queries, query_offset, out=merged_queries)
        merged_keys.copy_(keys)
        torch.add(values, value_offset, out=merged_values)
        return merged

    def with_other_gradients(self, output: Tensor, x: Tensor) -> Tensor:
        adapter = self.adapter
        if not isinstance(adapter, LowRankAdapter):  # An average's is not trained.
            return output
        return _AdapterGradients.apply(output, x.detach(), adapter.down, adapter.up, adapter.scale)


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
