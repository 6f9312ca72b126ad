"""Running a backbone over a dataset."""

import itertools
import logging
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
from dinov2_win.data.dataset import Dataset
from dinov2_win.data.preprocessing import Preprocessing, ViewJob, make_views
from dinov2_win.data.worker_pool import WorkerPool
from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.model.vit import VisionTransformer
from dinov2_win.system.transfer import upload
from dinov2_win.weights.backbone import BackboneWeights

log = logging.getLogger(__name__)

PROBE_BLOCKS = 4
_BATCHES_BETWEEN_MEETINGS = 16  # a rank that finished far ahead would take the others for hung


class Features(NamedTuple):
    values: Tensor  # [images, width] fp32, on the CPU
    indices: np.ndarray  # into the dataset; damaged images are left out


@dataclass
class Resources:
    dtype: torch.dtype = torch.float32
    batch_size: int = 64
    workers: int = 0


class FeatureExtractor:
    def __init__(
        self, dist_ctx: DistContext, backbone: BackboneWeights, resources: Resources, limits: Data | None = None
    ) -> None:
        self.dist_ctx, self.preprocessing, self.resources = dist_ctx, backbone.preprocessing, resources
        self.model = backbone.build(dist_ctx.device, resources.dtype).requires_grad_(False)
        self.damage: dict[str, CorruptImageReport] = {}  # by dataset
        self.strict = True  # refuse features that are not finite
        self._limits = limits or Data()
        self._backbone = backbone
        self._fp32_model: VisionTransformer | None = None

    def width(self, for_probe: bool) -> int:
        arch = self.model.arch
        return arch.embed_dim * (min(PROBE_BLOCKS, arch.depth) + 1 if for_probe else 1)

    def features(self, dataset: Dataset, indices: np.ndarray | None = None, for_probe: bool = False) -> Features:
        """Of the central view of each image, on every rank."""
        indices = np.arange(len(dataset)) if indices is None else indices
        size, dist_ctx = self.resources.batch_size, self.dist_ctx
        mine = [slice(start, start + size) for start in range(dist_ctx.rank * size, len(indices), dist_ctx.size * size)]
        values = torch.zeros(len(indices), self.width(for_probe))
        readable = torch.zeros(len(indices), dtype=torch.uint8)
        skipped: Skipped = {}
        jobs = (self.job(dataset, indices[rows]) for rows in mine)
        stream = self.stream(jobs, size, min(self.resources.workers, len(mine) // 2), for_probe)
        results = zip(mine, stream, strict=True)
        for _ in range(0, len(indices), _BATCHES_BETWEEN_MEETINGS * dist_ctx.size * size):
            with failing_together(dist_ctx):
                for rows, (found, good, failures) in itertools.islice(results, _BATCHES_BETWEEN_MEETINGS):
                    values[rows], readable[rows] = found, torch.from_numpy(good)
                    skipped |= failures
        stream.close()  # ends the workers
        skipped = self.report_corrupt_images(dataset, skipped, len(indices))
        kept = dist_ctx.all_reduce(readable).bool()
        if not kept.any():
            raise too_many(skipped)
        if not dist_ctx.all_reduce(values).isfinite().all() and self.strict:
            raise UserError("Some features are not finite, even in fp32. The weights are damaged, or have diverged.")
        return Features(values, indices) if kept.all() else Features(values[kept], indices[kept.numpy()])

    def job(self, dataset: Dataset, indices: Sequence[int] | np.ndarray, seeds: list[int] | None = None) -> ViewJob:
        sources = [dataset.source(int(index)) for index in indices]
        return ViewJob(sources, self.preprocessing, self._limits.max_pixels, seeds)

    def stream(
        self, jobs: Iterable[ViewJob], size: int, workers: int, for_probe: bool
    ) -> Generator[tuple[Tensor, np.ndarray, Skipped], None, None]:
        """For each job of up to `size` images: their features, which were readable, and why the others were not."""
        with WorkerPool(workers, size * self.preprocessing.image_size**2 * len(self.preprocessing.mean)) as pool:
            for job, failures, buffer in map_patiently(pool, make_views, jobs, self._limits.wait_seconds):
                images = as_input(job.array(buffer), self.preprocessing, self.dist_ctx.device)
                good = np.array([position not in failures for position in range(len(images))], bool)
                skipped = {job.sources[position].name: why for position, why in failures.items()}
                yield self._encode(images, for_probe), good, skipped

    def report_corrupt_images(self, dataset: Dataset, skipped: Skipped, images_read: int) -> Skipped:
        """From this rank's `skipped`, among all ranks' `images_read`. Returns all ranks'."""
        skipped = {name: why for found in self.dist_ctx.all_gather_object(skipped) for name, why in found.items()}
        report = CorruptImageReport(len(dataset), self._limits.max_damaged_fraction)
        self.damage.setdefault(dataset.description, report).add(skipped, images_read)
        return skipped

    def _encode(self, images: Tensor, for_probe: bool) -> Tensor:
        """A batch that overflows half precision is computed again in fp32."""
        encode = _probe_features if for_probe else VisionTransformer.__call__
        features = encode(self.model, images.to(self.resources.dtype)).float()
        if self.resources.dtype == torch.float32 or features.isfinite().all():
            return features
        if self._fp32_model is None:
            log.info("Some features are not finite in half precision, so their batches are computed in fp32.")
            self._fp32_model = self._backbone.build(self.dist_ctx.device).requires_grad_(False)
        return encode(self._fp32_model, images)


def _probe_features(model: VisionTransformer, images: Tensor) -> Tensor:
    """The last blocks' class tokens, earliest first, then the mean patch token."""
    layers = model.last_layers(images, PROBE_BLOCKS)
    return torch.cat([*(tokens[:, 0] for tokens in layers), layers[-1][:, model.first_patch :].mean(1)], dim=1)


def as_input(pixels: np.ndarray, preprocessing: Preprocessing, device: torch.device) -> Tensor:
    """uint8 [B, H, W, C] to normalised [B, C, H, W]."""
    return normalize(upload(pixels, device).permute(0, 3, 1, 2) / 255, preprocessing.mean, preprocessing.std)
