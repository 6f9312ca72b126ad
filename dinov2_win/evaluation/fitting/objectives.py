"""One class, several tags or a number: what a linear head is to give for each label, and the heads that result."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.data.manifest.targets import CLASSIFY, MULTILABEL, REGRESS, as_number, label_of, tags_of
from dinov2_win.evaluation.answers import Answers
from dinov2_win.evaluation.classification.predictors import LinearPredictor
from dinov2_win.evaluation.features import Features
from dinov2_win.evaluation.frozen_model import FeatureKind

_LABEL_SMOOTHING = 0.1


@dataclass(frozen=True)
class TagPredictor:
    """A probability for each tag. Its fields are stored under these names."""

    name: ClassVar[str] = "tags"
    kind: ClassVar[FeatureKind] = FeatureKind.POOLED

    weight: Tensor  # [tags, 2D]
    bias: Tensor

    def outputs(self, values: Tensor) -> Tensor:
        return F.linear(values, self.weight, self.bias).sigmoid()

    def answers(self, features: Features, names: Sequence[str], device: torch.device) -> Answers:
        probabilities = self.outputs(features.values).numpy()
        labels = [label_of(name for name, own in zip(names, row) if own > 0.5) for row in probabilities]
        of_the_label = np.maximum(probabilities, 1 - probabilities).prod(1)
        of_tags = {f"p({name})": column for name, column in zip(names, probabilities.T, strict=True)}
        return Answers(labels, {"probability": of_the_label} | of_tags)


@dataclass(frozen=True)
class NumberPredictor:
    """A number, which the linear layer gives in standard deviations from the mean."""

    name: ClassVar[str] = "number"
    kind: ClassVar[FeatureKind] = FeatureKind.POOLED

    weight: Tensor  # [1, 2D]
    bias: Tensor
    mean: float
    deviation: float
    typical_error: float = 0.0  # the mean absolute error on held-out images

    def outputs(self, values: Tensor) -> Tensor:
        return F.linear(values, self.weight, self.bias).double() * self.deviation + self.mean

    def answers(self, features: Features, names: Sequence[str], device: torch.device) -> Answers:
        numbers = self.outputs(features.values)[:, 0].tolist()
        labels = [f"{number:.7g}" if abs(number) < 1000 else f"{number:.4f}" for number in numbers]
        return Answers(labels, {"typical_error": np.full(len(numbers), self.typical_error)})


class Objective(ABC):
    """A kind of label. Its `names` are those of the head's outputs."""

    task: ClassVar[str]
    curvature: ClassVar[float] = 0.05  # of the loss by an output, roughly, near a good fit

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    @abstractmethod
    def targets(self, labels: Sequence[str]) -> Tensor:
        """Return a row for each of a dataset's distinct labels."""

    @abstractmethod
    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return [images, parts], for fitting a head alone. Each part may have a regularization of its own."""

    def tuning_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return [images], for training the backbone too."""
        return self.losses(outputs, targets).mean(1)

    @abstractmethod
    def head(self, weight: Tensor, bias: Tensor) -> LinearPredictor | TagPredictor | NumberPredictor:
        """Return the head with this linear layer."""


class OneClass(Objective):
    """Cross-entropy."""

    task = CLASSIFY

    def targets(self, labels: Sequence[str]) -> Tensor:
        return torch.arange(len(labels))

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="none")[:, None]

    def tuning_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="none", label_smoothing=_LABEL_SMOOTHING)

    def head(self, weight: Tensor, bias: Tensor) -> LinearPredictor:
        return LinearPredictor(weight, bias, FeatureKind.POOLED)


class Tags(Objective):
    """Binary cross-entropy for each tag."""

    task = MULTILABEL

    def targets(self, labels: Sequence[str]) -> Tensor:
        return torch.tensor([[name in tags for name in self.names] for tags in map(set, map(tags_of, labels))]).float()

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets, reduction="none")

    def head(self, weight: Tensor, bias: Tensor) -> TagPredictor:
        return TagPredictor(weight, bias)


class Number(Objective):
    """Least squares, or the smooth L1 loss, on numbers that are standardized as the training images' are."""

    task = REGRESS
    curvature = 1.0

    def __init__(self, mean: float, deviation: float) -> None:
        super().__init__(["value"])
        self.mean = mean
        self.deviation = deviation

    def targets(self, labels: Sequence[str]) -> Tensor:
        return torch.tensor([[(as_number(label) - self.mean) / self.deviation] for label in labels])

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square() / 2

    def tuning_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.smooth_l1_loss(outputs, targets, reduction="none")[:, 0]

    def head(self, weight: Tensor, bias: Tensor) -> NumberPredictor:
        return NumberPredictor(weight, bias, self.mean, self.deviation)
