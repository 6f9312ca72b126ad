"""The linear probe: train a grid of linear classifiers on frozen features, and report the best.

The best must not be chosen on the images that it is scored on. So a second grid, the rehearsal, trains on the same
batches without a fifth of the training images, and shows on those which settings do best.

The ranks divide the backbone's work on each batch. They then all train the same classifiers on the whole batch, so
no gradients are exchanged.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinov2_win.data.loading.sampler import Sampler
from dinov2_win.data.transforms.preprocessing import ViewJob
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.evaluation.classification.linear_grid import REHEARSAL, Classifiers, bytes_needed, read_classifiers
from dinov2_win.evaluation.classification.predictors import LinearPredictor, chosen, merit
from dinov2_win.evaluation.features import FeatureExtractor
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.evaluation.labeled import LabeledDataset, LabeledFeatures
from dinov2_win.evaluation.probes.base import Fitted
from dinov2_win.evaluation.probes.linear import LinearProbe
from dinov2_win.evaluation.scores import Classification
from dinov2_win.evaluation.tasks import ClassificationTask
from dinov2_win.storage.evaluation_folder import PROBE_STATE_FILE, ResultFiles
from dinov2_win.system import files, hardware, outputs, waiting
from dinov2_win.system.text import counted

log = logging.getLogger(__name__)

_BATCH_SIZE = 128
_EPOCH_LENGTH = 1250
_MIN_QUICK_EPOCH_LENGTH = 50
_SELECTION_SHARE = 0.2
_MOST_SELECTION_IMAGES = 20_000


@dataclass(frozen=True)
class ProbeSettings:
    """How a probe trains. These fields are stored in its file, under these names."""

    epochs: int
    epoch_length: int  # in steps
    batch_size: int  # over all ranks
    rates: Sequence[float]
    quick: bool

    @classmethod
    def from_options(cls, options: LinearProbe, train_images: int) -> "ProbeSettings":
        """Fill in the lengths that the user left open."""
        batch_size = options.batch_size or _BATCH_SIZE
        epoch_length = _EPOCH_LENGTH
        if options.quick:
            ten_passes = 10 * train_images // batch_size
            epoch_length = max(_MIN_QUICK_EPOCH_LENGTH, min(ten_passes, _EPOCH_LENGTH))
        return cls(
            epochs=options.epochs,
            epoch_length=options.epoch_length or epoch_length,
            batch_size=batch_size,
            rates=list(options.learning_rates),  # A list compares equal to what JSON gives back.
            quick=options.quick,
        )

    @property
    def steps(self) -> int:
        return self.epochs * self.epoch_length


class GridTraining:
    """The classifiers, their training data and their progress, which is saved in `folder` after each epoch."""

    def __init__(
        self,
        extractor: FeatureExtractor,
        train: LabeledDataset,
        settings: ProbeSettings,
        folder: Path,
        selects_on_val: bool = False,
    ) -> None:
        self.extractor = extractor
        self.dist_ctx = extractor.dist_ctx
        self.train = train
        self.settings = settings
        self.path = folder / PROBE_STATE_FILE
        self.step = 0
        (feature_dim,) = FeatureKind.PROBE.shape(extractor.backbone.arch, extractor.preprocessing.image_size)
        sizes = (extractor.backbone.arch.embed_dim, feature_dim, len(train.classes))
        needed = (1 if selects_on_val else 2) * bytes_needed(*sizes, len(settings.rates), settings.batch_size)
        _check_memory(self.dist_ctx, needed, len(train.classes))
        self.classifiers = Classifiers(*sizes, settings.rates, self.dist_ctx.device)
        self.rehearsal = None if selects_on_val else Classifiers(*sizes, settings.rates, self.dist_ctx.device)
        self._held_out = train.hold_out(min(_SELECTION_SHARE, _MOST_SELECTION_IMAGES / len(train.indices)))
        self._is_rehearsed = ~np.isin(np.arange(len(train.images)), self._held_out)
        preprocessing = extractor.preprocessing
        # A saved probe is resumed only if it agrees in all of this.
        self._identity = asdict(settings) | {
            "weights": extractor.backbone.digest(),
            "data": train.images.fingerprint.listing,
            "content": str(train.images.fingerprint),
            "preprocessing": [preprocessing.image_size, preprocessing.crop_fraction],
            "reduction": extractor.limits.reduce_to,
            "normalization": [list(preprocessing.mean), list(preprocessing.std), list(preprocessing.value_range or ())],
        }

    def restore(self, resume: bool, initial_classifiers: str | None) -> None:
        """Continue from this probe's own file, or else from `initial_classifiers`, or else from the start."""
        if self.dist_ctx.is_main:  # On several machines, only the first has the files.
            if resume and self.path.exists():
                self._load(self.path, check_identity=True)
            elif initial_classifiers:
                self._load(files.full_path(initial_classifiers), check_identity=False)
            if self.step == 0 and self.path.exists():
                ResultFiles(self.path.parent, LinearProbe.name).keep_earlier_state()

        self.step, has_rehearsal = self.dist_ctx.broadcast_object((self.step, bool(self.rehearsal)))
        if not has_rehearsal:
            self.rehearsal = None
        for grid in filter(None, [self.classifiers, self.rehearsal]):
            for tensor in grid.tensors().values():
                self.dist_ctx.broadcast(tensor)

    def selection(self, val: LabeledFeatures) -> LabeledFeatures:
        """Return the features on which the best is chosen. If each class is a single group, none could be held out."""
        if not self.rehearsal:
            return val
        indices = self._held_out if len(self._held_out) else self.train.indices
        features = self.extractor.features(self.train.images, indices, FeatureKind.PROBE)
        return LabeledFeatures(features, replace(self.train, metric=val.dataset.metric))

    def best(self, selection: LabeledFeatures) -> int:
        """Return the position of the classifier whose settings do best on the `selection`."""
        merits = [merit(predictor, selection) for predictor in (self.rehearsal or self.classifiers).predictors()]
        if not self.rehearsal:  # The paper takes the first of those that tie.
            return int(np.argmax([accuracy for accuracy, _ in merits]))
        return merits.index(max(merits))

    def fit(self, val: LabeledFeatures, selection: LabeledFeatures, eval_period: int) -> None:
        """Train for the remaining steps, and log the best classifier's score on `val` every `eval_period` of them."""
        settings = self.settings
        if self.step >= settings.steps:
            return
        batches = self._cached_batches() if settings.quick else self._augmented_batches()
        for features, indices in batches:
            labels = self.train.targets(indices).to(features.device)
            progress = self.step / settings.steps
            if len(indices):  # All images of a batch may be corrupt.
                self.classifiers.train_step(features, labels, progress, settings.batch_size)
            if self.rehearsal and (rows := self._is_rehearsed[indices]).any():
                self.rehearsal.train_step(features[rows], labels[rows], progress, settings.batch_size)
            self.step += 1

            finished = self.step == settings.steps
            if self.dist_ctx.is_main and self.step % settings.epoch_length == 0:
                state = {"step": self.step, "finished": finished, "identity": self._identity}
                self.classifiers.save(self.path, state, self.rehearsal)
            if eval_period and self.step % eval_period == 0 and not finished:
                outcome = _outcome_of(self.classifiers.predictors()[self.best(selection)], val)
                log.info("Step %d of %d: top-1 %.2f%%.", self.step, settings.steps, outcome.score)
        self.dist_ctx.barrier()

    def outcomes(self, labeled: LabeledFeatures) -> list[Classification]:
        """Return the outcome of each classifier."""
        return [_outcome_of(predictor, labeled) for predictor in self.classifiers.predictors()]

    def _load(self, path: Path, check_identity: bool) -> None:
        advice = "Pass --no-resume to start again." if check_identity else "Leave out --classifier-fpath."
        saved = read_classifiers(path, advice)
        saved_identity = self._identity | saved.state["identity"]  # An entry that an older file lacks counts as equal.
        differences = [key for key, value in self._identity.items() if saved_identity[key] != value]
        lacks_rehearsal = self.rehearsal and not saved.state["has_rehearsal"]
        if check_identity and (differences or (lacks_rehearsal and saved.state["finished"])):
            if saved.state["finished"]:  # Nothing is lost by starting again, since the file is set aside.
                return
            raise UserError(
                f"{path} is an unfinished probe that differs in: {', '.join(differences)}. "
                "Choose another --output-dir, or pass --no-resume."
            )
        self.classifiers.load(saved)
        if lacks_rehearsal:  # It cannot be made up for, since these classifiers have seen all training images.
            self.rehearsal = None
        elif self.rehearsal:
            self.rehearsal.load(saved, REHEARSAL)
        self.step = saved.state["step"]
        log.info("Resuming the probe at step %d.", self.step)

    def _sample_batches(self, num_images: int) -> Iterator[np.ndarray]:
        """Yield each remaining step's batch, as positions below `num_images`. It depends on the step alone."""
        sampler = Sampler(num_images, seed=0)
        batch_size = self.settings.batch_size
        for step in range(self.step, self.settings.steps):
            waiting.heartbeat()
            yield np.array(sampler.take(step * batch_size, batch_size))

    def _cached_batches(self) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Yield batches of features and their indices, from features of the central crops that are computed once."""
        device = self.dist_ctx.device
        cached = self.train.features(self.extractor, FeatureKind.PROBE)
        for rows in self._sample_batches(len(cached.values)):
            yield cached.values[rows].to(device), cached.features.indices[rows]

    def _augmented_batches(self) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Yield the same from fresh random crops. Each rank encodes some rows of each batch."""
        dist_ctx = self.dist_ctx
        batch_size = self.settings.batch_size
        if batch_size < dist_ctx.size:
            raise UserError(f"--batch-size ({batch_size}) must be at least the number of ranks ({dist_ctx.size}).")
        own_rows = np.array_split(np.arange(batch_size), dist_ctx.size)[dist_ctx.rank]
        train_indices = self.train.indices

        jobs = self._crop_jobs(train_indices, own_rows)
        stream = self.extractor.stream(jobs, len(own_rows), self.extractor.resources.workers, FeatureKind.PROBE)
        for positions, own in zip(self._sample_batches(len(train_indices)), stream, strict=True):
            # Each row is zero on all ranks but one, so a sum gathers the rows.
            readable = torch.zeros(batch_size)
            readable[own_rows] = (own.digests != 0).float()
            kept = dist_ctx.all_reduce(readable).bool().numpy()

            # All ranks have the same `kept`, so they agree on whether there are corrupt images to exchange.
            skipped = {} if kept.all() else self.extractor.gather_corrupt_images(own.skipped)
            self.extractor.count_corrupt_images(self.train.images, skipped, images_read=batch_size)

            features = own.values.new_zeros(batch_size, own.values.shape[1])
            features[own_rows] = own.values
            dist_ctx.all_reduce(features)
            yield features[kept], train_indices[positions[kept]]

    def _crop_jobs(self, train_indices: np.ndarray, own_rows: np.ndarray) -> Iterator[ViewJob]:
        """Yield this rank's job for each remaining step. A crop's seed depends on its step and row, not on the rank."""
        for step, positions in enumerate(self._sample_batches(len(train_indices)), start=self.step):
            seeds = step * self.settings.batch_size + own_rows
            yield self.extractor.job(self.train.images, train_indices[positions[own_rows]], seeds.tolist())


