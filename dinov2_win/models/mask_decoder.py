"""A small head that turns patch tokens into logits for each pixel. The image itself shows where edges run."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.models.layers import Conv2d, Linear

_WIDTH = 16


class MaskDecoder(nn.Module):
    """Adds to each patch's logits, enlarged, a correction from the pixels and from what their patches are."""

    def __init__(self, dim: int, channels: int, classes: int) -> None:
        super().__init__()
        self.of_patches = Linear(dim, classes + _WIDTH)
        self.of_pixels = Conv2d(channels, _WIDTH, kernel_size=3, padding=1)
        self.mix = Conv2d(_WIDTH, _WIDTH, kernel_size=3, padding=1)
        self.correction = Conv2d(_WIDTH, classes, kernel_size=1)

    def forward(self, tokens: Tensor, images: Tensor) -> Tensor:
        """Map the tokens [B, patches, D] of square `images` [B, C, S, S] to logits [B, classes, S, S]."""
        maps = self.of_patches(tokens).unflatten(1, (math.isqrt(tokens.shape[1]), -1)).permute(0, 3, 1, 2)
        maps = F.interpolate(maps, images.shape[2:], mode="bilinear")
        coarse, context = maps.split([maps.shape[1] - _WIDTH, _WIDTH], dim=1)
        hidden = F.relu(context + self.of_pixels(images))
        return coarse + self.correction(F.relu(self.mix(hidden)))
