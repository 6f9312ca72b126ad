"""Choosing the images on which a run measures its teacher. The choice is the same at every measurement."""

import logging
from dataclasses import dataclass

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset, Selection
from dinov2_win.data.datasets.masked import MaskedDataset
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
    query_indices: np.ndarray


@dataclass
class EvalImages:
    """The images whose features are always computed, and what is needed to use them as a k-NN bank."""

    dataset: Dataset
    indices: np.ndarray
    knn: KnnTask | None = None  # there is none without labels


def choose_eval_images(data: RunData, max_images: int, as_first_release: bool) -> EvalImages:
    """Use the training images as the bank if they have the classes, and otherwise half of the validation images."""
    train = data.val_bank or data.train
    val = data.val
    rng = np.random.default_rng(0)
    if val is None or (data.masked and len(val.classes) < 2):
        train = data.train
        return EvalImages(train, _sample(np.arange(len(train)), min(max_images, _UNLABELED_IMAGES), rng))

    has_the_classes = len(train.classes) > 1 and set() < set(val.classes) <= set(train.classes)
    if as_first_release:  # It wanted the same classes in both, and a run's later scores must compare with its first.
        has_the_classes = has_the_classes and train.classes == val.classes
    if has_the_classes and train.fingerprint != val.fingerprint:
        bank = LabeledDataset.of(train)
        queries = LabeledDataset.of(val, bank.classes)
        bank_indices = bank.indices
        query_indices = queries.indices
    else:
        bank = queries = LabeledDataset.of(val)
        bank_indices, query_indices = _split_each_class(queries, rng)
    bank_indices = _sample(bank_indices, max_images, rng)
    query_indices = _sample(query_indices, max_images, rng)
    log.info(
        "k-NN scores %d validation images against %d images of %s.",
        len(query_indices),
        len(bank_indices),
        bank.dataset.description,
    )
    return EvalImages(bank.dataset, bank_indices, KnnTask(bank, queries, query_indices))


def choose_masked_images(data: RunData, max_images: int) -> list[MaskedDataset]:
    """Return the images of the patch k-NN's bank and its queries, or nothing without masks."""
    rng = np.random.default_rng(0)
    chosen = []
    for part in data.masked:
        indices = _sample(np.arange(len(part.images)), min(max_images, _MASKED_IMAGES), rng)
        chosen.append(part.with_images(Selection(part.images, indices)))
    return chosen


def _sample(indices: np.ndarray, limit: int, rng: np.random.Generator) -> np.ndarray:
    if len(indices) <= limit:
        return indices
    return np.sort(rng.choice(indices, limit, replace=False))


def _split_each_class(labeled: LabeledDataset, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return two random halves. A class's only image goes to the first."""
    first_half = []
    second_half = []
    for label in range(len(labeled.classes)):
        shuffled = rng.permutation(np.flatnonzero(labeled.labels == label))
        first_half.append(shuffled[0::2])
        second_half.append(shuffled[1::2])
    if not any(map(len, second_half)):
        raise UserError(f"{labeled.dataset.description} needs two images in a class: one to find the other by.")
    return np.sort(np.concatenate(first_half)), np.sort(np.concatenate(second_half))