def fit(task: ClassificationTask, extractor: FeatureExtractor, options: LinearProbe, folder: Path) -> Fitted:
    """Train the grid, or go on with that, and return its best classifier."""
    settings = ProbeSettings.from_options(options, len(task.train.indices))
    training = GridTraining(extractor, task.train, settings, folder, options.select_on_val)
    with contextlib.ExitStack() as held:
        if extractor.dist_ctx.is_main:
            files.writable_folder(folder)
            held.enter_context(outputs.locked(training.path))
        training.restore(not options.no_resume, options.initial_classifiers)
        val = task.val.features(extractor, FeatureKind.PROBE)
        selection = training.selection(val)
        training.fit(val, selection, options.eval_period)

    best = training.best(selection)
    descriptions = training.classifiers.descriptions
    _introduce(descriptions[best], settings.rates)
    classifiers = [about | {"top1": own.score} for about, own in zip(descriptions, training.outcomes(val))]
    details = {"best_classifier": descriptions[best], "classifiers": classifiers}
    return chosen(training.classifiers.predictors()[best], details, on_val=not training.rehearsal)


def _introduce(best: dict[str, Any], rates: Sequence[float]) -> None:
    rate = best["learning_rate"]
    inputs = counted(best["blocks"], "last block") + (" and the mean patch" if best["avgpool"] else "")
    is_at_an_edge = len(rates) > 1 and rate in (min(rates), max(rates))
    advice = " That rate is at the edge of --learning-rates, so one beyond it may do better." if is_at_an_edge else ""
    log.info("The best classifier sees %s, and has the rate %g.%s", inputs, rate, advice)


def _outcome_of(predictor: LinearPredictor, labeled: LabeledFeatures) -> Classification:
    waiting.heartbeat()
    return labeled.outcome(predictor.rank(labeled.features, torch.device("cpu"), labeled.dataset.class_subset).classes)


def _check_memory(dist_ctx: DistContext, needed: int, classes: int) -> None:
    own = hardware.free_memory(dist_ctx.device, dist_ctx.device_ranks, dist_ctx.local_size)
    free = min(dist_ctx.all_gather_object(own))
    if needed > free:
        raise UserError(
            f"The probe's classifiers for {classes:,} classes need about {needed / hardware.GIB:.1f} GiB, and "
            f"{free / hardware.GIB:.1f} GiB are free. Try fewer rates, as with --learning-rates 0.01, or use knn."
        )
