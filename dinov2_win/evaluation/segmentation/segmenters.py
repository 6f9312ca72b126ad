"""Finished segmenters, which score every class at every patch of an image. Their fields are stored by these names.

From those scores come whole masks, each at its image's own size. The ranks take the images in turn.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.images.decoding import decode
from dinov2_win.data.images.image_ref import UnreadableImage
from dinov2_win.data.images.label_masks import IGNORED, Legend
from dinov2_win.data.loading.corrupt_images import Skipped, too_many
from dinov2_win.data.transforms.masked_views import MAX_ASPECT, read_labels
from dinov2_win.data.transforms.preprocessing import digest_of
from dinov2_win.data.transforms.resizing import resize
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.frozen_model import FeatureKind, as_input
from dinov2_win.evaluation.neighbors import Bank, neighbors
from dinov2_win.evaluation.scores import Segmentation
from dinov2_win.system.progress import Ticker

_STRIDE = 341 / 512  # of a window
_NEIGHBORS = 30
_TEMPERATURE = 0.02

T = TypeVar("T")

_IMAGES_BETWEEN_SYNCS = 16  # on each rank
_MOST_VALUES_AT_ONCE = 1 << 26  # of the classes' maps at a mask's size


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
    tokens = extractor.model.encode(images, FeatureKind.TOKENS)[0, 1:]
    extractor.check_finite(tokens)
    return tokens


def as_maps(scores: Tensor) -> Tensor:
    """Turn [B, patches, classes] of square images into [B, classes, grid, grid]."""
    return scores.transpose(1, 2).unflatten(2, (math.isqrt(scores.shape[1]), -1))


def upsample(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize [B, classes, h, w] bilinearly."""
    return F.interpolate(maps, size, mode="bilinear", align_corners=False)


def score(
    extractor: FeatureExtractor, segmenter: Segmenter, val: MaskedDataset, legend: Legend, keeps_masks: bool = False
) -> tuple[Segmentation, dict[int, bytes]]:
    """Return the outcome, and with `keeps_masks`, on the main rank, each predicted mask as a PNG file."""
    count = len(legend.names)

    def compare(index: int, pixels: np.ndarray) -> tuple[np.ndarray, bytes]:
        labels = read_labels(val.mask(index), legend, pixels.shape[:2], extractor.limits.max_pixels)
        predicted = likeliest(segmenter.class_scores(extractor, pixels), labels.shape)
        is_labeled = labels != IGNORED
        pairs = labels[is_labeled].astype(np.int32) * count + predicted[is_labeled]
        confusion = np.bincount(pairs, minlength=count**2).reshape(count, count)
        return confusion, legend.encode(predicted) if keeps_masks else b""

    indices = []
    counts = []
    pixels = np.zeros((count, count), np.int64)
    masks = {}
    for index, (confusion, mask) in for_each_image(extractor, val.images, compare):
        indices.append(index)
        counts.append([confusion.diagonal(), confusion.sum(0), confusion.sum(1)])
        pixels += confusion
        if keeps_masks and extractor.dist_ctx.is_main:
            masks[index] = mask
    return Segmentation(legend.names, np.array(indices), val.images.groups[indices], np.array(counts), pixels), masks


def for_each_image(
    extractor: FeatureExtractor, images: Dataset, work: Callable[[int, np.ndarray], T]
) -> Iterator[tuple[int, T]]:
    """Yield, on every rank and in order, the index of each readable image and the result of `work` on its pixels."""
    dist_ctx = extractor.dist_ctx
    ticker = Ticker("Segmenting", "images", len(images))
    chunk_size = _IMAGES_BETWEEN_SYNCS * dist_ctx.size
    own_skipped: Skipped = {}
    for first in range(0, len(images), chunk_size):
        own = {}
        with failing_together(dist_ctx):
            for index in range(first + dist_ctx.rank, min(first + chunk_size, len(images)), dist_ctx.size):
                ref = images.ref(index)
                try:
                    own[index] = work(index, decode(ref, extractor.decoding))
                except UnreadableImage as error:
                    own_skipped[ref.name] = str(error)
                ticker.advance(dist_ctx.size)
        results = {index: result for of_rank in dist_ctx.all_gather_object(own) for index, result in of_rank.items()}
        yield from sorted(results.items())

    skipped = extractor.gather_corrupt_images(own_skipped)
    extractor.count_corrupt_images(images, skipped, images_read=len(images))
    if len(skipped) == len(images):
        raise too_many(skipped)


def likeliest(scores: Tensor, size: tuple[int, ...]) -> np.ndarray:
    """Resize `scores` [classes, h, w] to `size`, a few classes at a time, and return each pixel's best class."""
    height, width = size
    best = torch.full(size, -torch.inf, device=scores.device)
    classes = torch.zeros(size, dtype=torch.uint8, device=scores.device)
    step = max(_MOST_VALUES_AT_ONCE // (height * width), 1)
    for first in range(0, len(scores), step):
        values, among = upsample(scores[None, first : first + step], (height, width))[0].max(0)
        classes = torch.where(values > best, (first + among).byte(), classes)
        best = torch.maximum(best, values)
    return classes.cpu().numpy()
