"""Dividing a dataset into the images to learn from and those to score: as its owner has, or else by class."""

import hashlib
import logging
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from dinov2_win.data.datasets.dataset import UNLABELED, Dataset
from dinov2_win.data.datasets.layout import Split
from dinov2_win.errors import UserError

log = logging.getLogger(__name__)


class Splits(NamedTuple):
    """Two parts of a dataset, which share no file."""

    train: Dataset
    val: Dataset


def training_part(files: Dataset) -> Dataset:
    """Return all but the validation and test splits. If nothing else is there, they must be what the user wants."""
    is_held_out = files.in_split(Split.VAL, Split.TEST)
    return files if is_held_out.all() else files.select(~is_held_out, f"the training split of {files.description}")


def validation_part(files: Dataset, needs_classes: bool = True) -> Dataset | None:
    """Return the validation split, or else the test split, or None if there is neither to score on."""
    for split, word in ((Split.VAL, "validation"), (Split.TEST, "test")):
        part = files.select(files.in_split(split), f"the {word} split of {files.description}")
        if len(part) and (part.classes or not needs_classes):
            return part
    return None


def split_in_two(files: Dataset, val_fraction: float, needs_classes: bool = True) -> Splits:
    """Return the dataset's own splits, or if it has none, hold out `val_fraction` of each class."""
    train = training_part(files)
    val = validation_part(files, needs_classes)
    if val is not None and train is not files:
        return Splits(train, val)

    if needs_classes and len(train.classes) < 2:
        raise too_few_classes(train)
    labels = train.labels(train.classes) if needs_classes else np.zeros(len(train), int)
    is_held_out = _held_out(train, labels, val_fraction)
    if not is_held_out.any():
        raise UserError(f"{files.description} is too small to split: it needs two images in a class.")
    log.info(
        "Holding out %d of the %d images of %s for validation (data.val_fraction).",
        np.count_nonzero(is_held_out),
        len(train),
        files.description,
    )
    return Splits(
        train.select(~is_held_out, f"the training split of {files.description}"),
        train.select(is_held_out, f"the validation split of {files.description}"),
    )


def without(files: Dataset, held_out: Dataset) -> Dataset:
    """Return the files whose names `held_out` lacks."""
    names = set(held_out.names())
    is_kept = np.array([name not in names for name in files.names()])
    return files.select(is_kept, f"the training split of {files.description}")


def too_few_classes(dataset: Dataset) -> UserError:
    """Return the error for a dataset that was to have labels."""
    return UserError(
        f"{dataset.description} needs a subfolder of images for each class, or in a table a column of labels "
        f"(--label-column), and it has {len(dataset.classes)} classes."
    )


def _held_out(files: Dataset, labels: np.ndarray, fraction: float) -> np.ndarray:
    """Choose by a hash of each file's own name, so that neither its place nor its format matters."""
    stems = (PurePosixPath(name).stem.encode(errors="surrogatepass") for name in files.names())
    hashes = np.array([hashlib.blake2b(stem, digest_size=8).digest() for stem in stems])
    order = np.lexsort((hashes, labels))
    is_held_out = np.zeros(len(files), bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if labels[members[0]] != UNLABELED:
            # Both sides get an image, if there are two.
            count = min(max(round(fraction * len(members)), 1), len(members) - 1)
            is_held_out[members[:count]] = True
    return is_held_out
