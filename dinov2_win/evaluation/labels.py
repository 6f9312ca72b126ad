"""Labeling the images to score on: by their class folders, by a class mapping, or by lists as in ImageNet-ReaL."""

import dataclasses
import json
import logging
from pathlib import Path

import numpy as np

from dinov2_win.data.datasets.dataset import UNLABELED, Dataset
from dinov2_win.errors import UserError
from dinov2_win.evaluation.metrics import LabeledDataset
from dinov2_win.evaluation.options import ScoredData
from dinov2_win.system import files

log = logging.getLogger(__name__)


def label_scored_data(
    dataset: Dataset, data: ScoredData, train_classes: list[str], real_labels: str | None
) -> LabeledDataset:
    """Number the labels of `dataset`, which was opened from `data`, for a classifier of `train_classes`."""
    if data.metric == "imagenet_real_accuracy":
        if real_labels:
            labels = _read_label_lists(files.full_path(real_labels), dataset, len(train_classes))
            return LabeledDataset(dataset, train_classes, labels, data.metric)
        log.warning("Without --real-labels, each image's folder is its only right answer.")

    if data.class_mapping is None:
        return LabeledDataset.of(dataset, train_classes, data.metric)
    class_subset = _read_class_mapping(files.full_path(data.class_mapping), dataset, len(train_classes))
    labeled = LabeledDataset.of(dataset, dataset.classes, data.metric)
    return dataclasses.replace(labeled, class_subset=class_subset)


def _read_label_lists(path: Path, dataset: Dataset, num_classes: int) -> np.ndarray:
    """Read a JSON file with a list of class numbers for each image, in the order of the file names."""
    try:
        label_lists = json.loads(path.read_bytes())
        all_in_range = all(0 <= label < num_classes for labels in label_lists for label in labels)
        if len(label_lists) != len(dataset) or not all_in_range:
            raise ValueError(f"expected {len(dataset)} lists of class numbers below {num_classes}")
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot use {path} as labels: {error}.") from error

    def file_name(index: int) -> str:
        return dataset.name(index).rpartition("/")[2]

    most_labels = max(len(labels) for labels in label_lists)
    table = np.full((len(dataset), max(most_labels, 1)), UNLABELED)
    for index, labels in zip(sorted(range(len(dataset)), key=file_name), label_lists):
        table[index, : len(labels)] = labels
    return table


def _read_class_mapping(path: Path, dataset: Dataset, num_classes: int) -> list[int]:
    """Read a .npy file with the number of the training class that each class of `dataset` stands for."""
    try:
        mapping = np.load(path, allow_pickle=False).astype(int)
        in_range = (mapping >= 0) & (mapping < num_classes)
        if mapping.shape != (len(dataset.classes),) or not in_range.all():
            raise ValueError(f"expected {len(dataset.classes)} class numbers below {num_classes}")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot use {path} as a class mapping: {error}.") from error
    return mapping.tolist()
