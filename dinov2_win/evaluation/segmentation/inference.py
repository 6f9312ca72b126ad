"""Predicting whole masks, each at its image's own size. The ranks take the images in turn."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from dinov2_win.data.corrupt_images import Skipped, too_many
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.decoding import decode
from dinov2_win.data.label_masks import IGNORED, Legend
from dinov2_win.data.masked_views import read_labels
from dinov2_win.data.source import UnreadableImage
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.evaluation import image_tables
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.inputs import Inputs
from dinov2_win.evaluation.outcomes import Segmentation
from dinov2_win.evaluation.output_kinds import PREDICTIONS_FILE
from dinov2_win.evaluation.segmentation.mask_outputs import MASK, mask_paths, save_mask
from dinov2_win.evaluation.segmentation.segmenters import Segmenter, upsample
from dinov2_win.system import outputs
from dinov2_win.system.progress import Ticker

T = TypeVar("T")

_IMAGES_BETWEEN_SYNCS = 16  # on each rank
_MOST_VALUES_AT_ONCE = 1 << 26  # of the classes' maps at a mask's size


def score(
    extractor: FeatureExtractor, segmenter: Segmenter, val: MaskedDataset, legend: Legend, keeps_masks: bool = False
) -> tuple[Segmentation, dict[int, bytes]]:
    """Return the outcome, and with `keeps_masks`, on the main rank, each predicted mask as a PNG file."""
    count = len(legend.names)

    def compare(index: int, pixels: np.ndarray) -> tuple[np.ndarray, bytes]:
        labels = read_labels(val.mask(index), legend, pixels.shape[:2], extractor.limits.max_pixels)
        predicted = _likeliest(segmenter.class_scores(extractor, pixels), labels.shape)
        is_labeled = labels != IGNORED
        pairs = labels[is_labeled].astype(np.int32) * count + predicted[is_labeled]
        confusion = np.bincount(pairs, minlength=count**2).reshape(count, count)
        return confusion, legend.encode(predicted) if keeps_masks else b""

    indices = []
    counts = []
    pixels = np.zeros((count, count), np.int64)
    masks = {}
    for index, (confusion, mask) in _for_each_image(extractor, val.images, compare):
        indices.append(index)
        counts.append([confusion.diagonal(), confusion.sum(0), confusion.sum(1)])
        pixels += confusion
        if keeps_masks and extractor.dist_ctx.is_main:
            masks[index] = mask
    return Segmentation(legend.names, np.array(indices), val.images.groups[indices], np.array(counts), pixels), masks


def write_masks(extractor: FeatureExtractor, segmenter: Segmenter, legend: Legend, inputs: Inputs, folder: Path) -> int:
    """Write a mask for each image, and a table of them. Return their number. No mask of the user's is replaced."""
    images = inputs.images
    paths = mask_paths(images, folder)
    with failing_together(extractor.dist_ctx):
        if extractor.dist_ctx.is_main:
            for path in paths:
                outputs.check_replaceable(path, MASK)
            outputs.remove_partial_files(paths)

    def predict(_: int, pixels: np.ndarray) -> bytes:
        return legend.encode(_likeliest(segmenter.class_scores(extractor, pixels), pixels.shape[:2]))

    indices = []
    for index, mask in _for_each_image(extractor, images, predict):
        indices.append(index)
        if extractor.dist_ctx.is_main:
            save_mask(paths[index], mask)
    if extractor.dist_ctx.is_main:
        names = [f"./{paths[index].relative_to(folder).as_posix()}" for index in indices]
        table = folder / PREDICTIONS_FILE
        left_out = inputs.left_out(indices, extractor.skipped(images))
        image_tables.write_csv(table, images, np.array(indices), ["mask"], lambda row: [names[row]], left_out)
    return len(indices)


def _for_each_image(
    extractor: FeatureExtractor, images: Dataset, work: Callable[[int, np.ndarray], T]
) -> Iterator[tuple[int, T]]:
    """Yield, on every rank and in order, the index of each readable image and the result of `work` on its pixels."""
    dist_ctx = extractor.dist_ctx
    decoding = extractor.preprocessing.decoding(extractor.limits.max_pixels)
    ticker = Ticker("Segmenting", "images", len(images))
    chunk_size = _IMAGES_BETWEEN_SYNCS * dist_ctx.size
    own_skipped: Skipped = {}
    for first in range(0, len(images), chunk_size):
        own = {}
        with failing_together(dist_ctx):
            for index in range(first + dist_ctx.rank, min(first + chunk_size, len(images)), dist_ctx.size):
                source = images.source(index)
                try:
                    own[index] = work(index, decode(source, decoding))
                except UnreadableImage as error:
                    own_skipped[source.name] = str(error)
                ticker.advance(dist_ctx.size)
        results = {index: result for of_rank in dist_ctx.all_gather_object(own) for index, result in of_rank.items()}
        yield from sorted(results.items())

    skipped = extractor.gather_corrupt_images(own_skipped)
    extractor.count_corrupt_images(images, skipped, images_read=len(images))
    if len(skipped) == len(images):
        raise too_many(skipped)


def _likeliest(scores: Tensor, size: tuple[int, ...]) -> np.ndarray:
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
