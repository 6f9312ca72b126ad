"""95% confidence intervals, in percent. They cover the luck of the draw of the images, and not that of training."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

_Z = NormalDist().inv_cdf(0.975)


class Interval(NamedTuple):
    """The range in which a true score, or a true difference of scores, plausibly lies."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.1f} to {self.high:.1f}"


def accuracy_interval(correct: np.ndarray) -> Interval:
    """Return the score interval of Wilson (1927), given whether each image was labeled correctly."""
    count = len(correct)
    share = float(np.mean(correct))
    pull = _Z**2 / count  # toward one half
    center = (share + pull / 2) / (1 + pull)
    radius = _Z * math.sqrt((share * (1 - share) + pull / 4) / count) / (1 + pull)
    return Interval(100 * max(center - radius, 0), 100 * min(center + radius, 1))


def gain_interval(correct: np.ndarray, baseline_correct: np.ndarray) -> Interval:
    """Return the interval of the difference between two accuracies on the same images (Agresti and Min, 2005).

    Only the images on which the two disagree make it uncertain. Half an image is added to each of the four outcomes,
    so that it has a width even if there are none.
    """
    count = len(correct) + 2
    won = np.count_nonzero(correct & ~baseline_correct) + 0.5
    lost = np.count_nonzero(baseline_correct & ~correct) + 0.5
    center = (won - lost) / count
    radius = _Z * math.sqrt(won + lost - (won - lost) ** 2 / count) / count
    return Interval(100 * max(center - radius, -1), 100 * min(center + radius, 1))
