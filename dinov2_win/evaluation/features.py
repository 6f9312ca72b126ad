"""Running a frozen backbone over a dataset, with the batches divided among the ranks."""

import contextlib
import dataclasses
import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.images.image_ref import Recent
from dinov2_win.data.images.pixel_cache import content_key
from dinov2_win.data.loading.availability import map_patiently
from dinov2_win.data.loading.corrupt_images import CorruptImageReport, Skipped, too_many
from dinov2_win.data.loading.worker_pool import WorkerPool
from dinov2_win.data.transforms.preprocessing import ViewJob, make_views
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation.feature_cache import FeatureCache
from dinov2_win.evaluation.frozen_model import FeatureKind, FrozenModel, as_input
from dinov2_win.models.families import family_named
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.system import card_speed, waiting
from dinov2_win.system.progress import Ticker

log = logging.getLogger(__name__)

_BATCHES_BETWEEN_SYNCS = 16  # A rank that finished far ahead of the others would take them for hung.
_BATCHES_AHEAD = 3  # that are queued on a card while the host deals with an earlier one
_CACHED_FROM_IMAGES = 16  # Fewer are computed about as quickly as the weights are hashed.
_RECENT_BYTES = 512 << 20
_LOOKED_UP_BYTES = 128 << 20  # of features at a time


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

    values: Tensor  # [B, ...], in fp32
    digests: Tensor  # [B], on the CPU; 0 for a corrupt image
    skipped: Skipped


class _Progress(NamedTuple):
    """What a rank notes while it goes through a dataset."""

    ticker: Ticker
    own_skipped: Skipped


