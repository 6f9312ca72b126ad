"""How a model did on each image. Scores, their intervals, and comparisons of two models all follow from this."""

import base64
import io
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from dinov2_win.evaluation.intervals import Interval, accuracy_interval, bootstrap_interval, gain_interval
from dinov2_win.system.text import counted

NO_PREDICTION = -2  # It fills a ranking that has too few classes. No label has this value, not even UNLABELED.
_UNEVEN_FROM = 1.5  # times as many images in the largest class as in the smallest


class ClassScore(NamedTuple):
    """The score of one class."""

    score: float
    images: int


@dataclass(frozen=True)
class Outcome(ABC):
    """Results for some images of a dataset. All scores are in percent."""

    key: ClassVar[str]  # of the score in results.json
    word: ClassVar[str]  # for it in a sentence
    unit: ClassVar[float] = 1.0  # of a percent, in results.json
    measure: ClassVar[str] = "accuracy"  # of a single class
    counted: ClassVar[str] = "images"  # by the confusion matrix

    classes: list[str]
    indices: np.ndarray  # [images]: each one's index in the dataset
    groups: np.ndarray  # [images]: those with the same number count once in an interval

    @property
    @abstractmethod
    def score(self) -> float:
        """The one number that sums it up."""

    @abstractmethod
    def interval(self) -> Interval:
        """Return the 95% interval of the score."""

    @abstractmethod
    def gain_interval(self, baseline: Self) -> Interval:
        """Return the paired 95% interval of the gain over a `baseline` on the same images."""

    @abstractmethod
    def per_class(self) -> dict[int, ClassScore]:
        """Return the score of each class that occurs, by its number."""

    @abstractmethod
    def confusion(self, shown: list[int]) -> np.ndarray:
        """Return, for each of the classes `shown`, the share of it that was taken for each of them."""

    @abstractmethod
    def restricted_to(self, rows: np.ndarray) -> Self:
        """Return the outcome of some of the images."""

    @abstractmethod
    def errors(self) -> np.ndarray:
        """Return how wrong the model is on each image, which is 0 where it is right."""

    @property
    def has_score(self) -> bool:
        """Whether these images allow one. Some scores need images of two kinds."""
        return not math.isnan(self.score)

    def summary(self) -> dict[str, Any]:
        """Return the score and its interval, as results.json has them."""
        if not self.has_score:
            return {self.key: None, "interval": None}
        return {self.key: self.unit * self.score, "interval": [self.unit * own for own in self.interval()]}

    def balanced(self) -> "Outcome | None":
        """Return this with every class counting alike, if that is another score."""
        return None

    def side_score(self) -> str:
        """Return any second score that belongs in a headline."""
        return ""

    @property
    def group_count(self) -> int:
        """The number of independent groups among the images."""
        return len(np.unique(self.groups))

    def as_results(self) -> dict[str, Any]:
        """Return the entries of results.json."""
        return {
            **self.summary(),
            "images": len(self.indices),
            "groups": self.group_count,
            "per_class": {self.classes[label]: own.score for label, own in self.per_class().items()},
        }

    def pack(self) -> str:
        """Return this as text, for a checkpoint."""
        content = io.BytesIO()
        np.savez_compressed(content, **vars(self))
        return base64.b64encode(content.getvalue()).decode()

    @classmethod
    def unpack(cls, text: str) -> Self:
        """Undo `pack`."""
        with np.load(io.BytesIO(base64.b64decode(text))) as arrays:
            return cls(**{name: x.tolist() if x.dtype.kind == "U" else x for name, x in arrays.items()})


