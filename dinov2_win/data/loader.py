"""Training micro-batches, ready on the device. Their content depends on (seed, step, micro-batch) alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from dinov2_win.config import ResolvedConfig
from dinov2_win.data import multi_crop
from dinov2_win.data.augment import AugmentParams, augment, normalize
from dinov2_win.data.availability import map_patiently
from dinov2_win.data.corrupt_images import Skipped
from dinov2_win.data.dataset import Dataset
from dinov2_win.data.multi_crop import CropJob
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.data.sampler import Purpose, Sampler, random_stream
from dinov2_win.data.worker_pool import WorkerPool
from dinov2_win.system.transfer import upload

_SPARES = 16


@dataclass
class MicroBatch:
    """Rows are crop-major: row c * B + b is crop c of image b."""

    crops: list[Tensor]  # global [2B, C, S, S], then any local ones [nB, C, s, s]
    masks: Tensor  # [2B, N] bool
    masked_patches: Tensor  # [M]: the masked patches, as positions in masks.flatten()
    drop_path_rng: np.random.Generator  # for stochastic depth
    corrupt_images: Skipped = field(default_factory=dict)

    @property
    def global_crops(self) -> Tensor:
        return self.crops[0]

    @classmethod
    def of(cls, crops: list[Tensor], masks: np.ndarray, drop_path_rng: np.random.Generator) -> "MicroBatch":
        device = crops[0].device
        return cls(crops, upload(masks, device), upload(np.flatnonzero(masks), device), drop_path_rng)


class Loader:
    def __init__(
        self,
        dataset: Dataset,
        config: ResolvedConfig,
        device: torch.device,
        dtype: torch.dtype,
        workers: int,
        ahead: int = 1,
    ) -> None:
        """A step takes all its micro-batches at once, so `ahead` should be this rank's number of them."""
        self._dataset, self._config, self._device, self._dtype = dataset, config, device, dtype
        self._preprocessing = Preprocessing.from_config(config)
        self._sampler = Sampler(len(dataset), config.train.seed)
        self._workers = WorkerPool(workers, multi_crop.buffer_bytes(config), ahead)

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.__exit__()

    def stream(self, steps: Iterable[int], share: range) -> Iterator[MicroBatch]:
        """The micro-batches numbered `share` of each of `steps`. A new stream ends the one before."""
        jobs = (self.job(step, micro_batch) for step in steps for micro_batch in share)
        results = map_patiently(self._workers, multi_crop.make_micro_batch, jobs, self._config.data.wait_seconds)
        for job, (masks, skipped), buffer in results:
            batch = MicroBatch.of(self._augment(job, buffer), masks, job.stream(Purpose.DEPTH))
            batch.corrupt_images = skipped
            yield batch

    def job(self, step: int, micro_batch: int) -> CropJob:
        config, size = self._config, self._config.train.batch_size_per_gpu
        indices = self._sampler.take(step * config.global_batch + micro_batch * size, size)
        rng = random_stream(config.train.seed, Purpose.SPARES, step, micro_batch)
        indices += rng.integers(len(self._dataset), size=_SPARES).tolist()
        return CropJob(config, step, micro_batch, [self._dataset.source(index) for index in indices])

    def _augment(self, job: CropJob, buffer: np.ndarray) -> list[Tensor]:
        rng, settings = job.stream(Purpose.COLOR), self._config.crops
        first, second, local = settings.blur_probabilities
        # The probabilities of blur and of solarisation, for each global and each local crop.
        chances = [[(first, 0.0), (second, 0.2)], [(local, 0.0)] * settings.local_crops_number]
        result = []
        for array, kinds in zip(multi_crop.crop_arrays(self._config, buffer), chances):
            if kinds:
                chosen = AugmentParams.draw(rng, *np.repeat(kinds, array.shape[1], axis=0).T)
                x = augment(upload(array, self._device).flatten(0, 1), chosen)
                result.append(normalize(x, self._preprocessing.mean, self._preprocessing.std).to(self._dtype))
        return result
