"""The attention kernels. Each maps q, k and v [B, N, heads, head_dim] to an output of the same shape."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

AttentionKernel = Callable[[Tensor, Tensor, Tensor], Tensor]

_TOLERANCE = 0.05  # far above the rounding of half precision, and far below the error of a wrong kernel


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend with PyTorch's own kernels, which want the heads before the tokens."""
    mixed = F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    return mixed.transpose(1, 2)


def xformers(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attend with xFormers, which is optional."""
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(q, k, v)


KERNELS: dict[str, AttentionKernel] = {"sdpa": sdpa, "xformers": xformers}


def why_unusable(kernel: AttentionKernel, device: torch.device, dtype: torch.dtype, head_dim: int = 64) -> str | None:
    """Try `kernel` forward and backward against `sdpa`, and return what went wrong, if anything.

    xFormers can import and still have no kernel for a card, so only a real call tells.
    """
    qkv = torch.randn(3, 2, 50, 2, head_dim, device=device, dtype=dtype, requires_grad=True)

    def gradient(attend: AttentionKernel) -> Tensor:
        loss = attend(*qkv).square().sum()
        return torch.autograd.grad(loss, qkv)[0].float()

    try:
        expected = gradient(sdpa)
        actual = gradient(kernel)
    except Exception as error:  # an absent or broken library fails in many ways
        return f"{type(error).__name__}: {error}".splitlines()[0]
    agrees = (actual - expected).norm() <= _TOLERANCE * expected.norm()
    return None if agrees else "its results differ from PyTorch's"
