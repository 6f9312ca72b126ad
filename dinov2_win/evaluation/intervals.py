"""95% confidence intervals, in percent. They cover the luck of the draw of the images, and not that of training."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000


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
    radius = _Z * math.sqrt(np.sum(shares * (1 - shares) / counts)) / len(counts)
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
    variances = ((won + lost + 2 * added) / counts - gains**2) / counts
    return _in_percent(gains.mean(), _Z * math.sqrt(variances.sum()) / len(counts), lowest=-1)


def bootstrap_interval(rows: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]) -> Interval:
    """Return the percentile interval of a `statistic` of sums, for `rows` [images, ...] drawn with replacement.

    The statistic maps sums [resamples, ...] to percentages [resamples]. The draws are seeded.
    """
    rng = np.random.default_rng(0)
    flat = rows.reshape(len(rows), -1).astype(float)
    sums = np.stack(
        [np.bincount(rng.integers(len(rows), size=len(rows)), minlength=len(rows)) @ flat for _ in range(_RESAMPLES)]
    )
    low, high = np.percentile(statistic(sums.reshape(_RESAMPLES, *rows.shape[1:])), [2.5, 97.5])
    return Interval(float(low), float(high))


def _tally(classes: np.ndarray, *events: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the number of images in each class that has any, and how many of those each event is true for."""
    _, members, counts = np.unique(classes, return_inverse=True, return_counts=True)
    return counts, [np.bincount(members, weights=event) for event in events]


def _in_percent(center: float, radius: float, lowest: float) -> Interval:
    return Interval(100 * float(max(center - radius, lowest)), 100 * float(min(center + radius, 1)))
