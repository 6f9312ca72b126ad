"""The attention kernels. Each maps packed qkv [tokens, 3, heads, head_dim] to [tokens, heads, head_dim]."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dinov2_win.kernels.packing import PackedLayout, pack, packed_layout, unpack
from dinov2_win.kernels.rotation import rotate_
from dinov2_win.models.layers import BatchLayout
from dinov2_win.system.torch_private import efficient_attention_backward, efficient_attention_forward

AttentionKernel = Callable[[Tensor, PackedLayout], Tensor]

_TOLERANCE = 0.05  # far above the rounding of half precision, and far below the error of a wrong kernel
_NO_BIAS = None
_NO_DROPOUT = 0.0
_NO_MASK = 0


class KernelLayout(NamedTuple):
    """The `Layout` of packed tokens, which attends with a kernel."""

    rows: PackedLayout
    kernel: AttentionKernel
    rotation: Tensor | None = None  # for each of the rows

    def rotate(self, qkv: Tensor) -> Tensor:
        assert self.rotation is not None, "The model has given its rotary blocks their positions."
        return rotate_(qkv, self.rotation)

    def attend(self, qkv: Tensor) -> Tensor:
        return self.kernel(qkv, self.rows)


def sdpa(qkv: Tensor, layout: PackedLayout) -> Tensor:
    """Attend with whichever kernel PyTorch picks, in one call for each crop size."""
    return pack([BatchLayout().attend(batch) for batch in unpack(qkv, layout)])


def packed(qkv: Tensor, layout: PackedLayout) -> Tensor:
    """Attend with PyTorch's memory-efficient kernel, which takes all crop sizes at once. Nothing is split or joined."""
    return _PackedAttention.apply(qkv, layout)


def xformers(qkv: Tensor, layout: PackedLayout) -> Tensor:
    """Attend with xFormers, which is optional."""
    from xformers.ops import memory_efficient_attention

    return pack([memory_efficient_attention(*batch.unbind(2)) for batch in unpack(qkv, layout)])


KERNELS: dict[str, AttentionKernel] = {"sdpa": sdpa, "packed": packed, "xformers": xformers}


def why_unusable(kernel: AttentionKernel, device: torch.device, dtype: torch.dtype, head_dim: int = 64) -> str | None:
    """Try `kernel` forward and backward against `sdpa`, and return what went wrong, if anything.

    A library can import and still have no kernel for a card or a head size, so only a real call tells.
    """
    layout = packed_layout(((2, 70), (3, 10)), device)
    qkv = torch.randn(2 * 70 + 3 * 10, 3, 2, head_dim, device=device, dtype=dtype, requires_grad=True)

    def gradient(attend: AttentionKernel) -> Tensor:
        loss = attend(qkv, layout).square().sum()
        return torch.autograd.grad(loss, qkv)[0].float().cpu()

    try:
        expected = gradient(sdpa)
        actual = gradient(kernel)
    except Exception as error:  # an absent or broken library fails in many ways
        return f"{type(error).__name__}: {error}".splitlines()[0]
    agrees = (actual - expected).norm() <= _TOLERANCE * expected.norm()
    return None if agrees else "its results differ from PyTorch's"


class _PackedAttention(torch.autograd.Function):
    """Has the backward kernel write the gradients of q, k and v side by side, as the layer that made them needs."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, layout: PackedLayout) -> Tensor:
        longest = max(length for _, length in layout.shapes)
        # The arguments go by position, which the dispatcher reads faster. Queries and keys are the same sequences.
        ctx.sequences = (layout.starts, layout.starts, longest, longest)
        q, k, v = qkv[None].unbind(2)  # [1, tokens, heads, head_dim]
        out, logsumexp, seed, offset, *_ = efficient_attention_forward(
            q, k, v, _NO_BIAS, *ctx.sequences, _NO_DROPOUT, _NO_MASK, ctx.needs_input_grad[0]
        )
        ctx.save_for_backward(qkv, out, logsumexp, seed, offset)
        return out[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor, None]:
        qkv, out, logsumexp, seed, offset = ctx.saved_tensors
        tensors = (grad_out[None], *qkv[None].unbind(2), _NO_BIAS, out)
        dropout = (_NO_DROPOUT, seed, offset)
        grad_q, *_ = efficient_attention_backward(
            *tensors,
            *ctx.sequences,
            logsumexp,
            *dropout,
            _NO_MASK,
            bias_requires_grad=False,
            shared_storage_dqdkdv=True,
        )
        return grad_q.as_strided(qkv.shape, qkv.stride()), None  # It is the first third of one buffer, shaped like qkv.
