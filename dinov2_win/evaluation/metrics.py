"""Labeled datasets, and the accuracy of predictions on them."""

import logging
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dinov2_win.data.datasets.dataset import UNLABELED, Dataset
from dinov2_win.data.datasets.splits import too_few_classes
from dinov2_win.errors import UserError
from dinov2_win.evaluation.features import FeatureExtractor, Features

log = logging.getLogger(__name__)

Score = dict[str, Any]  # what `LabeledDataset.score` returns, as it appears in results.json


@dataclass
class LabeledDataset:
    """A dataset whose classes are numbered as the classifier's outputs are."""

    dataset: Dataset
    classes: list[str]
    labels: np.ndarray  # [images, 1], or wider and padded with UNLABELED where an image has several right answers
    metric: str = "mean_accuracy"
    class_subset: list[int] | None = None  # the classifier's outputs that stand for `classes`, if not all do

    @classmethod
    def of(cls, dataset: Dataset, classes: list[str] | None = None, metric: str = "mean_accuracy") -> "LabeledDataset":
        """Match the class folders of `dataset` to `classes` by name. Without those, it defines the classes itself."""
        fewest_classes = 1 if classes else 2
        if len(dataset.classes) < fewest_classes:
            raise too_few_classes(dataset)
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

    @property
    def indices(self) -> np.ndarray:
        """The indices of the images that have a label."""
        return np.flatnonzero(self.labels[:, 0] != UNLABELED)

    def targets(self, indices: np.ndarray) -> Tensor:
        """Return the first label of each of the images `indices`."""
        return torch.from_numpy(self.labels[indices, 0])

    def score(self, predictions: Tensor, indices: np.ndarray) -> Score:
        """Return the accuracies, in percent, of the `top5` predictions for the images `indices`."""
        labels = self.labels[indices]
        matches = predictions.cpu().numpy()[:, :, None] == labels[:, None, :]  # [images, predictions, labels]
        is_correct = matches.any(axis=2)
        top1 = np.where(is_correct[:, 0], 100.0, 0.0)  # [images]
        top5 = np.where(is_correct.any(axis=1), 100.0, 0.0)

        first_labels = labels[:, 0]
        images_by_class = {self.classes[label]: first_labels == label for label in np.unique(first_labels)}
        top1_by_class = {name: float(top1[images].mean()) for name, images in images_by_class.items()}
        if "per_class" in self.metric:  # Every class counts equally, however many images it has.
            top1 = np.array(list(top1_by_class.values()))
            top5 = np.array([top5[images].mean() for images in images_by_class.values()])

        return {
            "top1": float(top1.mean()),
            "top5": float(top5.mean()),
            "metric": self.metric,
            "images": len(indices),
            "per_class": top1_by_class,
        }


@dataclass(frozen=True)
class LabeledFeatures:
    """Features, together with the labeled dataset that they come from."""

    features: Features
    dataset: LabeledDataset

    @classmethod
    def extract(
        cls, extractor: FeatureExtractor, labeled: LabeledDataset, for_probe: bool = False
    ) -> "LabeledFeatures":
        """Compute the features of every image that has a label. Every rank must call this."""
        return cls(extractor.features(labeled.dataset, labeled.indices, for_probe), labeled)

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

    def score(self, predictions: Tensor) -> Score:
        """Score the `top5` predictions for the rows of `values`."""
        return self.dataset.score(predictions, self.features.indices)


def top5(scores: Tensor) -> Tensor:
    """Return the likeliest five classes [..., 5] of `scores` [..., classes], best first, or all if there are fewer."""
    k = min(5, scores.shape[-1])
    return scores.nan_to_num(-torch.inf).topk(k).indices
