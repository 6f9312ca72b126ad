"""Pictures of a dataset: some of its images, their nearest neighbours, and the crops that training sees."""

import itertools
import logging
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from PIL import Image, ImageOps

from dinov2_win.config import Config, resolve, with_values
from dinov2_win.data.dataset import Dataset
from dinov2_win.data.decoding import Decoding, Source, UnreadableImage, decode
from dinov2_win.data.loader import Loader
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.evaluation import knn
from dinov2_win.evaluation.features import Features
from dinov2_win.visualization.image_grids import image_grid, to_image

log = logging.getLogger(__name__)

THUMBNAIL = 112
_NEIGHBORS = 7


def evenly(length: int, count: int) -> list[int]:
    return sorted({(2 * i + 1) * length // (2 * count) for i in range(count)})


def readable(sources: Iterable[Source], decoding: Decoding, size: int) -> Iterator[np.ndarray]:
    """Decoded finely enough for a short side of `size`."""
    for source in sources:
        try:
            yield decode(source, decoding, lambda *sides: 2 * size / min(sides))
        except UnreadableImage as error:
            log.warning("Leaving out %s: %s.", source.name, error)


def neighbor_grid(dataset: Dataset, bank: Features, decoding: Decoding, count: int) -> Image.Image:
    """In each row an image, then those whose features are nearest to its own."""
    queries = evenly(len(bank.indices), count)
    _, nearest = knn.neighbors(bank.values.nan_to_num(), bank.values[queries], _NEIGHBORS + 1, torch.device("cpu"))
    rows = []
    for query, found in zip(queries, nearest.tolist()):
        chosen = bank.indices[[query, *[row for row in found if row != query][:_NEIGHBORS]]]
        images = readable((dataset.source(int(index)) for index in chosen), decoding, THUMBNAIL)
        rows.append([ImageOps.fit(to_image(pixels), (THUMBNAIL, THUMBNAIL)) for pixels in images])
    return image_grid([row for row in rows if row] or [[Image.new("RGB", (1, 1))]])


def crop_grid(dataset: Dataset, config: Config, count: int) -> Image.Image:
    """In each row one image's global crops as the teacher sees them, then masked, then its local crops."""
    config = resolve(with_values(config, {"train.batch_size_per_gpu": count, "train.global_batch_size": count}))
    with Loader(dataset, config, torch.device("cpu"), torch.float32, workers=0) as loader:
        batch = next(loader.stream([0], range(1)))
    preprocessing, patch, side = (
        Preprocessing.from_config(config),
        config.student.patch_size,
        config.crops.global_crops_size,
    )
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (preprocessing.mean, preprocessing.std))
    whole, *local = (crops * std + mean for crops in batch.crops)
    hidden = batch.masks.unflatten(1, (1, side // patch, -1)).repeat_interleave(patch, 2).repeat_interleave(patch, 3)
    columns = itertools.chain.from_iterable(x.split(count) for x in (whole, torch.where(hidden, 0.5, whole), *local))
    zoom = max(1, THUMBNAIL // side)

    def picture(crop: torch.Tensor) -> Image.Image:
        pixels = (crop.permute(1, 2, 0) * 255).round().clamp(0, 255).byte().numpy()
        return to_image(pixels.repeat(zoom, 0).repeat(zoom, 1))

    return image_grid([list(map(picture, row)) for row in zip(*columns)])
