"""Datasets with their labels: by their classes, by a class mapping, or by lists as in ImageNet-ReaL."""

import dataclasses
import json
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dinov2_win.data.datasets.dataset import UNLABELED, Dataset
from dinov2_win.data.datasets.fingerprint import Fingerprint
from dinov2_win.data.manifest.hold_out import hold_out
from dinov2_win.data.manifest.splitting import too_few_classes
from dinov2_win.errors import UserError
from dinov2_win.evaluation.features import FeatureExtractor, Features
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.evaluation.scored_data import ScoredData
from dinov2_win.evaluation.scores import Classification
from dinov2_win.system import files

log = logging.getLogger(__name__)


@dataclass
class LabeledDataset:
    """A dataset whose classes are numbered as the classifier's outputs are."""

    images: Dataset
    classes: list[str]
    labels: np.ndarray  # [images, 1], or wider and padded with UNLABELED where an image has several right answers
    metric: str = "mean_accuracy"
    class_subset: list[int] | None = None  # the classifier's outputs that stand for `classes`, if not all do

    @classmethod
    def of(cls, dataset: Dataset, classes: list[str] | None = None, metric: str = "mean_accuracy") -> "LabeledDataset":
        """Match the class folders of `dataset` to `classes` by name. Without those, it defines the classes itself."""
        fewest_classes = 1 if classes else 2
        if len(dataset.classes) < fewest_classes:
            raise too_few_classes(dataset.description, len(dataset.classes))
        classes = classes or dataset.classes
        unknown_classes = sorted(set(dataset.classes) - set(classes))
        if unknown_classes:
            raise UserError(
                f"{dataset.description} has classes that the training images lack: {', '.join(unknown_classes[:10])}. "
                f"Classes are matched by name; the training images have {', '.join(classes[:10])}."
            )

        labels = dataset.labels(classes)
        unlabeled = np.count_nonzero(labels == UNLABELED)
        if unlabeled:
            log.warning("Leaving out %d images of %s that have no class.", unlabeled, dataset.description)
        return cls(dataset, classes, labels[:, None], metric)

    @classmethod
    def with_own_labels(cls, dataset: Dataset) -> "LabeledDataset":
        """Take each distinct label of `dataset` for a class, however few there are."""
        if not dataset.classes:
            raise UserError(f"No image of {dataset.description} has a label.")
        return cls.of(dataset, dataset.classes)

    @property
    def indices(self) -> np.ndarray:
        """The indices of the images that have a label."""
        return np.flatnonzero(self.labels[:, 0] != UNLABELED)

    @property
    def fingerprint(self) -> Fingerprint:
        """A summary of the images and their labels."""
        return self.images.fingerprint

    @property
    def titles(self) -> list[str]:
        """What to show for each class."""
        return [self.images.class_titles.get(name, name) for name in self.classes]

    def label_texts(self, indices: np.ndarray) -> list[str]:
        """Return what to show for the first label of each of the images `indices`."""
        titles = self.titles
        return [titles[label] for label in self.labels[indices, 0].tolist()]

    def only(self, indices: np.ndarray) -> "LabeledDataset":
        """Return this with only the images `indices` labeled."""
        labels = np.full_like(self.labels, UNLABELED)
        labels[indices] = self.labels[indices]
        return dataclasses.replace(self, labels=labels)

    def features(self, extractor: FeatureExtractor, kind: FeatureKind = FeatureKind.CLASS_TOKEN) -> "LabeledFeatures":
        """Return the features of every image that has a label. Every rank must call this."""
        return LabeledFeatures(extractor.features(self.images, self.indices, kind), self)

    def hold_out(self, fraction: float) -> np.ndarray:
        """Return the indices of some whole groups, on which a probe's settings can be chosen. There may be none."""
        indices = self.indices
        names = map(self.images.file_name, indices.tolist())
        return indices[hold_out(names, self.labels[indices, 0], self.images.groups[indices], fraction)]

    def targets(self, indices: np.ndarray) -> Tensor:
        """Return the first label of each of the images `indices`."""
        return torch.from_numpy(self.labels[indices, 0])

    def outcome(self, ranked_classes: Tensor, indices: np.ndarray) -> Classification:
        """Hold the `Ranking.classes` of the images `indices` against their labels. All classifiers are scored so."""
        groups = self.images.groups[indices]
        return Classification(self.titles, indices, groups, self.labels[indices], ranked_classes.numpy(), self.metric)


@dataclass(frozen=True)
class LabeledFeatures:
    """Features, together with the labeled dataset that they come from."""

    features: Features
    dataset: LabeledDataset

    @property
    def values(self) -> Tensor:
        """The features, of shape [images, feature_dim]."""
        return self.features.values

    @property
    def targets(self) -> Tensor:
        """The label of each row of `values`."""
        return self.dataset.targets(self.features.indices)

    def select(self, rows: np.ndarray) -> "LabeledFeatures":
        """Return only the features in `rows`."""
        return LabeledFeatures(self.features.select(rows), self.dataset)

    def class_tokens(self, dim: int) -> "LabeledFeatures":
        """Return only the last block's class tokens. Among the probe's features, they come before the mean patch."""
        values = self.values if self.values.shape[1] == dim else self.values[:, -2 * dim : -dim]
        return LabeledFeatures(self.features._replace(values=values), self.dataset)

    def outcome(self, ranked_classes: Tensor) -> Classification:
        """Hold the `Ranking.classes` of the rows against their labels."""
        return self.dataset.outcome(ranked_classes, self.features.indices)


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
