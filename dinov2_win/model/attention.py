"""The attention kernels. Each maps q, k and v [B, N, heads, channels] to an output of the same shape."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def xformers(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(q, k, v)


KERNELS: dict[str, Kernel] = {"sdpa": sdpa, "xformers": xformers}


def why_unusable(kernel: Kernel, device: torch.device, dtype: torch.dtype, head_dim: int = 64) -> str | None:
    """Try `kernel` forward and backward against `sdpa`: xFormers can import and still have no kernel for a card."""
    qkv = torch.randn(3, 2, 50, 2, head_dim, device=device, dtype=dtype, requires_grad=True)
    try:
        ours, theirs = (torch.autograd.grad(f(*qkv).square().sum(), qkv)[0].float() for f in (sdpa, kernel))
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None if (ours - theirs).norm() <= 0.05 * ours.norm() else "its results differ from PyTorch's"
