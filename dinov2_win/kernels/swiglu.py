"""SwiGLU's activation, SiLU(gate) * value, in fewer passes over memory than autograd would take."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.models.layers import GatedSiLU


class LeanGatedSiLU(GatedSiLU):
    """A `GatedSiLU` that may overwrite its input."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # The compiler makes one kernel of the plain form.
            return super().forward(x)
        if x.requires_grad:
            return _GatedSiLU.apply(x)
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate, inplace=True).mul_(value)


class _GatedSiLU(torch.autograd.Function):
    """Saves the two derivatives instead of the input, so that backward is one product, with nothing to join."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        derivatives = torch.empty_like(x)
        by_gate, by_value = derivatives.chunk(2, dim=-1)
        torch.ops.aten.silu_backward.grad_input(value, gate, grad_input=by_gate)  # value * SiLU'(gate)
        torch.ops.aten.silu.out(gate, out=by_value)  # SiLU(gate)
        ctx.save_for_backward(derivatives)
        return by_value * value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (derivatives,) = ctx.saved_tensors
        # They become the gradient in place, so backward can run only once.
        return derivatives.unflatten(-1, (2, -1)).mul_(grad.unsqueeze(-2)).flatten(-2)
