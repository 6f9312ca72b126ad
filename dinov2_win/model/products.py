"""The matrix product behind the transformer's linear layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

ONEDNN_MIN_MULTIPLIES = 1 << 27  # multiplications


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for x [rows, in].

    On a CPU, torch gives fp32 products to MKL, which runs at half speed on AMD's processors. With several threads,
    convolutions go to oneDNN, which does not, and a 1 x 1 convolution over a column of pixels is the same product.
    """
    if x.is_cpu and x.dtype == torch.float32 and len(x) * weight.numel() >= ONEDNN_MIN_MULTIPLIES:
        column = x.reshape(1, len(x), 1, -1).permute(0, 3, 1, 2)  # channels last, so nothing is copied
        return F.conv2d(column, weight[:, :, None, None], bias).permute(0, 2, 3, 1).flatten(0, 2)
    return F.linear(x, weight, bias)
