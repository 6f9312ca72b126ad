"""Running a frozen backbone over a dataset, with the batches divided among the ranks."""

import itertools
import logging
import math
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinov2_win.config.schema import Data
from dinov2_win.data.augment import normalize
from dinov2_win.data.availability import map_patiently
from dinov2_win.data.corrupt_images import CorruptImageReport, Skipped, too_many
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.preprocessing import Preprocessing, ViewJob, make_views
from dinov2_win.data.worker_pool import WorkerPool
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.fast_paths import optimize_for_inference
from dinov2_win.model.vit import VisionTransformer
from dinov2_win.system.progress import Ticker
from dinov2_win.system.transfer import upload
from dinov2_win.weights.backbone import BackboneWeights

log = logging.getLogger(__name__)

PROBE_BLOCKS = 4  # The linear probe sees the class tokens of up to this many last blocks.
_BATCHES_BETWEEN_SYNCS = 16  # A rank that finished far ahead of the others would take them for hung.


class Features(NamedTuple):
    """The features of some images of a dataset."""

    values: Tensor  # [images, feature_dim], in fp32 on the CPU
    indices: np.ndarray  # [images]: each row's index in the dataset; corrupt images have no row

    def select(self, rows: np.ndarray) -> "Features":
        """Return the features in `rows`, which are positions or a mask."""
        return Features(self.values[rows], self.indices[rows])


class EncodedBatch(NamedTuple):
    """The features of one batch. A corrupt image keeps its row, whose content means nothing."""

    values: Tensor  # [B, feature_dim], in fp32 on the device
    readable: Tensor  # [B] bool, on the CPU
    skipped: Skipped


@dataclass
class Resources:
    """How each rank computes features."""

    dtype: torch.dtype = torch.float32
    batch_size: int = 64
    workers: int = 0  # processes that decode images


