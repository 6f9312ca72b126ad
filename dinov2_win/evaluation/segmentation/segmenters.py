"""Finished segmenters, which score every class at every patch of an image. Their fields are stored by these names."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.data.masked_views import MAX_ASPECT
from dinov2_win.data.preprocessing import resize
from dinov2_win.evaluation.features import FeatureExtractor, FeatureKind, as_input, digest_of
from dinov2_win.evaluation.neighbors import Bank, neighbors

_STRIDE = 341 / 512  # of a window
_NEIGHBORS = 30
_TEMPERATURE = 0.02


@dataclass(frozen=True)
class LinearSegmenter:
    """A linear map from patch tokens to logits, with the probe's batch norm folded in."""

    name: ClassVar[str] = "linear_segmentation"

    weight: Tensor  # [classes, D]
    bias: Tensor

    def class_scores(self, extractor: FeatureExtractor, pixels: np.ndarray) -> Tensor:
        """Return logits [classes, h, w]: the mean over square windows, with the image's short side as theirs."""
        side = extractor.preprocessing.image_size
        scale = side / min(pixels.shape[:2])
        height, width = (min(round(length * scale), MAX_ASPECT * side) for length in pixels.shape[:2])
        resized = resize(pixels, (width, height))
        corners = [(top, left) for top in window_starts(height, side) for left in window_starts(width, side)]

        device = extractor.dist_ctx.device
        sums = torch.zeros(len(self.weight), height, width, device=device)
        counts = torch.zeros(height, width, device=device)
        for top, left in corners:
            tokens = patch_tokens(extractor, resized[top : top + side, left : left + side])
            logits = F.linear(tokens, self.weight.to(device), self.bias.to(device))
            sums[:, top : top + side, left : left + side] += upsample(as_maps(logits[None]), (side, side))[0]
            counts[top : top + side, left : left + side] += 1
        return sums / counts


@dataclass(frozen=True)
class KnnSegmenter:
    """A patch takes the mean class shares of its nearest patches in a bank (Balažević et al., 2023)."""

    name: ClassVar[str] = "knn_segmentation"

    bank: Tensor  # [patches, D]
    shares: Tensor  # [patches, classes]: of each patch's labeled pixels
    keys: Tensor  # as in `Bank`

    def class_scores(self, extractor: FeatureExtractor, pixels: np.ndarray) -> Tensor:
        """Return shares [classes, grid, grid], for the image squeezed into a square."""
        side = extractor.preprocessing.image_size
        square = resize(pixels, (side, side))
        tokens = patch_tokens(extractor, square)
        queries = Bank(tokens, torch.full((len(tokens),), digest_of(square)))
        similarities, rows = neighbors(Bank(self.bank, self.keys), queries, _NEIGHBORS, tokens.device)
        weights = (similarities / _TEMPERATURE).softmax(1).nan_to_num()
        return as_maps(torch.einsum("pk,pkc->pc", weights, self.shares[rows])[None])[0].to(tokens.device)


Segmenter = LinearSegmenter | KnnSegmenter


def window_starts(length: int, side: int) -> list[int]:
    """Return where each window starts, along an axis that is at least as long as one."""
    stride = max(round(_STRIDE * side), 1)
    return [min(stride * number, length - side) for number in range(1 + math.ceil((length - side) / stride))]


def patch_tokens(extractor: FeatureExtractor, pixels: np.ndarray) -> Tensor:
    """Return the patch tokens [patches, D] of one square image."""
    images = as_input(np.ascontiguousarray(pixels[None]), extractor.preprocessing, extractor.dist_ctx.device)
    tokens = extractor.encode(images, FeatureKind.TOKENS)[0, 1:]
    extractor.check_finite(tokens)
    return tokens


def as_maps(scores: Tensor) -> Tensor:
    """Turn [B, patches, classes] of square images into [B, classes, grid, grid]."""
    return scores.transpose(1, 2).unflatten(2, (math.isqrt(scores.shape[1]), -1))


def upsample(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize [B, classes, h, w] bilinearly."""
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)
