"""Linear layers as the branch executor runs them: it casts their weights, and computes the products itself."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.models.layers import Linear, PatchEmbed


class OpenLinear(Linear):
    """A layer that shows the weight which it computes with."""

    def effective_weight(self, dtype: torch.dtype) -> Tensor:
        """Return that weight, which may or may not be in `dtype` already."""
        return self.weight

    def with_other_gradients(self, output: Tensor, x: Tensor) -> Tensor:
        """Return the `output` for `x`, such that backward reaches all that the effective weight is made of."""
        return output


class MatmulPatchEmbed(PatchEmbed):
    """Computes the convolution as one matrix product, which it is because patches do not overlap."""

    def forward(self, images: Tensor) -> Tensor:
        size = self.proj.kernel_size[0]
        tiles = images.unflatten(3, (-1, size)).unflatten(2, (-1, size))  # [B, C, rows, size, columns, size]
        patches = tiles.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)  # [B, N, C * size * size]
        weight, bias = (parameter.to(images.dtype) for parameter in self.proj.parameters())
        return F.linear(patches, weight.flatten(1), bias)
