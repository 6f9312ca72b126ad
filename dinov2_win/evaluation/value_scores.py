"""How a model did where each image gets numbers: for its tags, for a measurement, or for being an anomaly."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from dinov2_win.evaluation.intervals import Interval, accuracy_interval, weighted_bootstrap_interval
from dinov2_win.evaluation.scores import ClassScore, Outcome


@dataclass(frozen=True)
class _Values(Outcome):
    """A score that is a function of the images' weights, so that the bootstrap can draw groups."""

    lowest: ClassVar[float] = 0.0

    truth: np.ndarray  # [images, outputs]
    predicted: np.ndarray

    @abstractmethod
    def _weighted(self, weights: np.ndarray) -> np.ndarray:
        """Map the weights [draws, images] to the score of each draw, which is NaN if it has none."""

    @property
    def score(self) -> float:
        return float(self._weighted(np.ones((1, len(self.indices))))[0])

    def interval(self) -> Interval:
        return weighted_bootstrap_interval(self.groups, self._weighted, self.lowest)

    def gain_interval(self, baseline: Self) -> Interval:
        def gain(weights: np.ndarray) -> np.ndarray:
            return self._weighted(weights) - baseline._weighted(weights)

        return weighted_bootstrap_interval(self.groups, gain, self.lowest - 100, 100 - self.lowest)

    def per_class(self) -> dict[int, ClassScore]:
        return {}

    def confusion(self, shown: list[int]) -> np.ndarray:
        return np.zeros((0, 0))

    def restricted_to(self, rows: np.ndarray) -> Self:
        arrays: dict[str, Any] = {name: own[rows] for name, own in vars(self).items() if isinstance(own, np.ndarray)}
        return replace(self, **arrays)