@dataclass(frozen=True)
class Classification(Outcome):
    """The classes that a classifier has ranked first for each image."""

    key: ClassVar[str] = "top1"
    word: ClassVar[str] = "Top-1"

    labels: np.ndarray  # [images, right answers]
    ranking: np.ndarray  # [images, up to 5], the likeliest first
    metric: str = "mean_accuracy"

    @property
    def score(self) -> float:
        return self._mean(self._correct(1), self._strata)

    def interval(self) -> Interval:
        return accuracy_interval(self._correct(1), self._strata, self.groups)

    def gain_interval(self, baseline: Self) -> Interval:
        return gain_interval(self._correct(1), baseline._correct(1), self._strata, self.groups)

    def per_class(self) -> dict[int, ClassScore]:
        counts = np.bincount(self.labels[:, 0])
        hits = np.bincount(self.labels[:, 0], weights=self._correct(1))
        return {
            int(own): ClassScore(float(100 * hits[own] / counts[own]), int(counts[own]))
            for own in np.flatnonzero(counts)
        }

    def confusion(self, shown: list[int]) -> np.ndarray:
        is_true = self.labels[:, :1] == shown  # [images, shown]
        is_predicted = self.ranking[:, :1] == shown
        return is_true.T.astype(float) @ is_predicted / is_true.sum(0)[:, None].clip(min=1)

    def restricted_to(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            indices=self.indices[rows],
            groups=self.groups[rows],
            labels=self.labels[rows],
            ranking=self.ranking[rows],
        )

    def errors(self) -> np.ndarray:
        is_right = (self.ranking[:, :, None] == self.labels[:, None, :]).any(2)  # [images, guesses]
        return np.where(is_right.any(1), is_right.argmax(1), is_right.shape[1]).astype(float)

    def side_score(self) -> str:
        if not self.has_top5:
            return ""
        correct = self._correct(5)
        return (
            f"top-5 {self._mean(correct, self._strata):.2f}% ({accuracy_interval(correct, self._strata, self.groups)})"
        )

    def balanced(self) -> "Classification | None":
        counts = [own.images for own in self.per_class().values()]
        if self._strata is not None or max(counts) < _UNEVEN_FROM * min(counts):
            return None
        return replace(self, metric="mean_per_class_accuracy")

    def accuracies(self) -> dict[str, Any]:
        """Return the entries that every score in results.json has."""
        return {
            "top1": self.score,
            "top5": self._mean(self._correct(5), self._strata) if self.has_top5 else None,
            "interval": list(self.interval()),
        }

    def as_results(self) -> dict[str, Any]:
        classes = self.labels[:, 0]
        correct = self._correct(1)
        intervals = {
            self.classes[label]: list(accuracy_interval(correct[classes == label], None, self.groups[classes == label]))
            for label in self.per_class()
        }
        top5_interval = list(accuracy_interval(self._correct(5), self._strata, self.groups)) if self.has_top5 else None
        return (self.accuracies() | {"metric": self.metric} | super().as_results()) | {
            "top5_interval": top5_interval,
            "per_class_intervals": intervals,
            "balanced_accuracy": self._mean(correct, classes),
            "balanced_interval": list(accuracy_interval(correct, classes, self.groups)),
        }

    @property
    def has_top5(self) -> bool:
        """Whether there are enough classes for five guesses to mean anything."""
        return len(self.classes) > 5

    @property
    def _strata(self) -> np.ndarray | None:
        """Return each image's class, if every class is to count alike, however many images it has."""
        return self.labels[:, 0] if "per_class" in self.metric else None

    def _correct(self, guesses: int) -> np.ndarray:
        return (self.ranking[:, :guesses, None] == self.labels[:, None, :]).any(axis=(1, 2))

    @staticmethod
    def _mean(correct: np.ndarray, strata: np.ndarray | None) -> float:
        if strata is None:
            return float(np.where(correct, 100.0, 0.0).mean())
        counts = np.bincount(strata)
        return float((100 * np.bincount(strata, weights=correct)[counts > 0] / counts[counts > 0]).mean())


