"""The linear segmentation probe of DINOv2: batch norm, and a linear map from each patch token to the classes.

The ranks divide the backbone's work. Each then trains the head on the whole batch, so no gradients are exchanged.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.images.label_masks import IGNORED, Legend
from dinov2_win.data.loading.sampler import Sampler
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.probes.segmentation import SegmentationProbe
from dinov2_win.evaluation.segmentation.segmenters import LinearSegmenter, as_maps, upsample
from dinov2_win.evaluation.segmentation.views import Request, encode_views
from dinov2_win.system.progress import Ticker

_BATCH_SIZE = 16
_PASSES = 100
_STEPS_MIN_MAX = (500, 40_000)
_WARMUP_SHARE = 1500 / 40_000
_LEARNING_RATE = 1e-3
_WEIGHT_DECAY = 1e-4
_CROPS_PER_IMAGE = 4
_FEWEST_CROPS = 256
_KEPT_CROPS_BYTES = 2 << 30


@dataclass(frozen=True)
class ProbeSettings:
    """How the probe trains. None of it depends on the machine."""

    steps: int
    batch_size: int  # over all ranks
    kept_crops: int  # whose features are computed once and used in turn; with 0, every step has fresh crops

    @classmethod
    def of(cls, options: SegmentationProbe, images: int, extractor: FeatureExtractor) -> "ProbeSettings":
        """Fill in what the user left open. Crops are kept unless they would take too much memory."""
        batch_size = options.batch_size or _BATCH_SIZE
        steps = options.steps or int(np.clip(math.ceil(_PASSES * images / batch_size), *_STEPS_MIN_MAX))
        crops = min(max(_CROPS_PER_IMAGE * images, _FEWEST_CROPS), steps * batch_size)
        crop_bytes = 4 * extractor.grid**2 * extractor.backbone.arch.embed_dim + extractor.preprocessing.image_size**2
        is_fresh = options.fresh_crops or crops * crop_bytes > _KEPT_CROPS_BYTES
        return cls(steps, batch_size, kept_crops=0 if is_fresh else crops)


class _Head(nn.Module):
    def __init__(self, dim: int, classes: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(dim)
        self.weight = nn.Parameter(0.01 * torch.randn(classes, dim, generator=torch.Generator().manual_seed(0)))
        self.bias = nn.Parameter(torch.zeros(classes))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(self.norm(tokens.flatten(0, 1)).view_as(tokens), self.weight, self.bias)

    @torch.no_grad()
    def folded(self) -> LinearSegmenter:
        """In evaluation, the norm is x * scale + shift."""
        norm = self.norm
        assert norm.running_mean is not None and norm.running_var is not None, "The norm tracks its statistics."
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        shift = norm.bias - norm.running_mean * scale
        return LinearSegmenter((self.weight * scale).cpu(), (self.bias + self.weight @ shift).cpu())


def fit(extractor: FeatureExtractor, train: MaskedDataset, legend: Legend, settings: ProbeSettings) -> LinearSegmenter:
    """Train the head by AdamW on the mean cross-entropy of the labeled pixels, and return it."""
    device = extractor.dist_ctx.device
    head = _Head(extractor.backbone.arch.embed_dim, len(legend.names)).to(device)
    optimizer = torch.optim.AdamW(head.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    warmup_steps = math.ceil(_WARMUP_SHARE * settings.steps)

    ticker = Ticker("Training the probe", "steps", settings.steps)
    for step, (tokens, labels) in enumerate(_batches(extractor, train, legend, settings)):
        warmup = min((step + 1) / warmup_steps, 1)
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * warmup * (1 - step / settings.steps)
        logits = upsample(as_maps(head(tokens.to(device))), (labels.shape[1], labels.shape[2]))
        total = F.cross_entropy(logits, labels.to(device).long(), ignore_index=IGNORED, reduction="sum")
        optimizer.zero_grad()
        (total / max(int((labels != IGNORED).sum()), 1)).backward()
        optimizer.step()
        ticker.advance()

    # A GPU's sums come in any order, so the ranks' heads differ by rounding. All must predict alike.
    return extractor.dist_ctx.broadcast_object(head.folded())


def _batches(
    extractor: FeatureExtractor, train: MaskedDataset, legend: Legend, settings: ProbeSettings
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each step's tokens and labels. A crop's number is its seed, so no crop depends on the ranks."""
    size = settings.batch_size
    crops = settings.kept_crops or settings.steps * size
    images = Sampler(len(train.images), seed=0)
    numbers = (np.arange(start, min(start + size, crops)) for start in range(0, crops, size))
    requests = (Request(np.array(images.take(int(seeds[0]), len(seeds))), seeds) for seeds in numbers)
    batches = ((views.tokens, views.labels) for views in encode_views(extractor, train, legend, requests, size))
    if not settings.kept_crops:
        yield from batches
        return

    ticker = Ticker("Computing features", "crops", crops)
    kept: list[tuple[Tensor, Tensor]] = []
    for tokens, labels in batches:
        kept += zip(tokens, labels)
        ticker.advance(len(tokens))
    order = Sampler(crops, seed=1)
    for step in range(settings.steps):
        tokens_of_crops, labels_of_crops = zip(*(kept[row] for row in order.take(step * size, size)))
        yield torch.stack(tokens_of_crops), torch.stack(labels_of_crops)
