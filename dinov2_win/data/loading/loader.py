"""Training micro-batches, ready on the device. Their content depends on (seed, step, micro-batch) alone."""

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from dinov2_win.config import ResolvedConfig
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.masked import ImagesWithMasks
from dinov2_win.data.loading.availability import map_patiently
from dinov2_win.data.loading.batches import MicroBatch
from dinov2_win.data.loading.sampler import Purpose, Sampler, random_stream
from dinov2_win.data.loading.worker_pool import WorkerPool
from dinov2_win.data.transforms import multi_crop
from dinov2_win.data.transforms.augment import normalize
from dinov2_win.data.transforms.multi_crop import CropJob
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.data.transforms.views import BatchSpec, augment, draw_params, turn_like_crops
from dinov2_win.models.drop_path import block_drop_rates, draw_branch_scales
from dinov2_win.system.transfer import upload_beside_kernels

_SPARE_IMAGES = 16  # For each micro-batch, to stand in for corrupt ones.


class Loader(contextlib.AbstractContextManager["Loader"]):
    """Makes any micro-batch of a run. Use it in a `with` block, which ends its worker processes.

    The workers keep `ahead` micro-batches ready. A step takes all of its own at once, so that should be their number.
    """

    def __init__(
        self,
        dataset: Dataset,
        config: ResolvedConfig,
        device: torch.device,
        dtype: torch.dtype,
        workers: int,
        ahead: int = 1,
        spec: BatchSpec | None = None,
    ) -> None:
        self.waited_seconds = 0.0  # for the workers, or without any, for decoding in this process
        self._dataset = dataset
        self._config = config
        self._device = device
        self._dtype = dtype
        self.spec = spec or BatchSpec.of_dinov2(config)
        self._labels = dataset.labels(dataset.classes) if self.spec.has_labels else None
        self._preprocessing = Preprocessing.from_config(config)
        student = config.student
        self._drop_rates = block_drop_rates(
            student.drop_path_rate, config.architecture.depth, student.drop_path_uniform
        )
        self._sampler = Sampler(len(dataset), config.train.seed)
        self._workers = WorkerPool(workers, multi_crop.buffer_bytes(config, self.spec), ahead)

    def __exit__(self, *_: object) -> None:
        self._workers.__exit__()

    def stream(self, steps: Iterable[int], micro_batch_ids: range) -> Iterator[MicroBatch]:
        """Yield these micro-batches of each of `steps`. Starting a new stream ends the one before."""
        jobs = (self.job(step, micro_batch) for step in steps for micro_batch in micro_batch_ids)
        results = map_patiently(self._workers, multi_crop.make_micro_batch, jobs, self._config.data.wait_seconds)
        asked_at = time.perf_counter()
        for job, cropped, buffer in results:
            self.waited_seconds += time.perf_counter() - asked_at
            crops, labels = self._augment(job, buffer)
            batch_sizes = [len(of_size) for of_size in crops]
            branch_scales = draw_branch_scales(batch_sizes, self._drop_rates, job.stream(Purpose.DEPTH))
            if self._labels is not None:
                labels = upload_beside_kernels(
                    self._labels[self._indices(job.step, job.micro_batch)][cropped.taken], self._device
                )
            views = len(self.spec.views[0])
            yield MicroBatch(crops, cropped.patch_masks, branch_scales, cropped.corrupt_images, labels, views)
            asked_at = time.perf_counter()

    def job(self, step: int, micro_batch: int) -> CropJob:
        """Return the worker's job for one micro-batch."""
        indices = self._indices(step, micro_batch)
        job = CropJob(self._config, self.spec, step, micro_batch, list(map(self._dataset.ref, indices)))
        if self.spec.has_masks:
            assert isinstance(self._dataset, ImagesWithMasks), "Only `fit` asks for masks, and it brings them."
            job.masks, job.legend = list(map(self._dataset.mask, indices)), self._dataset.legend
        return job

    def _indices(self, step: int, micro_batch: int) -> list[int]:
        """Choose the images of one micro-batch, and then their spares."""
        config = self._config
        batch_size = config.train.batch_size_per_gpu
        indices = self._sampler.take(start=step * config.global_batch + micro_batch * batch_size, count=batch_size)

        rng = random_stream(config.train.seed, Purpose.SPARES, step, micro_batch)
        return indices + rng.integers(len(self._dataset), size=_SPARE_IMAGES).tolist()

    def _augment(self, job: CropJob, buffer: np.ndarray) -> tuple[list[Tensor], Tensor | None]:
        """Move a worker's crops to the device, and augment and normalize them there. Return them with any masks."""
        stream = functools.cache(job.stream)  # The local crops go on in each stream where the global ones stopped.
        arrays = multi_crop.crop_arrays(job, buffer)
        groups = []
        labels = None
        for views, array in zip(self.spec.views, arrays, strict=True):
            params = draw_params(views, self._config.train.batch_size_per_gpu, stream)
            crops = upload_beside_kernels(array, self._device).flatten(0, 1)  # [views * B, size, size, C]
            if self.spec.has_masks:
                crops, labels = crops[..., :-1], turn_like_crops(crops[..., -1], params)
            crops = augment(crops, params)
            groups.append(normalize(crops, self._preprocessing.mean, self._preprocessing.std, self._dtype))
        return groups, labels