@dataclass(frozen=True)
class Segmentation(Outcome):
    """Counts of the labeled pixels of each image. IoU = TP / (TP + FP + FN), with the counts of all images pooled."""

    key: ClassVar[str] = "miou"
    word: ClassVar[str] = "mIoU"
    measure: ClassVar[str] = "IoU"
    counted: ClassVar[str] = "pixels"

    counts: np.ndarray  # [images, 3, classes]: the pixels that are rightly taken for, are taken for, and are each class
    pixels: np.ndarray  # [true class, predicted class], over all images

    @property
    def score(self) -> float:
        return float(_mean_iou(self.counts.sum(0)))

    def interval(self) -> Interval:
        return bootstrap_interval(self.counts, self.groups, _mean_iou, lowest=0.0)

    def gain_interval(self, baseline: Self) -> Interval:
        pairs = np.stack([self.counts, baseline.counts], axis=1)
        return bootstrap_interval(
            pairs, self.groups, lambda sums: _mean_iou(sums[:, 0]) - _mean_iou(sums[:, 1]), lowest=-100.0
        )

    def per_class(self) -> dict[int, ClassScore]:
        ious = _iou(self.counts.sum(0))
        images = np.count_nonzero(self.counts[:, 2], axis=0)
        return {int(own): ClassScore(float(ious[own]), int(images[own])) for own in np.flatnonzero(~np.isnan(ious))}

    def confusion(self, shown: list[int]) -> np.ndarray:
        return (self.pixels / self.pixels.sum(1, keepdims=True).clip(min=1))[np.ix_(shown, shown)]

    def restricted_to(self, rows: np.ndarray) -> Self:
        return replace(self, indices=self.indices[rows], groups=self.groups[rows], counts=self.counts[rows])

    def errors(self) -> np.ndarray:
        return np.where(self.counts[:, 2].any(1), 100 - _mean_iou(self.counts), 0)

    def as_results(self) -> dict[str, Any]:
        return super().as_results() | {"pixel_accuracy": float(100 * self.pixels.trace() / max(self.pixels.sum(), 1))}


def _iou(counts: np.ndarray) -> np.ndarray:
    """Map counts [..., 3, classes] to each class's IoU, which is NaN if it is neither there nor predicted."""
    hits, predicted, true = np.moveaxis(counts, -2, 0)
    with np.errstate(invalid="ignore"):
        return 100 * hits / (predicted + true - hits)


def _mean_iou(counts: np.ndarray) -> np.ndarray:
    ious = _iou(counts)
    return np.nansum(ious, axis=-1) / np.count_nonzero(~np.isnan(ious), axis=-1).clip(min=1)


class Gain(NamedTuple):
    """By how many points one model beats another on the same images."""

    points: float
    interval: Interval

    @classmethod
    def of(cls, outcome: Outcome, baseline: Outcome) -> "Gain":
        """Compare the two on the images that both could read."""
        _, rows, baseline_rows = np.intersect1d(outcome.indices, baseline.indices, return_indices=True)
        outcome = outcome.restricted_to(rows)
        baseline = baseline.restricted_to(baseline_rows)
        return cls(outcome.score - baseline.score, outcome.gain_interval(baseline))

    @property
    def is_within_noise(self) -> bool:
        """Return whether there may be no true difference."""
        return self.interval.low <= 0 <= self.interval.high

    def as_results(self, outcome: Outcome) -> dict[str, Any]:
        """Return the entries of results.json, for a gain in the score of `outcome`."""
        interval = [outcome.unit * own for own in self.interval]
        return {outcome.key: outcome.unit * self.points, "interval": interval, "within_noise": self.is_within_noise}

    def __str__(self) -> str:
        figures = f"{self.points:+.2f} points (95% interval {self.interval.low:+.1f} to {self.interval.high:+.1f})"
        if self.is_within_noise:
            return f"{figures}: within noise"
        return f"{figures}: a real {'gain' if self.points > 0 else 'fall'}"


def describe(outcome: Outcome, image_size: int) -> str:
    """Return a score with all that is needed to judge it."""
    return f"{outcome.score:.2f}% (95% interval {outcome.interval()}; {describe_sample(outcome, image_size)})"


def describe_sample(outcome: Outcome, image_size: int) -> str:
    """Say what a score was taken on."""
    groups = f" in {counted(outcome.group_count, 'group')}," if outcome.group_count < len(outcome.indices) else ""
    return f"{len(outcome.indices):,} images{groups} at {image_size} pixels"


def describe_balance(outcome: Outcome, baseline: Outcome | None = None) -> str:
    """Return a sentence on the balanced accuracy if the classes are uneven, and otherwise nothing."""
    balanced = outcome.balanced()
    if balanced is None:
        return ""
    sentence = f"The classes are uneven, and the balanced accuracy is {balanced.score:.2f}% ({balanced.interval()})"
    earlier = baseline.balanced() if baseline else None
    if earlier is None:
        return f"{sentence}."
    return f"{sentence}, against {earlier.score:.2f}%. That is {Gain.of(balanced, earlier)}."
