"""95% confidence intervals, in percent. They cover the luck of the draw of the images, and not that of training."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000
_FEWEST_TO_RESAMPLE = 5


class Interval(NamedTuple):
    """The range in which a true score, or a true difference of scores, plausibly lies."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.1f} to {self.high:.1f}"


def accuracy_interval(correct: np.ndarray, classes: np.ndarray | None = None) -> Interval:
    """Return the interval of an accuracy, given whether each image was labeled correctly.

    With each image's class, it is that of the classes' mean accuracy (Price and Bonett, 2004).
    """
    if classes is None:
        return wilson_interval(int(correct.sum()), len(correct))
    counts, (hits,) = _tally(classes, correct)
    added = 2 / len(counts)  # right and wrong images, so that a perfect class still has a variance
    counts = counts + 2 * added
    shares = (hits + added) / counts
    variance = max(np.sum(shares * (1 - shares) / counts), _unbiased_variance(correct.astype(float), classes, counts))
    radius = _Z * math.sqrt(variance) / len(counts)
    return _in_percent(shares.mean(), radius, lowest=0)


def wilson_interval(hits: int, count: int) -> Interval:
    """Return the score interval of Wilson (1927), for `hits` out of `count`."""
    share = hits / count
    pull = _Z**2 / count  # toward one half
    radius = _Z * math.sqrt((share * (1 - share) + pull / 4) / count) / (1 + pull)
    return _in_percent((share + pull / 2) / (1 + pull), radius, lowest=0)


def gain_interval(correct: np.ndarray, baseline_correct: np.ndarray, classes: np.ndarray | None = None) -> Interval:
    """Return the interval of the difference between two accuracies on the same images (Agresti and Min, 2005).

    Only the images on which the two disagree make it uncertain. Half an image is added to each of the four outcomes,
    so that it has a width even if there are none. With `classes`, the accuracies are means over those.
    """
    classes = np.zeros(len(correct), int) if classes is None else classes
    counts, (won, lost) = _tally(classes, correct & ~baseline_correct, baseline_correct & ~correct)
    added = 0.5 / len(counts)
    counts = counts + 4 * added
    gains = (won - lost) / counts
    variance = np.sum(((won + lost + 2 * added) / counts - gains**2) / counts)
    variance = max(variance, _unbiased_variance(correct.astype(float) - baseline_correct, classes, counts))
    return _in_percent(gains.mean(), _Z * math.sqrt(variance) / len(counts), lowest=-1)


def bootstrap_interval(rows: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray], lowest: float) -> Interval:
    """Return the percentile interval of a `statistic` of sums, for `rows` [images, ...] drawn with replacement.

    The statistic maps sums [resamples, ...] to percentages [resamples], from `lowest` to 100. The draws are seeded.
    Resamples vary less than samples do, so the interval is widened as Student's is. Very few images rule nothing out.
    """
    count = len(rows)
    if count < _FEWEST_TO_RESAMPLE:
        return Interval(lowest, 100.0)
    rng = np.random.default_rng(0)
    flat = rows.reshape(count, -1).astype(float)
    sums = np.stack([np.bincount(rng.integers(count, size=count), minlength=count) @ flat for _ in range(_RESAMPLES)])
    ends = np.percentile(statistic(sums.reshape(_RESAMPLES, *rows.shape[1:])), [2.5, 97.5])

    estimate = statistic(rows.sum(0, keepdims=True))
    widening = _student_quantile(count - 1) / _Z * math.sqrt(count / (count - 1))
    return Interval(*(estimate + widening * (ends - estimate)).clip(lowest, 100).tolist())


def _student_quantile(freedom: int) -> float:
    """Return the 97.5% quantile of Student's t, by its expansion in 1 / freedom. From 4 on, that is within 1%."""
    return _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)


def _unbiased_variance(values: np.ndarray, classes: np.ndarray, padded_counts: np.ndarray) -> float:
    """Return the variance of the sum of the classes' means, each of which is taken over its `padded_counts`.

    If classes are tiny, the formulas with added images fall short of it.
    A class with one image shows no variance of its own, and gets that of all images.
    """
    counts, (sums, squares) = _tally(classes, values, values**2)
    within = (squares - sums**2 / counts) / np.maximum(counts - 1, 1)
    return float(np.sum(np.where(counts > 1, within, values.var()) * counts / padded_counts**2))


def _tally(classes: np.ndarray, *events: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the number of images in each class that has any, and the sum over those of each of `events`."""
    _, members, counts = np.unique(classes, return_inverse=True, return_counts=True)
    return counts, [np.bincount(members, weights=event) for event in events]


def _in_percent(center: float, radius: float, lowest: float) -> Interval:
    return Interval(100 * float(max(center - radius, lowest)), 100 * float(min(center + radius, 1)))
