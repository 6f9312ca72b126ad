"""Finished segmenters, which score every class at every patch of an image. Their fields are stored by these names.

From those scores come whole masks, each at its image's own size. The ranks take the images in turn.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import ClassVar, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.images.decoding import decode
from dinov2_win.data.images.image_ref import ImageRef, Recent, UnreadableImage
from dinov2_win.data.images.label_masks import IGNORED, Legend
from dinov2_win.data.images.pixel_cache import cached_pixels, pixel_cache
from dinov2_win.data.loading.corrupt_images import Skipped, too_many
from dinov2_win.data.transforms.masked_views import MAX_ASPECT, read_labels
from dinov2_win.data.transforms.preprocessing import digest_of
from dinov2_win.data.transforms.resizing import resize
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.frozen_model import FeatureKind, as_input
from dinov2_win.evaluation.neighbors import Bank, neighbors
from dinov2_win.evaluation.scores import Segmentation
from dinov2_win.models.mask_decoder import MaskDecoder
from dinov2_win.system.progress import Ticker

_STRIDE = 341 / 512  # of a window
_NEIGHBORS = 30
_TEMPERATURE = 0.02

T = TypeVar("T")

_IMAGES_BETWEEN_SYNCS = 16  # on each rank
_MOST_VALUES_AT_ONCE = 1 << 24  # of the classes' maps at a mask's size


class WindowSegmenter(ABC):
    """A head that scores the pixels of square windows."""

    @abstractmethod
    def logits(self, tokens: Tensor, images: Tensor) -> Tensor:
        """Map the patch tokens [B, patches, D] of normalized `images` to [B, classes, S, S], by operators of ONNX."""

    @staticmethod
    def view(pixels: np.ndarray, side: int) -> np.ndarray:
        """Return an image with the windows' `side` as its short one. A view is its own view."""
        scale = side / min(pixels.shape[:2])
        height, width = (min(round(length * scale), MAX_ASPECT * side) for length in pixels.shape[:2])
        return resize(pixels, (width, height))

    def class_scores(self, extractor: FeatureExtractor, pixels: np.ndarray) -> Tensor:
        """Return logits [classes, h, w]: the mean over square windows of the image's `view`."""
        side = extractor.preprocessing.image_size
        resized = self.view(pixels, side)
        height, width = resized.shape[:2]
        corners = itertools.product(window_starts(height, side), window_starts(width, side))
        windows = [(slice(top, top + side), slice(left, left + side)) for top, left in corners]
        logits = self.logits(*patch_tokens(extractor, np.stack([resized[window] for window in windows])))

        sums = logits.new_zeros(logits.shape[1], height, width)
        counts = logits.new_zeros(height, width)
        for (rows, columns), own in zip(windows, logits, strict=True):
            sums[:, rows, columns] += own
            counts[rows, columns] += 1
        return sums / counts


@dataclass(frozen=True)
class LinearSegmenter(WindowSegmenter):
    """A linear map from patch tokens to logits, with the probe's batch norm folded in."""

    name: ClassVar[str] = "linear_segmentation"

    weight: Tensor  # [classes, D]
    bias: Tensor

    def logits(self, tokens: Tensor, images: Tensor) -> Tensor:
        logits = F.linear(tokens, self.weight.to(tokens.device), self.bias.to(tokens.device))
        return upsample(as_maps(logits), images.shape[2:])


@dataclass(frozen=True)
class FineSegmenter(WindowSegmenter):
    """A `MaskDecoder`, which draws edges within a patch."""

    name: ClassVar[str] = "fine_segmentation"

    state: dict[str, Tensor]

    @functools.cached_property
    def decoder(self) -> MaskDecoder:
        """The module with these weights."""
        sizes = (self.state["of_patches.weight"].shape[1], self.state["of_pixels.weight"].shape[1])
        with torch.device("meta"):
            decoder = MaskDecoder(*sizes, classes=len(self.state["correction.bias"]))
        decoder.load_state_dict({name: tensor.clone() for name, tensor in self.state.items()}, assign=True)
        return decoder.requires_grad_(False)

    def logits(self, tokens: Tensor, images: Tensor) -> Tensor:
        return (self.decoder.to(tokens.device) if tokens.is_cuda else self.decoder)(tokens, images)


@dataclass(frozen=True)
class KnnSegmenter:
    """A patch takes the mean class shares of its nearest patches in a bank (Balažević et al., 2023)."""

    name: ClassVar[str] = "knn_segmentation"

    bank: Tensor  # [patches, D]
    shares: Tensor  # [patches, classes]: of each patch's labeled pixels
    keys: Tensor  # as in `Bank`

    @staticmethod
    def view(pixels: np.ndarray, side: int) -> np.ndarray:
        """Return an image squeezed into a square. A view is its own view."""
        return resize(pixels, (side, side))

    def class_scores(self, extractor: FeatureExtractor, pixels: np.ndarray) -> Tensor:
        """Return shares [classes, grid, grid] for the image's `view`."""
        square = self.view(pixels, extractor.preprocessing.image_size)
        (tokens,), _ = patch_tokens(extractor, square[None])
        queries = Bank(tokens, torch.full((len(tokens),), digest_of(square)))
        similarities, rows = neighbors(Bank(self.bank, self.keys), queries, _NEIGHBORS, tokens.device)
        weights = (similarities / _TEMPERATURE).softmax(1).nan_to_num()
        return as_maps(torch.einsum("pk,pkc->pc", weights, self.shares[rows])[None])[0].to(tokens.device)

    def logits(self, tokens: Tensor, images: Tensor) -> Tensor:
        """Return the same for a batch, by operators of ONNX. This lets an image find its own patches in the bank."""
        cosines = F.normalize(tokens, dim=2) @ F.normalize(self.bank, dim=1).T
        nearest, rows = cosines.topk(min(_NEIGHBORS, len(self.bank)))
        return as_maps(((nearest / _TEMPERATURE).softmax(2)[..., None] * self.shares[rows]).sum(2))


