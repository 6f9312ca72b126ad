"""Running a frozen backbone over a dataset, with the batches divided among the ranks."""

import contextlib
import dataclasses
import enum
import hashlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.loading.availability import map_patiently
from dinov2_win.data.loading.corrupt_images import CorruptImageReport, Skipped, too_many
from dinov2_win.data.loading.worker_pool import WorkerPool
from dinov2_win.data.transforms.augment import normalize
from dinov2_win.data.transforms.preprocessing import Preprocessing, ViewJob, make_views
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.kernels import optimize_for_inference
from dinov2_win.models.families import family_named
from dinov2_win.models.vit import VisionTransformer
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.system import card_speed
from dinov2_win.system.progress import Ticker
from dinov2_win.system.transfer import upload

log = logging.getLogger(__name__)

PROBE_BLOCKS = 4  # The linear probe sees the class tokens of up to this many last blocks.
_BATCHES_BETWEEN_SYNCS = 16  # A rank that finished far ahead of the others would take them for hung.


class FeatureKind(enum.StrEnum):
    """What describes an image. Stored classifiers have these values."""

    CLASS_TOKEN = "class_token"  # [D]
    PROBE = "probe"  # the class tokens of the last blocks, earliest first, and the last block's mean patch token
    TOKENS = "tokens"  # [1 + patches, D]: the class token, and the patch tokens row by row


class Features(NamedTuple):
    """The features of some images of a dataset."""

    values: Tensor  # [images, ...], in fp32 on the CPU
    indices: np.ndarray  # [images]: each row's index in the dataset; corrupt images have no row
    digests: Tensor  # [images]: the `digest_of` the pixels that the model saw

    def select(self, rows: np.ndarray) -> "Features":
        """Return the features in `rows`, which are positions or a mask."""
        return Features(self.values[rows], self.indices[rows], self.digests[rows])


class EncodedBatch(NamedTuple):
    """The features of one batch. A corrupt image keeps its row, whose content means nothing."""

    values: Tensor  # [B, ...], in fp32 on the device
    digests: Tensor  # [B], on the CPU; 0 for a corrupt image
    skipped: Skipped


@dataclass
class Resources:
    """How each rank computes features."""

    dtype: torch.dtype = torch.float32
    batch_size: int = 64
    workers: int = 0  # processes that decode images