@dataclass
class Resources:
    """How each rank computes features."""

    dtype: torch.dtype = torch.float32
    batch_size: int = 64
    workers: int = 0  # processes that decode images
    caches_features: bool = False  # which pays only for weights that will be used again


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
        self.model = FrozenModel(backbone, dist_ctx.device, self.resources.dtype)
        self.recent_tokens: Recent[Tensor] = Recent(
            _RECENT_BYTES, lambda tokens: tokens.nbytes
        )  # of a segmenter's windows
        self._caches: dict[FeatureKind, FeatureCache] = {}
        self._known: dict[tuple[Dataset, FeatureKind], list[tuple[np.ndarray, Features]]] = defaultdict(list)

    @property
    def grid(self) -> int:
        """The number of patches along each side of an image."""
        return self.preprocessing.image_size // self.backbone.arch.patch_size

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
        progress = _Progress(Ticker("Computing features", "images", len(indices)), own_skipped={})
        is_worth_it = kind is not FeatureKind.TOKENS and len(indices) >= _CACHED_FROM_IMAGES
        is_cached = is_worth_it and self.resources.caches_features and self.limits.cache_gb > 0
        any_readable = False
        for chunk in (self._cached_chunks if is_cached else self._computed_chunks)(dataset, indices, kind, progress):
            self.check_finite(chunk.values)
            is_readable = chunk.digests.numpy() != 0
            if is_readable.any():
                any_readable = True
                yield chunk if is_readable.all() else chunk.select(is_readable)

        skipped = self.gather_corrupt_images(progress.own_skipped)
        self.count_corrupt_images(dataset, skipped, images_read=len(indices))
        if not any_readable:
            raise too_many(skipped)

    def job(self, dataset: Dataset, indices: Sequence[int] | np.ndarray, seeds: list[int] | None = None) -> ViewJob:
        """Describe a batch for a worker: central crops, or with one seed for each image, random crops and flips."""
        refs = [dataset.ref(int(index)) for index in indices]
        return ViewJob(refs, self.preprocessing, self.limits, seeds)

    def stream(
        self, jobs: Iterable[ViewJob], batch_size: int, workers: int, kind: FeatureKind, to_host: bool = False
    ) -> Generator[EncodedBatch, None, None]:
        """Decode and encode each job, of up to `batch_size` images, on this rank alone."""
        device = self.dist_ctx.device
        channels = len(self.preprocessing.mean)
        batch_bytes = batch_size * self.preprocessing.image_size**2 * channels
        queued: deque[tuple[Callable[[], Tensor], Tensor, Skipped]] = deque()

        def finish_oldest() -> EncodedBatch:
            wait, digests, skipped = queued.popleft()
            return EncodedBatch(wait(), digests, skipped)

        with WorkerPool(workers, batch_bytes) as pool:
            for job, made, buffer in map_patiently(pool, make_views, jobs, self.limits.wait_seconds):
                wait = self.model.start(as_input(job.array(buffer), self.preprocessing, device), kind, to_host)
                skipped = {job.refs[row].name: why for row, why in made.failures.items()}
                queued.append((wait, torch.tensor(made.digests), skipped))
                if len(queued) > (_BATCHES_AHEAD if device.type == "cuda" else 0):
                    yield finish_oldest()
        while queued:
            yield finish_oldest()

    def check_finite(self, features: Tensor) -> None:
        """Refuse features that even fp32 could not make finite, if this extractor is `strict`."""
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

    def _cached_chunks(
        self, dataset: Dataset, indices: np.ndarray, kind: FeatureKind, progress: _Progress
    ) -> Iterator[Features]:
        """Yield what `_computed_chunks` would, of which the main rank looks up as much as it can.

        Features are stored only if their file has the same key after the reading as it had before.
        """
        dist_ctx = self.dist_ctx
        size = _LOOKED_UP_BYTES // self._empty_features(indices[:1], kind).values.nbytes
        for first in range(0, len(indices), size):
            with failing_together(dist_ctx):
                chunk = self._empty_features(indices[first : first + size], kind)
                if dist_ctx.is_main:
                    keys = _keys_of(dataset, chunk.indices)
                    self._cache(kind).fill(keys, chunk.values.numpy(), chunk.digests.numpy())
            dist_ctx.broadcast(chunk.values)
            missing = np.flatnonzero(dist_ctx.broadcast(chunk.digests) == 0)
            progress.ticker.advance(len(chunk.indices) - len(missing))

            for part in self._computed_chunks(dataset, chunk.indices[missing], kind, progress):
                rows, missing = np.split(missing, [len(part.indices)])
                chunk.values[rows], chunk.digests[rows] = part.values, part.digests
                if dist_ctx.is_main:
                    keys_now = zip(rows, _keys_of(dataset, part.indices), strict=True)
                    unchanged = [key if key == keys[row] else None for row, key in keys_now]
                    self._cache(kind).store(unchanged, part.values.numpy(), part.digests.numpy())
            yield chunk

    def _computed_chunks(
        self, dataset: Dataset, indices: np.ndarray, kind: FeatureKind, progress: _Progress
    ) -> Iterator[Features]:
        """Yield a row for each of `indices`, even for a corrupt image."""
        dist_ctx = self.dist_ctx
        size = self.resources.batch_size
        own_starts = range(dist_ctx.rank * size, len(indices), dist_ctx.size * size)
        jobs = (self.job(dataset, indices[start : start + size]) for start in own_starts)
        workers = min(self.resources.workers, len(own_starts) // 2)  # One batch is not worth starting a process.
        batches_in_a_chunk = 1 if kind is FeatureKind.TOKENS else _BATCHES_BETWEEN_SYNCS
        chunk_size = batches_in_a_chunk * dist_ctx.size * size

        with contextlib.closing(self.stream(jobs, size, workers, kind, to_host=True)) as stream:
            batches = zip(own_starts, stream)
            for first in range(0, len(indices), chunk_size):
                with failing_together(dist_ctx):  # The ranks wait for each other at the end of this block.
                    chunk = self._empty_features(indices[first : first + chunk_size], kind)
                    for start, batch in itertools.islice(batches, batches_in_a_chunk):
                        rows = slice(start - first, start - first + size)
                        chunk.values[rows] = batch.values
                        chunk.digests[rows] = batch.digests
                        progress.own_skipped.update(batch.skipped)
                        progress.ticker.advance(len(batch.values) * dist_ctx.size)

                # Each row is zero on all ranks but one, so a sum gathers the rows.
                dist_ctx.all_reduce(chunk.values)
                dist_ctx.all_reduce(chunk.digests)
                yield chunk

    def _cache(self, kind: FeatureKind) -> FeatureCache:
        if kind not in self._caches:
            recipe = (kind.value, self.resources.dtype, self.dist_ctx.device.type)
            self._caches[kind] = FeatureCache(self.backbone, recipe, self.limits)
        return self._caches[kind]

    def _empty_features(self, indices: np.ndarray, kind: FeatureKind) -> Features:
        shape = kind.shape(self.backbone.arch, self.preprocessing.image_size)
        return Features(torch.zeros(len(indices), *shape), indices, torch.zeros(len(indices), dtype=torch.int64))


def _keys_of(dataset: Dataset, indices: np.ndarray) -> list[str | None]:
    keys = []
    for index in indices.tolist():
        waiting.heartbeat()  # A network drive may be slow to answer.
        keys.append(content_key([dataset.ref(index)]))
    return keys
