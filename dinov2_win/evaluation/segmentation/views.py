"""Patch tokens of square views of images with masks. The ranks divide each batch, and all get the whole of it."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.images.label_masks import Legend
from dinov2_win.data.loading.availability import map_patiently
from dinov2_win.data.loading.worker_pool import WorkerPool
from dinov2_win.data.transforms import augment
from dinov2_win.data.transforms.masked_views import MaskedViewJob, make_masked_views
from dinov2_win.data.transforms.preprocessing import digest_of
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.system.transfer import upload


class Request(NamedTuple):
    """The images of one batch. With seeds, each is cropped and jittered at random, and otherwise squeezed whole."""

    indices: np.ndarray
    seeds: np.ndarray | None = None


class Views(NamedTuple):
    """One batch, on the CPU. An image that cannot be read has only ignored labels."""

    tokens: Tensor  # [B, patches, D]
    labels: Tensor  # [B, S, S], uint8
    digests: Tensor  # [B]
    images: Tensor  # [B, C, S, S], normalized, if they were asked for


def encode_views(
    extractor: FeatureExtractor,
    dataset: MaskedDataset,
    legend: Legend,
    requests: Iterable[Request],
    batch_size: int,
    with_images: bool = False,
) -> Iterator[Views]:
    """Yield the views of each request, of up to `batch_size` images. Every rank must take them all."""
    dist_ctx = extractor.dist_ctx
    preprocessing = extractor.preprocessing
    side = preprocessing.image_size
    own = slice(dist_ctx.rank, None, dist_ctx.size)

    def job_for(request: Request) -> MaskedViewJob:
        indices = request.indices[own].tolist()
        images = [dataset.images.ref(index) for index in indices]
        masks = [dataset.mask(index) for index in indices]
        seeds = None if request.seeds is None else request.seeds[own].tolist()
        return MaskedViewJob(images, masks, legend, preprocessing, extractor.limits, seeds)

    requests, ahead = itertools.tee(requests)
    bytes_per_view = side**2 * (len(preprocessing.mean) + 1)  # its channels and its labels
    with WorkerPool(extractor.resources.workers, batch_size * bytes_per_view) as pool:
        results = map_patiently(pool, make_masked_views, map(job_for, ahead), extractor.limits.wait_seconds)
        for request in requests:
            count = len(request.indices)
            with failing_together(dist_ctx):
                job, (extents, skipped), buffer = next(results)
                tokens = torch.zeros(count, extractor.grid**2, extractor.backbone.arch.embed_dim)
                no_labels = torch.zeros(count, side, side, dtype=torch.uint8)
                no_images = torch.zeros(count, len(preprocessing.mean) * with_images, side, side)
                views = Views(tokens, no_labels, torch.zeros(count, dtype=torch.int64), no_images)
                if job.images:
                    pixels, labels = job.arrays(buffer)
                    images = _as_input(extractor, pixels, extents, job.seeds)
                    views.tokens[own] = extractor.model.encode(images, FeatureKind.TOKENS)[:, 1:].cpu()
                    views.images[own] = images[:, : no_images.shape[1]].cpu()
                    views.labels[own] = torch.from_numpy(labels)
                    views.digests[own] = torch.tensor([digest_of(view) for view in pixels])

            for tensor in views if with_images else views[:-1]:  # Each row is zero on all ranks but one.
                dist_ctx.all_reduce(tensor)
            extractor.check_finite(views.tokens)
            extractor.count_corrupt_images(dataset.images, extractor.gather_corrupt_images(skipped), count)
            yield views


def _as_input(
    extractor: FeatureExtractor, pixels: np.ndarray, extents: list[tuple[int, int]], seeds: list[int] | None
) -> Tensor:
    """Jitter and normalize the views. What lies beyond each one's height and width is padding, and becomes 0."""
    images = upload(np.ascontiguousarray(pixels), extractor.dist_ctx.device).permute(0, 3, 1, 2) / 255
    if seeds is not None:
        augment.apply_steps(images, _jitter_steps(seeds, is_rgb=images.shape[1] == 3))
    images = augment.normalize(images, extractor.preprocessing.mean, extractor.preprocessing.std)
    for image, (height, width) in zip(images, extents, strict=True):
        image[:, height:] = 0
        image[:, :, width:] = 0
    return images


def _jitter_steps(seeds: list[int], is_rgb: bool) -> list[augment.Step]:
    """Brightness, contrast, saturation and hue each change with a probability of one half."""
    draws = np.array([np.random.default_rng([seed, 1]).uniform(-1, 1, 8) for seed in seeds]).T
    is_on, (brightness, contrast, saturation, hue) = draws[:4] > 0, draws[4:]
    yes, no = np.ones(len(seeds)), np.zeros(len(seeds))
    return [
        augment.Step(is_on[0], lambda x, shift: x.add_(shift).clamp_(0, 1), [brightness * 32 / 255]),
        augment.Step(is_on[1], augment.blend, [1 + contrast / 2, yes, no]),
        augment.Step(is_on[2] & is_rgb, augment.blend, [1 + saturation / 2, no, yes]),
        augment.Step(is_on[3] & is_rgb, augment.adjust_hue, [hue / 10]),
    ]
