"""What makes the transformer faster on a CPU, and does nothing for a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.kernels.executor import PackedBlock

# oneDNN builds a kernel for each new shape, which pays only for a large product.
ONEDNN_MIN_MULTIPLIES = 1 << 27
# Computing the activation function again in backward is cheap on a CPU, and saves a quarter of a block's memory.
RECOMPUTE_MIN_BYTES = 8 << 20


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`, through oneDNN if the product is large.

    On a CPU, torch gives fp32 products to MKL, which runs at half speed on AMD's processors. With several threads,
    convolutions go to oneDNN, which does not, and a 1 x 1 convolution over a column of pixels is the same product.
    """
    multiplies = x.numel() * len(weight)
    if not x.is_cpu or x.dtype != torch.float32 or multiplies < ONEDNN_MIN_MULTIPLIES:
        return F.linear(x, weight, bias)
    column = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)  # [1, in, rows, 1], channels last: nothing is copied
    output = F.conv2d(column, weight[:, :, None, None], bias)
    return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight))


def tune_block(block: PackedBlock, dtype: torch.dtype) -> None:
    """Tune a block that computes in `dtype`."""
    block.linear = onednn_linear
    if dtype == torch.float32:  # It needs no boost.
        block.folding = None
    block.recompute_mix_above = RECOMPUTE_MIN_BYTES
