"""Choosing the images on which a run measures its teacher. The choice is the same at every measurement."""

import logging
from dataclasses import dataclass

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.masked import MaskedDataset
from dinov2_win.data.manifest.hold_out import halve
from dinov2_win.errors import UserError
from dinov2_win.evaluation.metrics import LabeledDataset
from dinov2_win.training.run_data import RunData

log = logging.getLogger(__name__)

_UNLABELED_IMAGES = 1000  # enough for the effective rank and the pictures
_MASKED_IMAGES = 500  # Each has hundreds of patches.


@dataclass
class KnnTask:
    """k-NN labels each query by the votes of its nearest images in the bank."""

    bank: LabeledDataset
    queries: LabeledDataset
    bank_indices: np.ndarray
    query_indices: np.ndarray

    def thinned(self, max_images: int, rng: np.random.Generator) -> "KnnTask":
        """Return this with at most `max_images` on each side."""
        if max(len(self.bank_indices), len(self.query_indices)) <= max_images:
            return self
        bank_indices = _sample(self.bank_indices, max_images, rng)
        return KnnTask(self.bank, self.queries, bank_indices, _sample(self.query_indices, max_images, rng))


@dataclass
class EvalImages:
    """The images whose features are always computed, and what is needed to use them as a k-NN bank."""

    dataset: Dataset
    indices: np.ndarray
    knn: KnnTask | None = None  # there is none without labels
    whole_knn: KnnTask | None = None  # with all images, if `knn` has only a sample


def choose_eval_images(data: RunData, max_images: int) -> EvalImages:
    """Use the training images as the bank if they have the classes, and otherwise half of the validation images."""
    train = data.val_bank or data.train
    val = data.val
    rng = np.random.default_rng(0)
    if val is None or (data.masked and len(val.classes) < 2):
        train = data.train
        return EvalImages(train, _sample(np.arange(len(train)), min(max_images, _UNLABELED_IMAGES), rng))

    has_the_classes = len(train.classes) > 1 and set() < set(val.classes) <= set(train.classes)
    if has_the_classes and train.fingerprint != val.fingerprint:
        bank = LabeledDataset.of(train)
        queries = LabeledDataset.of(val, bank.classes)
        whole = KnnTask(bank, queries, bank.indices, queries.indices)
    else:
        whole = _halves(LabeledDataset.of(val), rng)
    task = whole.thinned(max_images, rng)
    log.info(
        "k-NN scores %d validation images against %d images of %s.%s",
        len(task.query_indices),
        len(task.bank_indices),
        task.bank.dataset.description,
        ""
        if task is whole
        else " That is a sample (evaluation.max_images). The first and the last score also use all.",
    )
    return EvalImages(task.bank.dataset, task.bank_indices, task, None if task is whole else whole)


def choose_masked_images(data: RunData, max_images: int) -> list[MaskedDataset]:
    """Return the images of the patch k-NN's bank and its queries, or nothing without masks."""
    rng = np.random.default_rng(0)
    chosen = []
    for part in data.masked:
        indices = _sample(np.arange(len(part.images)), min(max_images, _MASKED_IMAGES), rng)
        chosen.append(part.with_images(part.images.take(indices)))
    return chosen


def _sample(indices: np.ndarray, limit: int, rng: np.random.Generator) -> np.ndarray:
    if len(indices) <= limit:
        return indices
    return np.sort(rng.choice(indices, limit, replace=False))


def _halves(labeled: LabeledDataset, rng: np.random.Generator) -> KnnTask:
    indices = labeled.indices
    is_query = halve(labeled.labels[indices, 0], labeled.dataset.groups[indices], rng)
    if not is_query.any():
        raise UserError(
            f"{labeled.dataset.description} needs two images in a class, of different groups: one to find the other by."
        )
    return KnnTask(labeled, labeled, indices[~is_query], indices[is_query])