class FeatureExtractor:
    """A frozen backbone on this rank's device, and the pipeline that feeds it."""

    def __init__(
        self, dist_ctx: DistContext, backbone: BackboneWeights, resources: Resources, limits: Data | None = None
    ) -> None:
        """`limits` is the config's `data` section, which limits image sizes, corrupt images and waiting."""
        self.dist_ctx = dist_ctx
        self.backbone = backbone
        self.preprocessing = backbone.preprocessing
        self.resources = resources
        if resources.dtype == torch.float16 and not family_named(backbone.arch.family).fits_fp16:
            has_bf16 = all(dist_ctx.all_gather_object(card_speed.has_bf16(dist_ctx.device)))
            self.resources = dataclasses.replace(resources, dtype=torch.bfloat16 if has_bf16 else torch.float32)
        self.limits = limits or Data()
        self.decoding = self.preprocessing.decoding(self.limits.max_pixels)
        self.corrupt_images: dict[str, CorruptImageReport] = {}  # by the dataset's description
        self.strict = True  # whether to refuse features that are not finite
        self.model = self._build_model(self.resources.dtype)
        self._known: dict[tuple[Dataset, FeatureKind], list[tuple[np.ndarray, Features]]] = defaultdict(list)
        self._fp32_model: VisionTransformer | None = None  # built if half precision ever overflows
        self._images_that_fit: int | None = None  # in one forward pass, once the card has run out of memory

    @property
    def grid(self) -> int:
        """The number of patches along each side of an image."""
        return self.preprocessing.image_size // self.model.arch.patch_size

    def feature_shape(self, kind: FeatureKind) -> tuple[int, ...]:
        """Return the shape of one image's features."""
        arch = self.model.arch
        return {
            FeatureKind.CLASS_TOKEN: (arch.embed_dim,),
            FeatureKind.PROBE: ((min(PROBE_BLOCKS, arch.depth) + 1) * arch.embed_dim,),
            FeatureKind.TOKENS: (1 + self.grid**2, arch.embed_dim),
        }[kind]

    def features(
        self, dataset: Dataset, indices: np.ndarray | None = None, kind: FeatureKind = FeatureKind.CLASS_TOKEN
    ) -> Features:
        """Return the features of the central crops of the images `indices`, which ascend, or of all.

        Every rank must call this. What has been asked for before is not computed again.
        """
        indices = np.arange(len(dataset)) if indices is None else indices
        for asked, known in self._known[dataset, kind]:
            if np.isin(indices, asked).all():
                return known if len(indices) == len(asked) else known.select(np.isin(known.indices, indices))
        with failing_together(self.dist_ctx):
            whole = self._empty_features(indices.copy(), kind)
        count = 0
        for chunk in self.chunks(dataset, indices, kind):
            rows = slice(count, count + len(chunk.indices))
            whole.values[rows], whole.indices[rows], whole.digests[rows] = chunk
            count = rows.stop
        features = Features(whole.values[:count], whole.indices[:count], whole.digests[:count])
        self._known[dataset, kind].append((indices, features))
        return features

    def chunks(self, dataset: Dataset, indices: np.ndarray, kind: FeatureKind) -> Iterator[Features]:
        """Yield the same `features` a few batches at a time, in order. Every rank must take them all."""
        dist_ctx = self.dist_ctx
        size = self.resources.batch_size
        own_starts = range(dist_ctx.rank * size, len(indices), dist_ctx.size * size)
        jobs = (self.job(dataset, indices[start : start + size]) for start in own_starts)
        workers = min(self.resources.workers, len(own_starts) // 2)  # One batch is not worth starting a process.
        batches_in_a_chunk = 1 if kind is FeatureKind.TOKENS else _BATCHES_BETWEEN_SYNCS
        chunk_size = batches_in_a_chunk * dist_ctx.size * size

        ticker = Ticker("Computing features", "images", len(indices))
        own_skipped: Skipped = {}
        any_readable = False
        with contextlib.closing(self.stream(jobs, size, workers, kind)) as stream:
            batches = zip(own_starts, stream)
            for first in range(0, len(indices), chunk_size):
                with failing_together(dist_ctx):  # The ranks wait for each other at the end of this block.
                    chunk = self._empty_features(indices[first : first + chunk_size], kind)
                    for start, batch in itertools.islice(batches, batches_in_a_chunk):
                        rows = slice(start - first, start - first + size)
                        chunk.values[rows] = batch.values
                        chunk.digests[rows] = batch.digests
                        own_skipped |= batch.skipped
                        ticker.advance(len(batch.values) * dist_ctx.size)

                # Each row is zero on all ranks but one, so a sum gathers the rows.
                self.check_finite(dist_ctx.all_reduce(chunk.values))
                is_readable = dist_ctx.all_reduce(chunk.digests).numpy() != 0
                if is_readable.any():
                    any_readable = True
                    yield chunk.select(is_readable)

        skipped = self.gather_corrupt_images(own_skipped)
        self.count_corrupt_images(dataset, skipped, images_read=len(indices))
        if not any_readable:
            raise too_many(skipped)

    def job(self, dataset: Dataset, indices: Sequence[int] | np.ndarray, seeds: list[int] | None = None) -> ViewJob:
        """Describe a batch for a worker: central crops, or with one seed for each image, random crops and flips."""
        refs = [dataset.ref(int(index)) for index in indices]
        return ViewJob(refs, self.preprocessing, self.limits.max_pixels, seeds)

    def stream(
        self, jobs: Iterable[ViewJob], batch_size: int, workers: int, kind: FeatureKind
    ) -> Generator[EncodedBatch, None, None]:
        """Decode and encode each job, of up to `batch_size` images, on this rank alone."""
        channels = len(self.preprocessing.mean)
        batch_bytes = batch_size * self.preprocessing.image_size**2 * channels
        with WorkerPool(workers, batch_bytes) as pool:
            for job, failures, buffer in map_patiently(pool, make_views, jobs, self.limits.wait_seconds):
                views = job.array(buffer)
                values = self.encode(as_input(views, self.preprocessing, self.dist_ctx.device), kind)
                digests = torch.tensor([0 if row in failures else digest_of(view) for row, view in enumerate(views)])
                yield EncodedBatch(values, digests, {job.refs[row].name: why for row, why in failures.items()})

    def encode(self, images: Tensor, kind: FeatureKind) -> Tensor:
        """Return a batch's features in fp32. A batch that overflows half precision is computed again in fp32."""
        features = self._run_in_parts(self.model, images.to(self.resources.dtype), kind).float()
        overflowed = self.resources.dtype != torch.float32 and (~features.isfinite()).any()
        if not overflowed:
            return features
        if self._fp32_model is None:
            log.info("Some features are not finite in half precision, so their batches are computed in fp32.")
            self._fp32_model = self._build_model(torch.float32)
        return self._run_in_parts(self._fp32_model, images, kind)

    def check_finite(self, features: Tensor) -> None:
        """Refuse features that even `encode` could not make finite, if this extractor is `strict`."""
        if self.strict and not features.isfinite().all():
            raise UserError("Some features are not finite, even in fp32. The weights are damaged, or have diverged.")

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
                len(dataset), self.limits.max_damaged_fraction
            )
        self.corrupt_images[dataset.description].add(skipped, images_read)

    def skipped(self, dataset: Dataset) -> Skipped:
        """Return the images of `dataset` that have been counted as corrupt."""
        report = self.corrupt_images.get(dataset.description)
        return report.reasons if report else {}

    def _run_in_parts(self, model: VisionTransformer, images: Tensor, kind: FeatureKind) -> Tensor:
        """Run `model` on as many of `images` at a time as the card has room for."""
        while True:
            parts = images.split(self._images_that_fit or len(images))
            try:
                return torch.cat([_features_of(model, part, kind) for part in parts])
            except torch.OutOfMemoryError:
                if len(parts[0]) == 1:
                    raise
            self._images_that_fit = len(parts[0]) // 2
            log.info("The card is short of memory. Going on with %d images at a time.", self._images_that_fit)

    def _empty_features(self, indices: np.ndarray, kind: FeatureKind) -> Features:
        count = len(indices)
        return Features(torch.zeros(count, *self.feature_shape(kind)), indices, torch.zeros(count, dtype=torch.int64))

    def _build_model(self, dtype: torch.dtype) -> VisionTransformer:
        model = self.backbone.build(self.dist_ctx.device, dtype).requires_grad_(False)
        optimize_for_inference(model, self.dist_ctx.device.type)
        return model


def as_input(pixels: np.ndarray, preprocessing: Preprocessing, device: torch.device) -> Tensor:
    """Convert uint8 pixels [B, H, W, C] to normalized images [B, C, H, W] on `device`."""
    images = upload(pixels, device).permute(0, 3, 1, 2) / 255
    return normalize(images, preprocessing.mean, preprocessing.std)


def digest_of(pixels: np.ndarray) -> int:
    """Return a number above 0 by which an image knows its copies."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(pixels).data).digest()[:7]) + 1


def _features_of(model: VisionTransformer, images: Tensor, kind: FeatureKind) -> Tensor:
    if kind is FeatureKind.CLASS_TOKEN:
        return model(images)
    layers = model.last_layers(images, PROBE_BLOCKS if kind is FeatureKind.PROBE else 1)  # each [B, tokens, D]
    patches = layers[-1][:, model.first_patch :]
    if kind is FeatureKind.TOKENS:
        return torch.cat([layers[-1][:, :1], patches], dim=1)
    return torch.cat([*(tokens[:, 0] for tokens in layers), patches.mean(1)], dim=1)
