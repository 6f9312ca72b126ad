"""The linear probe. Ranks share the backbone's work on each batch; all then train the same classifiers."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinov2_win.data.preprocessing import ViewJob
from dinov2_win.data.sampler import Sampler
from dinov2_win.errors import UserError
from dinov2_win.evaluation.classifiers import RATES, Classifiers, saved_state
from dinov2_win.evaluation.features import FeatureExtractor, Features
from dinov2_win.evaluation.metrics import LabeledDataset
from dinov2_win.system import waiting

log = logging.getLogger(__name__)

STATE_FILE = "linear_classifiers.safetensors"


@dataclass
class Protocol:
    epochs: int = 10
    epoch_length: int = 1250
    batch_size: int = 128  # over all ranks
    rates: Sequence[float] = RATES
    quick: bool = False  # features of the central view, computed once, in place of fresh random crops

    @property
    def steps(self) -> int:
        return self.epochs * self.epoch_length


class Probe:
    def __init__(
        self, extractor: FeatureExtractor, train: LabeledDataset, protocol: Protocol, weights_digest: str
    ) -> None:
        self.extractor, self.train, self.protocol, self.dist_ctx = extractor, train, protocol, extractor.dist_ctx
        sizes = (extractor.width(False), extractor.width(True), len(train.classes))
        self.classifiers = Classifiers(*sizes, protocol.rates, self.dist_ctx.device)
        self.step = 0
        self._identity = asdict(protocol) | {
            "rates": list(protocol.rates),
            "weights": weights_digest,
            "data": train.dataset.fingerprint.listing,
            "content": str(train.dataset.fingerprint),
            "preprocessing": [extractor.preprocessing.image_size, extractor.preprocessing.crop_fraction],
        }

    def resume(self, path: Path, any_settings: bool = False) -> None:
        """Go on from `path`. A finished probe with other settings is simply repeated."""
        if self.dist_ctx.is_main and (any_settings or path.exists()):
            state = saved_state(path)
            saved = self._identity | state["identity"]  # an older file says nothing about the newer entries
            changed = [key for key, value in self._identity.items() if saved[key] != value]
            if any_settings or not changed:
                self.classifiers.load(path)
                self.step = state["step"]
                log.info("Resuming the probe at step %d.", self.step)
            elif not state["finished"]:
                raise UserError(
                    f"{path} is an unfinished probe that differs in: {', '.join(changed)}. "
                    "Choose another --output-dir, or pass --no-resume."
                )
        self.step = self.dist_ctx.broadcast_object(self.step)
        for tensor in self.classifiers.tensors().values():
            self.dist_ctx.broadcast(tensor)

    def fit(self, path: Path, val: LabeledDataset, val_features: Features, report_every: int) -> None:
        protocol = self.protocol
        if self.step >= protocol.steps:
            return
        for features, labels in self._cached_batches() if protocol.quick else self._augmented_batches():
            if len(labels):
                self.classifiers.learn(features, labels, self.step / protocol.steps, protocol.batch_size)
            self.step += 1
            finished = self.step == protocol.steps
            if self.dist_ctx.is_main and self.step % protocol.epoch_length == 0:
                self.classifiers.save(path, {"step": self.step, "finished": finished, "identity": self._identity})
            if report_every and self.step % report_every == 0 and not finished:
                top1 = max(score["top1"] for score in self.scores(val, val_features))
                log.info("Step %d of %d: best top-1 %.2f%%.", self.step, protocol.steps, top1)
        self.dist_ctx.barrier()

    def scores(self, labeled: LabeledDataset, features: Features) -> list[dict[str, Any]]:
        predictions = self.classifiers.predictions(features.values, labeled.columns)
        return [labeled.score(prediction, features.indices) for prediction in predictions]

    def _positions(self, count: int) -> Iterator[np.ndarray]:
        sampler, size = Sampler(count, seed=0), self.protocol.batch_size
        for step in range(self.step, self.protocol.steps):
            waiting.heartbeat()
            yield np.array(sampler.take(step * size, size))

    def _cached_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        cached = self.extractor.features(self.train.dataset, self.train.indices, for_probe=True)
        labels = self.train.targets(cached.indices)
        for rows in self._positions(len(labels)):
            yield cached.values[rows].to(self.dist_ctx.device), labels[rows].to(self.dist_ctx.device)

    def _augmented_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        dist_ctx, size, indices, first = self.dist_ctx, self.protocol.batch_size, self.train.indices, self.step
        if size < dist_ctx.size:
            raise UserError(f"--batch-size ({size}) must be at least the number of ranks ({dist_ctx.size}).")
        mine = np.array_split(np.arange(size), dist_ctx.size)[dist_ctx.rank]

        def jobs() -> Iterator[ViewJob]:
            for step, rows in enumerate(self._positions(len(indices)), first):
                yield self.extractor.job(self.train.dataset, indices[rows[mine]], (step * size + mine).tolist())

        stream = self.extractor.stream(jobs(), len(mine), self.extractor.resources.workers, for_probe=True)
        for rows, (found, good, failures) in zip(self._positions(len(indices)), stream, strict=True):
            features, readable = found.new_zeros(size, found.shape[1]), torch.zeros(size)
            features[mine], readable[mine] = found, torch.from_numpy(good).float()
            kept = dist_ctx.all_reduce(readable).bool().numpy()
            self.extractor.report_corrupt_images(self.train.dataset, failures, size)
            yield dist_ctx.all_reduce(features)[kept], self.train.targets(indices[rows[kept]]).to(dist_ctx.device)
