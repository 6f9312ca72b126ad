"""Finished classifiers, and choosing among them.

An evaluation is scored through one, and stores it, so that `predict` says the same.
"""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.distributed.agreement import failing_together
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.answers import Answers
from dinov2_win.evaluation.features import Features
from dinov2_win.evaluation.frozen_model import FeatureKind
from dinov2_win.evaluation.labeled import LabeledFeatures
from dinov2_win.evaluation.neighbors import Bank, neighbors
from dinov2_win.evaluation.probes.base import Fitted
from dinov2_win.evaluation.scores import NO_PREDICTION
from dinov2_win.system import waiting

_GUESSES = 5
_ROWS_AT_A_TIME = 1024
_ROWS_IN_A_TURN = 8192

log = logging.getLogger(__name__)


class Ranking(NamedTuple):
    """A classifier's answers."""

    classes: Tensor  # [images, 5]: the likeliest first, and NO_PREDICTION where there are no more
    probabilities: Tensor  # [images], of the likeliest

    @classmethod
    def of(cls, probabilities: Tensor, classes: Tensor | None = None) -> "Ranking":
        """Rank `probabilities` [images, n] of `classes` [images, n], or of all in order. NaN rules one out."""
        best, columns = probabilities.nan_to_num(-torch.inf).topk(min(_GUESSES, probabilities.shape[1]))
        ranked = columns if classes is None else classes.gather(1, columns)
        ranked = ranked.masked_fill(best == -torch.inf, NO_PREDICTION)
        return cls(F.pad(ranked, (0, _GUESSES - ranked.shape[1]), value=NO_PREDICTION), best[:, 0].clamp(min=0).float())

    @classmethod
    def of_logits(cls, logits: Tensor, class_subset: list[int] | None) -> "Ranking":
        """Rank `logits` [images, classes]. With `class_subset`, only those compete, and are numbered by their place."""
        return cls.of((logits[:, class_subset] if class_subset else logits).double().softmax(1))

    @classmethod
    def join(cls, parts: list["Ranking"]) -> "Ranking":
        """Put the images of all `parts` one after the other."""
        return cls(torch.cat([part.classes for part in parts]), torch.cat([part.probabilities for part in parts]))

    def as_answers(self, names: Sequence[str]) -> Answers:
        """Return the name of each image's likeliest class, and its probability."""
        labels = [names[label] if label >= 0 else "" for label in self.classes[:, 0].tolist()]
        return Answers(labels, {"probability": self.probabilities.numpy()})


