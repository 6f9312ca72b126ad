"""Labelled datasets, and the accuracy of predictions on them."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinov2_win.data.dataset import UNLABELED, Dataset
from dinov2_win.errors import UserError

log = logging.getLogger(__name__)


@dataclass
class LabeledDataset:
    """A dataset whose classes are numbered as the classifier's outputs are."""

    dataset: Dataset
    classes: list[str]
    labels: np.ndarray  # [images, 1], or more columns where several labels are right; UNLABELLED pads
    metric: str = "mean_accuracy"
    columns: list[int] | None = None  # the outputs that stand for `classes`, if not all

    @classmethod
    def of(cls, dataset: Dataset, classes: list[str] | None = None, metric: str = "mean_accuracy") -> "LabeledDataset":
        """Classes are matched by name to `classes`. Without them, this is the training set and defines them."""
        if len(dataset.classes) < (1 if classes else 2):
            raise UserError(
                f"{dataset.description} needs a subfolder of images for each class, and it has {len(dataset.classes)}."
            )
        classes = classes or dataset.classes
        if unknown := sorted(set(dataset.classes) - set(classes)):
            raise UserError(
                f"{dataset.description} has classes that the training images lack: {', '.join(unknown[:10])}. "
                f"Classes are matched by folder name; the training images have {', '.join(classes[:10])}."
            )
        labels = dataset.labels(classes)
        if loose := int((labels == UNLABELED).sum()):
            log.warning("Leaving out %d images of %s that lie in no class folder.", loose, dataset.description)
        return cls(dataset, classes, labels[:, None], metric)

    @property
    def indices(self) -> np.ndarray:
        return np.flatnonzero(self.labels[:, 0] != UNLABELED)

    def targets(self, indices: np.ndarray) -> Tensor:
        return torch.from_numpy(self.labels[indices, 0])

    def score(self, predictions: Tensor, indices: np.ndarray) -> dict[str, Any]:
        """Top-1 and top-5 in percent, from the `top5` of the images `indices`."""
        labels = self.labels[indices]
        hits = (predictions.cpu().numpy()[:, :, None] == labels[:, None, :]).any(2)
        correct = 100.0 * np.stack([hits[:, 0], hits.any(1)], axis=1)  # [images, 2]
        by_class = {self.classes[c]: correct[labels[:, 0] == c].mean(0) for c in np.unique(labels[:, 0])}
        top1, top5 = np.mean(list(by_class.values()), axis=0) if "per_class" in self.metric else correct.mean(0)
        return {
            "top1": float(top1),
            "top5": float(top5),
            "metric": self.metric,
            "images": len(indices),
            "per_class": {name: float(pair[0]) for name, pair in by_class.items()},
        }


def top5(scores: Tensor) -> Tensor:
    """[..., classes] to the likeliest [..., 5], or all of fewer classes."""
    return scores.nan_to_num(-torch.inf).topk(min(5, scores.shape[-1])).indices


def read_label_lists(path: Path, dataset: Dataset, classes: int) -> np.ndarray:
    """ImageNet-ReaL's format: a JSON list of class numbers for each image, in the order of the file names."""
    try:
        lists = json.loads(path.read_bytes())
        if len(lists) != len(dataset) or not all(0 <= label < classes for labels in lists for label in labels):
            raise ValueError(f"expected {len(dataset)} lists of class numbers below {classes}")
        table = np.full((len(dataset), max(1, *map(len, lists))), UNLABELED)
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"Cannot use {path} as labels: {error}.") from error
    for index, labels in zip(sorted(range(len(dataset)), key=lambda i: dataset.name(i).rpartition("/")[2]), lists):
        table[index, : len(labels)] = labels
    return table


def read_class_mapping(path: Path, dataset: Dataset, classes: int) -> list[int]:
    try:
        columns = np.load(path, allow_pickle=False).astype(int)
        if columns.shape != (len(dataset.classes),) or not ((columns >= 0) & (columns < classes)).all():
            raise ValueError(f"expected {len(dataset.classes)} class numbers below {classes}")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"Cannot use {path} as a class mapping: {error}.") from error
    return columns.tolist()
