"""Training a `MaskDecoder` on the patch tokens of random views, which are computed once."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.images.label_masks import IGNORED, Legend
from dinov2_win.data.loading.sampler import Sampler
from dinov2_win.data.manifest.hold_out import folds
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.segmentation.segmenters import FineSegmenter
from dinov2_win.evaluation.segmentation.views import Request, encode_views
from dinov2_win.models.mask_decoder import MaskDecoder
from dinov2_win.system.progress import Ticker

_VIEWS_PER_IMAGE = 3
_FEWEST_VIEWS = 64
_KEPT_BYTES = 3 << 30
_BATCH_SIZE = 8
_PATCHES_ALONG_A_SIDE = 8  # of the part of a view that a step takes, since the decoder sees no farther
_STEPS_PER_IMAGE = 6
_STEPS_MIN_MAX = (150, 6000)
_LEARNING_RATES = (2e-3, 1e-2)
_FOLDS = 5


class KeptViews(NamedTuple):
    """Random views of the training images, on the CPU."""

    tokens: Tensor  # [views, grid, grid, D]
    images: Tensor  # [views, C, S, S], normalized
    labels: Tensor  # [views, S, S]
    indices: np.ndarray  # [views]: of each one's image
    classes: int

    @classmethod
    def of(cls, extractor: FeatureExtractor, dataset: MaskedDataset, legend: Legend) -> "KeptViews":
        """Take a few of each image, or as many as memory holds. All ranks call this."""
        arch = extractor.backbone.arch
        side, grid = extractor.preprocessing.image_size, extractor.grid
        view_bytes = 4 * grid**2 * arch.embed_dim + (2 * arch.in_chans + 1) * side**2
        count = min(max(_VIEWS_PER_IMAGE * len(dataset.images), _FEWEST_VIEWS), _KEPT_BYTES // view_bytes)
        indices = np.array(Sampler(len(dataset.images), seed=0).take(0, count))
        tokens = torch.empty(count, grid, grid, arch.embed_dim)
        images = torch.empty(count, arch.in_chans, side, side, dtype=torch.float16)
        labels = torch.empty(count, side, side, dtype=torch.uint8)

        size = extractor.resources.batch_size
        batches = np.split(np.arange(count), range(size, count, size))
        requests = (Request(indices[rows], seeds=rows) for rows in batches)
        ticker = Ticker("Computing features", "views", count)
        for rows, views in zip(batches, encode_views(extractor, dataset, legend, requests, size, True), strict=True):
            tokens[rows] = views.tokens.unflatten(1, (grid, grid))
            images[rows] = views.images.half()
            labels[rows] = views.labels
            ticker.advance(len(rows))
        return cls(tokens, images, labels, indices, len(legend.names))


def choose_learning_rate(views: KeptViews, groups: np.ndarray, device: torch.device) -> float:
    """Return the rate at which a short training does best on a fifth of the groups, which it has not seen."""
    is_held_out = folds(np.zeros(len(views.indices), int), groups[views.indices], _FOLDS) == 0
    if not is_held_out.any():
        return _LEARNING_RATES[0]

    def held_out_loss(rate: float) -> float:
        segmenter = train_decoder(views, np.flatnonzero(~is_held_out), rate, device, share_of_steps=0.25)
        decoder = segmenter.decoder.to(device)
        batches = torch.from_numpy(np.flatnonzero(is_held_out)).split(_BATCH_SIZE)
        with torch.no_grad():
            parts = ((views.tokens[rows], views.images[rows], views.labels[rows]) for rows in batches)
            return np.nan_to_num(sum(float(_summed_loss(decoder, *part, device)) for part in parts), nan=np.inf)

    return min(_LEARNING_RATES, key=held_out_loss)


@torch.enable_grad()
def train_decoder(
    views: KeptViews, rows: np.ndarray, rate: float, device: torch.device, share_of_steps: float = 1
) -> FineSegmenter:
    """Learn from these `rows` of the views."""
    steps = np.clip(_STEPS_PER_IMAGE * len(np.unique(views.indices[rows])), *_STEPS_MIN_MAX)
    steps = math.ceil(share_of_steps * steps)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        decoder = MaskDecoder(views.tokens.shape[-1], views.images.shape[1], views.classes).to(device)
    # The tokens are hundreds of numbers that vary by several units, so their layer takes smaller steps.
    of_patches = list(decoder.of_patches.parameters())
    others = [weight for name, weight in decoder.named_parameters() if not name.startswith("of_patches")]
    optimizer = torch.optim.AdamW([{"params": of_patches}, {"params": others}], weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [rate / 10, rate], steps, pct_start=0.1)

    rng = np.random.default_rng(0)
    ticker = Ticker("Training the head", "steps", steps)
    for _ in range(steps):
        parts = [_random_part(views, row, rng) for row in rng.choice(rows, _BATCH_SIZE)]
        tokens, images, labels = map(torch.stack, zip(*parts, strict=True))
        loss = _summed_loss(decoder, tokens, images, labels, device) / max(int((labels != IGNORED).sum()), 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        ticker.advance()
    return FineSegmenter({name: tensor.cpu() for name, tensor in decoder.state_dict().items()})


def _random_part(views: KeptViews, row: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
    grid = views.tokens.shape[1]
    patch = views.labels.shape[1] // grid
    side = min(_PATCHES_ALONG_A_SIDE, grid)
    top, left = rng.integers(grid - side + 1, size=2)
    rows, columns = (slice(patch * start, patch * (start + side)) for start in (top, left))
    tokens = views.tokens[row, top : top + side, left : left + side]
    return tokens, views.images[row, :, rows, columns], views.labels[row, rows, columns]


def _summed_loss(decoder: MaskDecoder, tokens: Tensor, images: Tensor, labels: Tensor, device: torch.device) -> Tensor:
    images = images.to(device, torch.float32, memory_format=torch.channels_last)
    logits = decoder(tokens.to(device).flatten(1, 2), images)
    return F.cross_entropy(logits, labels.to(device).long(), ignore_index=IGNORED, reduction="sum")
