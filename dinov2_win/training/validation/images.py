"""Choosing the images on which a run measures its teacher. The choice is the same at every measurement."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.images.legends import read_legend
from dinov2_win.data.manifest.hold_out import halve
from dinov2_win.errors import UserError
from dinov2_win.evaluation.labeled import LabeledDataset
from dinov2_win.evaluation.tasks import ClassificationTask, SegmentationTask
from dinov2_win.training.start.run_data import RunData

log = logging.getLogger(__name__)

_UNLABELED_IMAGES = 1000  # enough for the effective rank and the pictures
_MASKED_IMAGES = 500  # Each has hundreds of patches.


@dataclass
class EvalImages:
    """The images whose features are always computed, and what is needed to use them as a k-NN bank."""

    dataset: Dataset
    indices: np.ndarray
    knn: ClassificationTask | None = None  # there is none without labels
    whole_knn: ClassificationTask | None = None  # with all images, if `knn` has only a sample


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
        whole = ClassificationTask(bank, LabeledDataset.of(val, bank.classes))
    else:
        whole = _halves(LabeledDataset.of(val), rng)
    task = whole
    if max(len(whole.train.indices), len(whole.val.indices)) > max_images:
        bank, queries = (part.only(_sample(part.indices, max_images, rng)) for part in (whole.train, whole.val))
        task = ClassificationTask(bank, queries)
    log.info(
        "k-NN scores %d validation images against %d images of %s.%s",
        len(task.val.indices),
        len(task.train.indices),
        task.train.images.description,
        ""
        if task is whole
        else " That is a sample (evaluation.max_images). The first and the last score also use all.",
    )
    return EvalImages(task.train.images, task.train.indices, task, None if task is whole else whole)


def choose_masked_images(data: RunData, max_images: int, settings: Data) -> SegmentationTask | None:
    """Return the images of the patch k-NN's bank and its queries, if there are masks."""
    if not data.masked:
        return None
    rng = np.random.default_rng(0)
    chosen = []
    for part in data.masked:
        indices = _sample(np.arange(len(part.images)), min(max_images, _MASKED_IMAGES), rng)
        chosen.append(replace(part, images=part.images.take(indices)))
    bank, queries = chosen
    return SegmentationTask(bank, queries, read_legend([*bank.whole_masks(), *queries.whole_masks()], settings))


def _sample(indices: np.ndarray, limit: int, rng: np.random.Generator) -> np.ndarray:
    if len(indices) <= limit:
        return indices
    return np.sort(rng.choice(indices, limit, replace=False))


def _halves(labeled: LabeledDataset, rng: np.random.Generator) -> ClassificationTask:
    indices = labeled.indices
    is_query = halve(labeled.labels[indices, 0], labeled.images.groups[indices], rng)
    if not is_query.any():
        raise UserError(
            f"{labeled.images.description} needs two images in a class, of different groups: one to find the other by."
        )
    return ClassificationTask(labeled.only(indices[~is_query]), labeled.only(indices[is_query]))