class FeatureExtractor:
    """A frozen backbone on this rank's device, and the pipeline that feeds it.

    An image's features are its class token. With `for_probe`, they are those of `_probe_features`.
    """

    def __init__(
        self, dist_ctx: DistContext, backbone: BackboneWeights, resources: Resources, limits: Data | None = None
    ) -> None:
        """`limits` is the config's `data` section, which limits image sizes, corrupt images and waiting."""
        self.dist_ctx = dist_ctx
        self.preprocessing = backbone.preprocessing
        self.resources = resources
        self.corrupt_images: dict[str, CorruptImageReport] = {}  # by the dataset's description
        self.strict = True  # whether to refuse features that are not finite
        self._limits = limits or Data()
        self._backbone = backbone
        self.model = self._build_model(resources.dtype)
        self._fp32_model: VisionTransformer | None = None  # built if half precision ever overflows

    def feature_dim(self, for_probe: bool) -> int:
        """Return the length of one image's features."""
        arch = self.model.arch
        if not for_probe:
            return arch.embed_dim
        class_tokens = min(PROBE_BLOCKS, arch.depth)
        return (class_tokens + 1) * arch.embed_dim

    def features(self, dataset: Dataset, indices: np.ndarray | None = None, for_probe: bool = False) -> Features:
        """Return the features of the central crops of the images `indices`, or of all. Every rank must call this."""
        if indices is None:
            indices = np.arange(len(dataset))
        values, readable, own_skipped = self._encode_own_batches(dataset, indices, for_probe)

        skipped = self.gather_corrupt_images(own_skipped)
        self.count_corrupt_images(dataset, skipped, images_read=len(indices))

        # Each row is zero on all ranks but one, so a sum gathers the rows.
        readable = self.dist_ctx.all_reduce(readable).bool()
        if not readable.any():
            raise too_many(skipped)
        values = self.dist_ctx.all_reduce(values)
        if self.strict and not values.isfinite().all():
            raise UserError("Some features are not finite, even in fp32. The weights are damaged, or have diverged.")

        features = Features(values, indices)
        return features if readable.all() else features.select(readable.numpy())

    def job(self, dataset: Dataset, indices: Sequence[int] | np.ndarray, seeds: list[int] | None = None) -> ViewJob:
        """Describe a batch for a worker: central crops, or with one seed for each image, random crops and flips."""
        sources = [dataset.source(int(index)) for index in indices]
        return ViewJob(sources, self.preprocessing, self._limits.max_pixels, seeds)

    def stream(
        self, jobs: Iterable[ViewJob], batch_size: int, workers: int, for_probe: bool
    ) -> Generator[EncodedBatch, None, None]:
        """Decode and encode each job, of up to `batch_size` images, on this rank alone."""
        channels = len(self.preprocessing.mean)
        batch_bytes = batch_size * self.preprocessing.image_size**2 * channels
        with WorkerPool(workers, batch_bytes) as pool:
            for job, failures, buffer in map_patiently(pool, make_views, jobs, self._limits.wait_seconds):
                images = as_input(job.array(buffer), self.preprocessing, self.dist_ctx.device)
                readable = torch.tensor([row not in failures for row in range(len(images))], dtype=torch.bool)
                skipped = {job.sources[row].name: reason for row, reason in failures.items()}
                yield EncodedBatch(self._encode(images, for_probe), readable, skipped)

    def gather_corrupt_images(self, own_skipped: Skipped) -> Skipped:
        """Return the images that any rank skipped. Every rank must call this."""
        skipped: Skipped = {}
        for skipped_by_rank in self.dist_ctx.all_gather_object(own_skipped):
            skipped |= skipped_by_rank
        return skipped

    def count_corrupt_images(self, dataset: Dataset, skipped: Skipped, images_read: int) -> None:
        """Record that all ranks together `skipped` these of `images_read` images. Too many are an error."""
        if dataset.description not in self.corrupt_images:
            self.corrupt_images[dataset.description] = CorruptImageReport(
                len(dataset), self._limits.max_damaged_fraction
            )
        self.corrupt_images[dataset.description].add(skipped, images_read)

    def _build_model(self, dtype: torch.dtype) -> VisionTransformer:
        model = self._backbone.build(self.dist_ctx.device, dtype).requires_grad_(False)
        optimize_for_inference(model, self.dist_ctx.device.type)
        return model

    def _encode_own_batches(
        self, dataset: Dataset, indices: np.ndarray, for_probe: bool
    ) -> tuple[Tensor, Tensor, Skipped]:
        """Return all images' features and readable flags, with zeros in other ranks' rows, and the skipped images."""
        batch_size = self.resources.batch_size
        batches = [slice(start, start + batch_size) for start in range(0, len(indices), batch_size)]
        own_batches = batches[self.dist_ctx.rank :: self.dist_ctx.size]

        jobs = (self.job(dataset, indices[rows]) for rows in own_batches)
        workers = min(self.resources.workers, len(own_batches) // 2)  # One batch is not worth starting a process.
        stream = self.stream(jobs, batch_size, workers, for_probe)
        results = zip(own_batches, stream, strict=True)

        with failing_together(self.dist_ctx):
            values = torch.zeros(len(indices), self.feature_dim(for_probe))
            readable = torch.zeros(len(indices), dtype=torch.uint8)
        skipped: Skipped = {}
        ticker = Ticker("Computing features", "images", len(indices))
        syncs = math.ceil(len(batches) / (self.dist_ctx.size * _BATCHES_BETWEEN_SYNCS))
        for _ in range(syncs):
            with failing_together(self.dist_ctx):  # The ranks wait for each other at the end of this block.
                for rows, batch in itertools.islice(results, _BATCHES_BETWEEN_SYNCS):
                    values[rows] = batch.values
                    readable[rows] = batch.readable
                    skipped |= batch.skipped
                    ticker.advance(len(batch.values) * self.dist_ctx.size)
        stream.close()  # This ends the workers.
        return values, readable, skipped

    def _encode(self, images: Tensor, for_probe: bool) -> Tensor:
        """Return a batch's features in fp32. A batch that overflows half precision is computed again in fp32."""
        encode = _probe_features if for_probe else _class_tokens
        features = encode(self.model, images.to(self.resources.dtype)).float()
        overflowed = self.resources.dtype != torch.float32 and (~features.isfinite()).any()
        if not overflowed:
            return features
        if self._fp32_model is None:
            log.info("Some features are not finite in half precision, so their batches are computed in fp32.")
            self._fp32_model = self._build_model(torch.float32)
        return encode(self._fp32_model, images)


def as_input(pixels: np.ndarray, preprocessing: Preprocessing, device: torch.device) -> Tensor:
    """Convert uint8 pixels [B, H, W, C] to normalized images [B, C, H, W] on `device`."""
    images = upload(pixels, device).permute(0, 3, 1, 2) / 255
    return normalize(images, preprocessing.mean, preprocessing.std)


def _class_tokens(model: VisionTransformer, images: Tensor) -> Tensor:
    return model(images)


def _probe_features(model: VisionTransformer, images: Tensor) -> Tensor:
    """Concatenate the class tokens of the last blocks, earliest first, and the last block's mean patch token."""
    layers = model.last_layers(images, PROBE_BLOCKS)  # each [B, tokens, D]
    class_tokens = [tokens[:, 0] for tokens in layers]
    mean_patch_token = layers[-1][:, model.first_patch :].mean(1)
    return torch.cat([*class_tokens, mean_patch_token], dim=1)
