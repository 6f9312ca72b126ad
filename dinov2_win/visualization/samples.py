"""Pictures of a dataset: some of its images, their nearest neighbors, and the crops that training sees."""

import logging
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from dinov2_win.config import Config, resolve, with_values
from dinov2_win.data.batches import MicroBatch
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.decoding import Decoding, decode
from dinov2_win.data.loader import Loader
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.data.source import UnreadableImage
from dinov2_win.evaluation import knn
from dinov2_win.evaluation.features import Features
from dinov2_win.visualization.image_grids import enlarge, image_grid, to_image

log = logging.getLogger(__name__)

THUMBNAIL_SIZE = 112  # in pixels
_NEIGHBORS = 7
_MASK_GRAY = 0.5


def evenly_spaced(length: int, count: int) -> list[int]:
    """Cut `range(length)` into `count` equal parts, and return the middle of each, without repeats."""
    middles = {(2 * part + 1) * length // (2 * count) for part in range(count)}
    return sorted(middles)


def decode_readable(dataset: Dataset, indices: Iterable[int], decoding: Decoding, size: int) -> Iterator[np.ndarray]:
    """Yield the pixels of the images `indices`, finely enough for a short side of `size`. Leave out corrupt ones."""

    def scale_needed(width: int, height: int) -> float:
        return 2 * size / min(width, height)

    for index in indices:
        source = dataset.source(int(index))
        try:
            yield decode(source, decoding, scale_needed)
        except UnreadableImage as error:
            log.warning("Leaving out %s: %s.", source.name, error)


def neighbor_grid(dataset: Dataset, bank: Features, decoding: Decoding, count: int) -> Image.Image:
    """Draw `count` rows, each with one image of `bank` and then those whose features are nearest to its own."""
    queries = evenly_spaced(len(bank.indices), count)
    # One more is needed, since an image is usually its own nearest neighbor.
    _, nearest = knn.neighbors(bank.values.nan_to_num(), bank.values[queries], _NEIGHBORS + 1, torch.device("cpu"))

    rows = []
    for query, candidates in zip(queries, nearest.tolist()):
        neighbors = [candidate for candidate in candidates if candidate != query]
        indices = bank.indices[[query, *neighbors[:_NEIGHBORS]]]
        images = decode_readable(dataset, indices, decoding, THUMBNAIL_SIZE)
        thumbnails = [ImageOps.fit(to_image(pixels), (THUMBNAIL_SIZE, THUMBNAIL_SIZE)) for pixels in images]
        if thumbnails:
            rows.append(thumbnails)
    return image_grid(rows) if rows else Image.new("RGB", (1, 1))


def crop_grid(dataset: Dataset, config: Config, count: int) -> Image.Image:
    """Draw `count` rows, each with one image's global crops, the same with their masks, and its local crops."""
    batch = _first_micro_batch(dataset, config, count)
    for name, reason in batch.corrupt_images.items():
        log.warning("Showing another image in place of %s: %s.", name, reason)
    preprocessing = Preprocessing.from_config(config)
    global_crops, *local_crops = [_denormalize(crops, preprocessing) for crops in batch.crops]
    masked_crops = _gray_out(global_crops, torch.from_numpy(batch.masks), config.student.patch_size)

    zoom = max(1, THUMBNAIL_SIZE // config.crops.global_crops_size)
    pictures = []
    for crops in (global_crops, masked_crops, *local_crops):
        pictures += [enlarge(_to_picture(crop), zoom) for crop in crops]

    # A micro-batch is crop-major, so every `count`-th picture is of the same image.
    return image_grid([pictures[image::count] for image in range(count)])


def _first_micro_batch(dataset: Dataset, config: Config, batch_size: int) -> MicroBatch:
    sizes = {"train.batch_size_per_gpu": batch_size, "train.global_batch_size": batch_size}
    resolved = resolve(with_values(config, sizes))
    with Loader(dataset, resolved, torch.device("cpu"), torch.float32, workers=0) as loader:
        return next(loader.stream([0], range(1)))


def _denormalize(crops: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Bring normalized crops [B, C, S, S] back to values from 0 to 1."""
    mean = torch.tensor(preprocessing.mean).view(-1, 1, 1)
    std = torch.tensor(preprocessing.std).view(-1, 1, 1)
    return crops * std + mean


def _gray_out(crops: Tensor, masks: Tensor, patch_size: int) -> Tensor:
    """Cover the patches of `crops` [B, C, S, S] for which `masks` [B, patches] is true."""
    grid = crops.shape[-1] // patch_size
    masked_patches = masks.unflatten(1, (1, grid, grid))
    masked_pixels = masked_patches.repeat_interleave(patch_size, dim=2).repeat_interleave(patch_size, dim=3)
    return torch.where(masked_pixels, _MASK_GRAY, crops)


def _to_picture(crop: Tensor) -> Image.Image:
    """Make a picture of one crop [C, S, S] with values from 0 to 1."""
    pixels = (crop.permute(1, 2, 0) * 255).round().clamp(0, 255).byte()
    return to_image(pixels.numpy())
