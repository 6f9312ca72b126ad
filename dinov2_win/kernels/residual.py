"""Both ends of a residual branch that runs on some rows of the tokens x: reading those rows, and adding to them.

The other rows are never touched: forward adds to x in place, and backward to its gradient. For that, whatever reads
rows also hands x on, and only that x may be used afterwards.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.system.compilation import fusible, fusible_in_place, is_compiling


def take_rows(x: Tensor, rows: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return x and x[rows]. None stands for all rows."""
    return (x, x) if rows is None else _TakeRows.apply(x, rows)


def normalize_rows(x: Tensor, rows: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return x and the layer norm of x[rows]. A compiler makes one kernel of that, in each direction."""
    if is_compiling() and torch.is_grad_enabled():
        return _NormalizeRows.apply(x, rows, weight, bias, eps)
    x, taken = take_rows(x, rows)
    return x, F.layer_norm(taken, taken.shape[1:], weight, bias, eps)


def normalize_then_add_(x: Tensor, offset: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Return the layer norm of x, and then add `offset` [D] to x. No gradient is taken."""
    return _normalize_then_add(x.data, offset, weight.data, bias.data, eps)


def add_to_rows(x: Tensor, rows: Tensor | None, values: Tensor) -> Tensor:
    """Return x with `values` added to its `rows`, which must be distinct. With rows, x is overwritten."""
    return x + values if rows is None else _AddToRows.apply(x, rows, values)


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows)
        return x.view_as(x), x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor, grad_taken: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        return grad_x.data.index_add_(0, rows, grad_taken), None


class _AddToRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        # Nothing has saved x for backward, since the branch sees only its copy of the rows. Autograd would still refuse
        # the write, because x is a view that a custom function made. `data` is the same memory without that history.
        return x.data.index_add_(0, rows, values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        (rows,) = ctx.saved_tensors
        return grad, None, grad.index_select(0, rows)


class _NormalizeRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, rows: Tensor | None, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        taken, normalized, mean, rstd = _take_and_normalize(x.data, rows, weight.data, bias.data, eps)
        ctx.save_for_backward(rows, x if rows is None else taken, mean, rstd, weight, bias)
        ctx.set_materialize_grads(False)
        return x.view_as(x), normalized

    @staticmethod
    def backward(ctx: Any, grad_x: Tensor | None, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, *saved = ctx.saved_tensors
        saved = [tensor.data for tensor in saved]
        if rows is None:
            grad_x, grad_weight, grad_bias = _norm_gradients(grad_x, grad, *saved)
        else:
            assert grad_x is not None, "The branch's output was added to x."
            grad_weight, grad_bias = _add_norm_gradients(grad_x.data, rows, grad, *saved)
        return grad_x, None, grad_weight, grad_bias, None


@fusible_in_place
def _normalize_then_add(x: Tensor, offset: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    normalized = F.layer_norm(x, x.shape[1:], weight, bias, eps)
    if offset is not None:
        x.add_(offset)
    return normalized


@fusible
def _take_and_normalize(x: Tensor, rows: Tensor | None, weight: Tensor, bias: Tensor, eps: float) -> tuple[Any, ...]:
    taken = None if rows is None else x.index_select(0, rows)
    return taken, *torch.native_layer_norm(x if taken is None else taken, x.shape[1:], weight, bias, eps)


@fusible
def _norm_gradients(
    grad_x: Tensor | None, grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the norm's input, with any `grad_x` that it has from elsewhere, and of its weights."""
    backward = torch.ops.aten.native_layer_norm_backward
    through_norm, grad_weight, grad_bias = backward(grad, x, x.shape[1:], mean, rstd, weight, bias, [True] * 3)
    return through_norm if grad_x is None else grad_x + through_norm, grad_weight, grad_bias


@fusible_in_place
def _add_norm_gradients(grad_x: Tensor, rows: Tensor, grad: Tensor, *saved: Tensor) -> tuple[Tensor, Tensor]:
    through_norm, grad_weight, grad_bias = _norm_gradients.eager(None, grad, *saved)
    grad_x.index_add_(0, rows, through_norm)
    return grad_weight, grad_bias
