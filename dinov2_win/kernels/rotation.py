"""Rotary positions on packed tokens, in place: the values are not copied, and nothing is saved but the angles."""

from typing import Any

import torch
from torch import Tensor

from dinov2_win.kernels.packing import PackedLayout
from dinov2_win.models.rotary import rotate
from dinov2_win.system.compilation import fusible, is_compiling

_fused_rotate = fusible(rotate)


class PackedRotations:
    """The tables [blocks, tokens, ...] of each crop size, looked up by the rows of a packed matrix."""

    def __init__(self, tables: list[Tensor], layout: PackedLayout) -> None:
        self._tables = torch.cat(tables, dim=1)
        places = torch.arange(self._tables.shape[1], device=self._tables.device)
        by_size = places.split([length for _, length in layout.shapes])
        self._places = torch.cat([own.repeat(count) for own, (count, _) in zip(by_size, layout.shapes, strict=True)])

    def of_block(self, index: int, rows: Tensor | None) -> Tensor:
        """Return a block's cosines and sines for these `rows`, or for all."""
        places = self._places if rows is None else self._places.index_select(0, rows)
        return self._tables[index].index_select(0, places)


def rotate_(qkv: Tensor, rotation: Tensor) -> Tensor:
    """Return what `models.rotary.rotate` would. It may overwrite `qkv`."""
    if is_compiling():  # The plain form is one pass. In place, the compiler would fill a copy and then write it back.
        return _fused_rotate(qkv, rotation)
    return _Rotate.apply(qkv, rotation)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, rotation: Tensor) -> Tensor:
        ctx.save_for_backward(rotation)
        torch.autograd.graph.increment_version(qkv)  # If anything has saved it, backward then refuses.
        turned = qkv.data
        _turn(turned, rotation, 1)
        return turned

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (rotation,) = ctx.saved_tensors
        _turn(grad.data, rotation, -1)  # Attention has just made it, and nothing else holds it.
        return grad, None


def _turn(qkv: Tensor, rotation: Tensor, direction: int) -> None:
    cos, sin = rotation[:, :, None, None].unbind(1)
    u, v = qkv[:, :2].chunk(2, dim=-1)[::direction]  # With the halves swapped, it turns back.
    u_cos, u_sin = (u[..., None, :] * rotation[:, None, None]).unbind(-2)
    torch.addcmul(u_cos, v, sin, value=-1, out=u)
    torch.addcmul(u_sin, v, cos, out=v)