def rank_in_turns(
    dist_ctx: DistContext, features: Features, rank: Callable[[Features], list[Ranking]]
) -> list[Ranking]:
    """Return what `rank` makes of all `features`, on every rank. The ranks take chunks of them in turn."""
    count = len(features.values)
    chunks = np.split(np.arange(count), range(_ROWS_IN_A_TURN, count, _ROWS_IN_A_TURN))
    with failing_together(dist_ctx):
        own = [rank(features.select(chunk)) for chunk in chunks[dist_ctx.rank :: dist_ctx.size]]
    of_ranks = dist_ctx.all_gather_object(own)
    by_chunk = [of_ranks[turn % dist_ctx.size][turn // dist_ctx.size] for turn in range(len(chunks))]
    return [Ranking.join(list(parts)) for parts in zip(*by_chunk, strict=True)]


class Classifier(ABC):
    """A head that gives each image one class."""

    @abstractmethod
    def rank(self, features: Features, device: torch.device, class_subset: list[int] | None = None) -> Ranking:
        """Classify `features`. With `class_subset`, only those classes compete."""

    def answers(self, features: Features, names: Sequence[str], device: torch.device) -> Answers:
        """Name each image's class."""
        return self.rank(features, device).as_answers(names)


@dataclass(frozen=True)
class LinearPredictor(Classifier):
    """The linear probe's best classifier, or a logistic regression. Its fields are stored under these names."""

    name: ClassVar[str] = "linear"

    weight: Tensor  # [classes, the width of the features that it sees]
    bias: Tensor
    kind: FeatureKind = FeatureKind.CLASS_TOKEN
    first_column: int = 0  # of the features that it sees

    def rank(self, features: Features, device: torch.device, class_subset: list[int] | None = None) -> Ranking:
        """Classify `features`. This runs on the CPU, whatever the `device`, so that it is the same everywhere."""
        parts = features.values.split(_ROWS_AT_A_TIME)
        return Ranking.join([Ranking.of_logits(self.logits(rows), class_subset) for rows in parts])

    def outputs(self, values: Tensor) -> Tensor:
        """Return the probability of each class."""
        return self.logits(values).float().softmax(1)

    def logits(self, values: Tensor) -> Tensor:
        """Map features [images, all columns] to [images, classes]."""
        seen = values[:, self.first_column : self.first_column + self.weight.shape[1]]
        return F.linear(seen.to(self.weight), self.weight, self.bias)


@dataclass(frozen=True)
class KnnPredictor(Classifier):
    """A query's k nearest features in the bank each vote for their own class, with exp(cosine / temperature)."""

    name: ClassVar[str] = "knn"
    kind: ClassVar[FeatureKind] = FeatureKind.CLASS_TOKEN

    bank: Tensor  # [images, D]
    labels: Tensor
    keys: Tensor  # as in `Bank`
    k: int
    temperature: float
    class_count: int = field(init=False)

    def rank(self, features: Features, device: torch.device, class_subset: list[int] | None = None) -> Ranking:
        """Classify `features`."""
        return self.vote(*self.neighbors(features, self.k, device), class_subset)

    def __post_init__(self) -> None:
        object.__setattr__(self, "class_count", int(self.labels.max()) + 1)  # An exporter cannot look into a tensor.

    def outputs(self, values: Tensor) -> Tensor:
        """Return each class's share of the vote. Unlike `rank`, this lets an image find itself in the bank."""
        cosines = F.normalize(values, dim=1) @ F.normalize(self.bank, dim=1).T
        nearest, rows = cosines.topk(min(self.k, len(self.bank)))
        is_of_class = self.labels[rows][..., None] == torch.arange(self.class_count)
        return ((nearest / self.temperature).softmax(1)[..., None] * is_of_class).sum(1)

    def neighbors(self, features: Features, k: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the similarities and the bank's rows [images, k] of the nearest features."""
        return neighbors(Bank(self.bank, self.keys), Bank(features.values, features.digests), k, device)

    def vote(self, similarities: Tensor, rows: Tensor, class_subset: list[int] | None) -> Ranking:
        """Count the votes of those neighbors. The work does not grow with the number of classes."""
        labels = self.labels[rows]
        if class_subset:
            places = torch.full((max(int(self.labels.max()), *class_subset) + 1,), NO_PREDICTION)
            places[class_subset] = torch.arange(len(class_subset))
            labels = places[labels]
        weights = (similarities / self.temperature).masked_fill(labels == NO_PREDICTION, -torch.inf).softmax(1)
        labels = labels.masked_fill(similarities == -torch.inf, NO_PREDICTION)

        # Once the labels are sorted, each run of equal ones gets a column.
        labels, order = labels.sort(dim=1, stable=True)
        columns = F.pad(labels.diff(dim=1) != 0, (1, 0)).cumsum(1)
        votes = torch.zeros_like(weights).scatter_add_(1, columns, weights.gather(1, order))
        classes = torch.full_like(labels, NO_PREDICTION).scatter_(1, columns, labels)
        return Ranking.of(votes.masked_fill(classes == NO_PREDICTION, torch.nan), classes)


Predictor = LinearPredictor | KnnPredictor


def merit(predictor: LinearPredictor, selection: LabeledFeatures) -> tuple[float, float]:
    """Return what to maximize. Small sets tie on accuracy, and then the loss decides."""
    waiting.heartbeat()
    logits = predictor.logits(selection.values)[:, selection.dataset.class_subset or slice(None)]
    accuracy = selection.outcome(Ranking.of_logits(logits, class_subset=None).classes).score
    loss = float(F.cross_entropy(logits, selection.targets))
    return accuracy, -math.inf if math.isnan(loss) else -loss


def chosen(head: LinearPredictor, details: dict[str, Any], on_val: bool) -> Fitted:
    """Return a probe's result, which says on which images its settings were chosen."""
    if not on_val:
        return Fitted(head, details | {"chosen_on": "training"})
    log.warning("The classifier was chosen on the images that it is scored on, as in the paper. That flatters it.")
    return Fitted(head, details | {"chosen_on": "validation"}, "by the classifier that does best on these very images")