@dataclass(frozen=True)
class _Ranked(_Values):
    """A score of how well true images are ranked above false ones."""

    def interval(self) -> Interval:
        interval = super().interval()
        if interval.low < 100:
            return interval
        # Every draw from a perfect ranking is perfect. It shows no more than as many right answers would.
        is_true = self.truth.any(1)
        rarer = min((len(np.unique(self.groups[own])) for own in (is_true, ~is_true) if own.any()), default=1)
        return accuracy_interval(np.ones(rarer, bool))

    def gain_interval(self, baseline: Self) -> Interval:
        if min(self.score, baseline.score) < 100:
            return super().gain_interval(baseline)
        doubt = 100 - self.interval().low
        return Interval(-doubt, doubt)

    def _counts_by_rank(self, column: int, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights [draws, ranks] of the true and of the false images, from the highest score down."""
        order = np.argsort(-self.predicted[:, column], kind="stable")
        starts = np.flatnonzero(np.diff(self.predicted[order, column], prepend=np.inf))  # Equal scores share a rank.
        is_true = self.truth[order, column]
        ordered = weights[:, order]
        return np.add.reduceat(ordered * is_true, starts, 1), np.add.reduceat(ordered * (1 - is_true), starts, 1)


@dataclass(frozen=True)
class Tagging(_Ranked):
    """The probability of each tag. The score is the mean average precision over the tags that occur."""

    key: ClassVar[str] = "map"
    word: ClassVar[str] = "mAP"
    measure: ClassVar[str] = "average precision"

    def per_class(self) -> dict[int, ClassScore]:
        (precisions,) = self._average_precisions(np.ones((1, len(self.indices))))
        counts = self.truth.sum(0)
        return {int(tag): ClassScore(float(precisions[tag]), int(counts[tag])) for tag in np.flatnonzero(counts)}

    def errors(self) -> np.ndarray:
        errors = np.abs(self.predicted - self.truth).max(1)
        return np.where(errors > 0.5, errors, 0)

    @property
    def f1(self) -> float:
        """The mean F1 over the tags that occur, where a tag is given above a probability of one half."""
        is_given = self.predicted > 0.5
        occurs = self.truth.any(0)
        return float(np.mean(200 * (is_given * self.truth).sum(0)[occurs] / (is_given + self.truth).sum(0)[occurs]))

    def side_score(self) -> str:
        return f"F1 {self.f1:.2f}%"

    def as_results(self) -> dict[str, Any]:
        return super().as_results() | {"f1": self.f1}

    def _weighted(self, weights: np.ndarray) -> np.ndarray:
        precisions = self._average_precisions(weights)
        with np.errstate(invalid="ignore"):
            return np.nansum(precisions, 1) / np.isfinite(precisions).sum(1)

    def _average_precisions(self, weights: np.ndarray) -> np.ndarray:
        by_tag = []
        for tag in range(self.truth.shape[1]):
            true, false = self._counts_by_rank(tag, weights)
            with np.errstate(invalid="ignore"):
                precisions = true.cumsum(1) / (true + false).cumsum(1)
                by_tag.append(100 * np.nansum(true * precisions, 1) / true.sum(1))
        return np.stack(by_tag, axis=1)


@dataclass(frozen=True)
class Regression(_Values):
    """A number for each image. The score is R², the share of the variance that is explained."""

    key: ClassVar[str] = "r2"
    word: ClassVar[str] = "Variance explained"
    unit: ClassVar[float] = 0.01
    lowest: ClassVar[float] = -1e4

    @property
    def mae(self) -> float:
        """The mean absolute error."""
        return float(self.errors().mean())

    def errors(self) -> np.ndarray:
        return np.abs(self.predicted - self.truth)[:, 0]

    def side_score(self) -> str:
        return f"which is an R² of {self.score / 100:.3f}, with a mean absolute error of {self.mae:.4g}"

    def as_results(self) -> dict[str, Any]:
        return super().as_results() | {"mae": self.mae}

    def _weighted(self, weights: np.ndarray) -> np.ndarray:
        truth = self.truth[:, 0] - self.truth.mean()
        variation = weights @ truth**2 - (weights @ truth) ** 2 / weights.sum(1)
        return 100 * (
            1 - (weights @ self.errors() ** 2) / np.where(variation > 1e-9 * (truth @ truth), variation, np.nan)
        )


@dataclass(frozen=True)
class Detection(_Ranked):
    """An anomaly score for each image. The score is the area under the ROC curve, which needs both kinds of image.

    A label is for a whole file, and most tiles or frames of a faulty one are good. So only its oddest counts.
    """

    key: ClassVar[str] = "auroc"
    word: ClassVar[str] = "AUROC"

    threshold: float
    is_oddest: np.ndarray  # of the images in its file

    def errors(self) -> np.ndarray:
        excess = self.predicted[:, 0] - self.threshold
        return np.where(self.truth[:, 0], -excess, excess).clip(min=0) * self.is_oddest

    def side_score(self) -> str:
        words = {"false_alarms": "of the good images", "detected": "of the anomalies"}
        rates = " and ".join(f"{rate:.1f}% {words[name]}" for name, rate in self._rates().items())
        by_file = "" if self.is_oddest.all() else f"by the oddest part of each of {self.is_oddest.sum():,} files, "
        return f"{by_file}with an alarm above {self.threshold:.3f}, for {rates}"

    def as_results(self) -> dict[str, Any]:
        return super().as_results() | {"threshold": self.threshold, **self._rates()}

    def _rates(self) -> dict[str, float]:
        is_anomaly = self.truth[:, 0].astype(bool)
        kinds = {"detected": is_anomaly & self.is_oddest, "false_alarms": ~is_anomaly & self.is_oddest}
        is_alarm = self.predicted[:, 0] > self.threshold
        return {name: float(100 * is_alarm[own].mean()) for name, own in kinds.items() if own.any()}

    def _weighted(self, weights: np.ndarray) -> np.ndarray:
        true, false = self._counts_by_rank(0, weights * self.is_oddest)
        with np.errstate(invalid="ignore"):  # A tie counts as half a right pair.
            return 100 * (false * (true.cumsum(1) - true / 2)).sum(1) / (true.sum(1) * false.sum(1))
