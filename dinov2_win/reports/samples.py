"""Pictures of a dataset: some of its images, their nearest neighbors, and the crops that training sees."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from dinov2_win.config import Config, resolve, with_values
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.images.image_ref import UnreadableImage
from dinov2_win.data.loading.batches import MicroBatch
from dinov2_win.data.loading.loader import Loader
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.evaluation.features import Features
from dinov2_win.evaluation.labeled import LabeledFeatures
from dinov2_win.evaluation.neighbors import Bank, neighbors
from dinov2_win.reports.image_grids import as_text, enlarge, image_grid, to_image

log = logging.getLogger(__name__)

THUMBNAIL_SIZE = 112  # in pixels
EXAMPLES = 6  # images in the pictures of features
_NEIGHBORS = 5
_MASK_GRAY = (128, 128, 128)


class Shown(NamedTuple):
    """Some images of a dataset, with their features and the names of their classes, if they have any."""

    dataset: Dataset
    features: Features
    labels: Sequence[str] = ()

    @classmethod
    def of(cls, labeled: LabeledFeatures) -> "Shown":
        """Return the images that have these features."""
        titles = labeled.dataset.titles
        return cls(labeled.dataset.images, labeled.features, [titles[label] for label in labeled.targets.tolist()])


class Thumbnail(NamedTuple):
    """A small picture of an image. Runs store these fields, in this order."""

    picture: str  # a JPEG file, in base 64
    name: str
    label: str
    relation: str  # to the first image of its row: "query", "same" or "other" by class, or "unlabeled"; or a "pair"


NeighborRow = list[Thumbnail]


def evenly_spaced(length: int, count: int) -> list[int]:
    """Cut `range(length)` into `count` equal parts, and return the middle of each, without repeats."""
    middles = {(2 * part + 1) * length // (2 * count) for part in range(count)}
    return sorted(middles)


def decode_readable(dataset: Dataset, indices: Iterable[int], decoding: Decoding, size: int) -> Iterator[np.ndarray]:
    """Yield the pixels of the images `indices`, finely enough for a short side of `size`. Leave out corrupt ones."""

    def scale_needed(width: int, height: int) -> float:
        return 2 * size / min(width, height)

    for index in indices:
        ref = dataset.ref(int(index))
        try:
            yield decode(ref, decoding, scale_needed)
        except UnreadableImage as error:
            log.warning("Leaving out %s: %s.", ref.name, error)


def neighbor_rows(bank: Shown, queries: Shown, decoding: Decoding) -> list[NeighborRow]:
    """Return a few of `queries`, each followed by the images of `bank` whose features are nearest to its own."""
    chosen = evenly_spaced(len(queries.features.indices), EXAMPLES)
    own = queries.features.select(np.array(chosen))
    all_rows = Bank(bank.features.values.nan_to_num(), bank.features.digests)
    own_rows = Bank(own.values.nan_to_num(), own.digests)
    similarities, nearest = neighbors(all_rows, own_rows, _NEIGHBORS, torch.device("cpu"))

    def thumbnails(shown: Shown, row: int, query_label: str | None) -> Iterator[Thumbnail]:
        index = int(shown.features.indices[row])
        label = shown.labels[row] if shown.labels else ""
        relation = "query" if query_label is None else _relation(label, query_label)
        for pixels in decode_readable(shown.dataset, [index], decoding, THUMBNAIL_SIZE):
            picture = ImageOps.fit(to_image(pixels), (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
            yield Thumbnail(as_text(picture), shown.dataset.name(index), label, relation)

    rows = []
    for query, found, is_another in zip(chosen, nearest, similarities.isfinite()):
        for first in thumbnails(queries, query, None):
            others = [thumbnails(bank, row, first.label) for row in found[is_another].tolist()]
            rows.append([first, *itertools.chain(*others)])
    return rows


def crop_grid(dataset: Dataset, config: Config, count: int) -> Image.Image:
    """Draw `count` rows, each with one image's global crops, the same with their masks, and its local crops."""
    batch = _first_micro_batch(dataset, config, count)
    for name, reason in batch.corrupt_images.items():
        log.warning("Showing another image in place of %s: %s.", name, reason)
    preprocessing = Preprocessing.from_config(config)
    global_crops, *local_crops = [_to_pictures(crops, preprocessing) for crops in batch.crops]
    masked_crops = map(_gray_out, global_crops, batch.patch_masks)

    zoom = max(1, THUMBNAIL_SIZE // config.crops.global_crops_size)
    pictures = [enlarge(crop, zoom) for crop in itertools.chain(global_crops, masked_crops, *local_crops)]

    # A micro-batch is crop-major, so every `count`-th picture is of the same image.
    return image_grid([pictures[image::count] for image in range(count)])


def _first_micro_batch(dataset: Dataset, config: Config, batch_size: int) -> MicroBatch:
    sizes = {"train.batch_size_per_gpu": batch_size, "train.global_batch_size": batch_size}
    resolved = resolve(with_values(config, sizes))
    with Loader(dataset, resolved, torch.device("cpu"), torch.float32, workers=0) as loader:
        return next(loader.stream([0], range(1)))


def _to_pictures(crops: Tensor, preprocessing: Preprocessing) -> list[Image.Image]:
    """Make a picture of each of the normalized `crops` [B, C, S, S]."""
    values = crops.permute(0, 2, 3, 1) * torch.tensor(preprocessing.std) + torch.tensor(preprocessing.mean)
    return [to_image(pixels) for pixels in (values * 255).round().clamp(0, 255).byte().numpy()]


def _gray_out(crop: Image.Image, patch_mask: np.ndarray) -> Image.Image:
    """Cover the patches of a square `crop` for which `patch_mask` [patches] is true."""
    from torchvision.transforms.functional import pil_to_tensor, to_pil_image
    from torchvision.utils import draw_segmentation_masks

    grid = math.isqrt(len(patch_mask))
    covered = torch.from_numpy(np.kron(patch_mask.reshape(grid, grid), np.ones((crop.width // grid,) * 2, bool)))
    return to_pil_image(draw_segmentation_masks(pil_to_tensor(crop), covered, alpha=1, colors=_MASK_GRAY))


def _relation(label: str, query_label: str) -> str:
    if not label:
        return "unlabeled"
    return "same" if label == query_label else "other"
