"""Filling the bank of patch k-NN, by the protocol of Hummingbird (Balažević et al., 2023)."""

import numpy as np
import torch
from torch import Tensor

from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.images.label_masks import IGNORED, Legend
from dinov2_win.errors import UserError
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.segmentation.segmenters import KnnSegmenter
from dinov2_win.evaluation.segmentation.views import Request, encode_views
from dinov2_win.system.progress import Ticker

BANK_PATCHES = 102_400
_BATCH_SIZE = 16


def fit(extractor: FeatureExtractor, train: MaskedDataset, legend: Legend) -> KnnSegmenter:
    """Return the segmenter whose bank has an equal number of labeled patches of each image, rare classes first."""
    rng = np.random.default_rng(0)
    indices = np.sort(rng.permutation(len(train.images))[:BANK_PATCHES])
    quota = BANK_PATCHES // len(indices)
    requests = (Request(indices[start : start + _BATCH_SIZE]) for start in range(0, len(indices), _BATCH_SIZE))

    ticker = Ticker("Filling the bank", "images", len(indices))
    bank, shares, keys = [], [], []
    for views in encode_views(extractor, train, legend, requests, _BATCH_SIZE):
        for tokens, labels, digest in zip(views.tokens, views.labels, views.digests, strict=True):
            counts = _pixels_by_patch(labels, extractor.grid, len(legend.names))
            kept = _choose_patches(counts > 0, quota, rng)
            bank.append(tokens[kept])
            shares.append(counts[kept] / counts[kept].sum(1, keepdim=True))
            keys.append(digest.repeat(len(kept)))
        ticker.advance(len(views.tokens))
    if not sum(map(len, bank)):
        raise UserError(f"The masks of {train.images.description} have no labeled pixel.")
    return KnnSegmenter(torch.cat(bank), torch.cat(shares), torch.cat(keys))


def _pixels_by_patch(labels: Tensor, grid: int, classes: int) -> Tensor:
    """Count the pixels [patches, classes] in `labels` [S, S]. Ignored ones count for no class."""
    by_patch = labels.unflatten(1, (grid, -1)).unflatten(0, (grid, -1)).transpose(1, 2).reshape(grid**2, -1).long()
    counts = torch.zeros(grid**2, IGNORED + 1).scatter_add_(1, by_patch, torch.ones(by_patch.shape))
    return counts[:, :classes]


def _choose_patches(has_class: Tensor, quota: int, rng: np.random.Generator) -> Tensor:
    """A patch scores the number of this image's patches with each of its classes, times a draw. The lowest stay."""
    scores = has_class.double() @ has_class.sum(0).double() * torch.from_numpy(rng.random(len(has_class)))
    labeled = has_class.any(1).nonzero()[:, 0]
    return labeled[scores[labeled].argsort(stable=True)[:quota]]