Segmenter = LinearSegmenter | FineSegmenter | KnnSegmenter


def window_starts(length: int, side: int) -> list[int]:
    """Return where each window starts, along an axis that is at least as long as one."""
    stride = max(round(_STRIDE * side), 1)
    return [min(stride * number, length - side) for number in range(1 + math.ceil((length - side) / stride))]


def patch_tokens(extractor: FeatureExtractor, squares: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the patch tokens [B, patches, D] of `squares` [B, S, S, C], and those as normalized images.

    The latest are kept, since several heads may be scored on the same images.
    """
    device = extractor.dist_ctx.device
    images = as_input(np.ascontiguousarray(squares), extractor.preprocessing, device)

    def encode() -> Tensor:
        return extractor.model.start(images, FeatureKind.TOKENS, to_host=True)()[:, 1:].clone()

    tokens = extractor.recent_tokens.get(digest_of(squares), encode)
    extractor.check_finite(tokens)
    return tokens.to(device), images


def as_maps(scores: Tensor) -> Tensor:
    """Turn [B, patches, classes] of square images into [B, classes, grid, grid]."""
    return scores.transpose(1, 2).unflatten(2, (math.isqrt(scores.shape[1]), -1))


def upsample(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize [B, classes, h, w] bilinearly."""
    return F.interpolate(maps, list(size), mode="bilinear", align_corners=False)


def score(
    extractor: FeatureExtractor, segmenter: Segmenter, val: MaskedDataset, legend: Legend, keeps_masks: bool = False
) -> tuple[Segmentation, dict[int, bytes]]:
    """Return the outcome, and with `keeps_masks`, on the main rank, each predicted mask as a PNG file."""
    count = len(legend.names)

    def compare(index: int) -> tuple[np.ndarray, bytes]:
        view, labels = _view_and_labels(extractor, segmenter, val.images.ref(index), val.mask(index), legend)
        predicted = likeliest(segmenter.class_scores(extractor, view), labels.shape)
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


def _view_and_labels(
    extractor: FeatureExtractor, segmenter: Segmenter, image: ImageRef, mask: ImageRef, legend: Legend
) -> tuple[np.ndarray, np.ndarray]:
    """Return the segmenter's view of an image, and the labels [H, W] at the image's full size. Both may be cached."""
    decoding = extractor.decoding
    side = extractor.preprocessing.image_size
    cache = pixel_cache(extractor.limits)
    decoded: Recent[np.ndarray] = Recent(1)  # The image is decoded once, and its cost counts for both.

    def whole() -> np.ndarray:
        return decoded.get(None, lambda: decode(image, decoding))

    def make_labels() -> np.ndarray:
        return read_labels(mask, legend, whole().shape[:2], decoding.max_pixels)[..., None]

    view_recipe = (decoding, segmenter.view.__qualname__, side)
    view = cached_pixels(cache, [image], view_recipe, lambda: segmenter.view(whole(), side))
    labels = cached_pixels(cache, [image, mask], (decoding, astuple(legend), "labels"), make_labels)
    return view, labels[..., 0]


def for_each_image(
    extractor: FeatureExtractor,
    images: Dataset,
    work: Callable[[int], T],
    indices: Sequence[int] | None = None,
) -> Iterator[tuple[int, T]]:
    """Yield, on every rank and in order, the index of each image that `work` can read, and its result for that."""
    dist_ctx = extractor.dist_ctx
    indices = range(len(images)) if indices is None else indices
    ticker = Ticker("Segmenting", "images", len(indices))
    chunk_size = _IMAGES_BETWEEN_SYNCS * dist_ctx.size
    own_skipped: Skipped = {}
    for first in range(0, len(indices), chunk_size):
        own = {}
        with failing_together(dist_ctx):
            for index in indices[first + dist_ctx.rank : first + chunk_size : dist_ctx.size]:
                try:
                    own[index] = work(index)
                except UnreadableImage as error:
                    own_skipped[images.ref(index).name] = str(error)
                ticker.advance(dist_ctx.size)
        results = {index: result for of_rank in dist_ctx.all_gather_object(own) for index, result in of_rank.items()}
        yield from sorted(results.items())

    skipped = extractor.gather_corrupt_images(own_skipped)
    extractor.count_corrupt_images(images, skipped, images_read=len(indices))
    if len(skipped) == len(images):
        raise too_many(skipped)


def likeliest(scores: Tensor, size: tuple[int, ...], rows: slice = slice(None)) -> np.ndarray:
    """Return each pixel's best class in `rows`, once `scores` [classes, h, w] are resized bilinearly to `size`."""
    height, width = size
    last = scores.shape[1] - 1
    places = ((torch.arange(height, dtype=torch.float64)[rows] + 0.5) * (last + 1) / height - 0.5).clamp(0, last)
    parts = []
    for own in places.split(max(_MOST_VALUES_AT_ONCE // (len(scores) * width), 1)):
        above = own.long().to(scores.device)
        shares = own.frac().to(scores)[:, None]
        band = scores[:, above].lerp(scores[:, (above + 1).clamp(max=last)], shares)
        parts.append(upsample(band[None], (len(own), width))[0].max(0).indices.byte().cpu())
    return torch.cat(parts).numpy()
