"""Labeled datasets and their features, against which predictions are scored."""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dinov2_win.data.datasets.dataset import UNLABELED, Dataset
from dinov2_win.data.manifest.hold_out import hold_out
from dinov2_win.data.manifest.splitting import too_few_classes
from dinov2_win.errors import UserError
from dinov2_win.evaluation.features import FeatureExtractor, FeatureKind, Features
from dinov2_win.evaluation.outcomes import Classification

log = logging.getLogger(__name__)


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

    @property
    def indices(self) -> np.ndarray:
        """The indices of the images that have a label."""
        return np.flatnonzero(self.labels[:, 0] != UNLABELED)

    @property
    def titles(self) -> list[str]:
        """What to show for each class."""
        return [self.dataset.class_titles.get(name, name) for name in self.classes]

    def hold_out(self, fraction: float) -> np.ndarray:
        """Return the indices of some whole groups, on which a probe's settings can be chosen. There may be none."""
        indices = self.indices
        names = map(self.dataset.file_name, indices.tolist())
        return indices[hold_out(names, self.labels[indices, 0], self.dataset.groups[indices], fraction)]

    def targets(self, indices: np.ndarray) -> Tensor:
        """Return the first label of each of the images `indices`."""
        return torch.from_numpy(self.labels[indices, 0])

    def outcome(self, ranked_classes: Tensor, indices: np.ndarray) -> Classification:
        """Hold the `Ranking.classes` of the images `indices` against their labels. All classifiers are scored so."""
        groups = self.dataset.groups[indices]
        return Classification(self.titles, indices, groups, self.labels[indices], ranked_classes.numpy(), self.metric)


@dataclass(frozen=True)
class LabeledFeatures:
    """Features, together with the labeled dataset that they come from."""

    features: Features
    dataset: LabeledDataset

    @classmethod
    def extract(
        cls, extractor: FeatureExtractor, labeled: LabeledDataset, kind: FeatureKind = FeatureKind.CLASS_TOKEN
    ) -> "LabeledFeatures":
        """Compute the features of every image that has a label. Every rank must call this."""
        return cls(extractor.features(labeled.dataset, labeled.indices, kind), labeled)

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

    def class_names(self) -> list[str]:
        """Return the name of each row's class."""
        titles = self.dataset.titles
        return [titles[label] for label in self.targets.tolist()]

    def class_tokens(self, dim: int) -> "LabeledFeatures":
        """Return only the last block's class tokens. Among the probe's features, they come before the mean patch."""
        values = self.values if self.values.shape[1] == dim else self.values[:, -2 * dim : -dim]
        return LabeledFeatures(self.features._replace(values=values), self.dataset)

    def outcome(self, ranked_classes: Tensor) -> Classification:
        """Hold the `Ranking.classes` of the rows against their labels."""
        return self.dataset.outcome(ranked_classes, self.features.indices)
