"""95% confidence intervals, in percent. They cover the luck of the draw of the groups, and not that of training.

The images of one group, such as a patient's or a scene's, are right or wrong together. So they count as one draw.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads `stats` when it is first used

_Z = statistics.NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000
_FEWEST_GROUPS = 5  # Fewer rule nothing out.


class Interval(NamedTuple):
    """The range in which a true score, or a true difference of scores, plausibly lies."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.1f} to {self.high:.1f}"


def accuracy_interval(
    correct: np.ndarray, classes: np.ndarray | None = None, groups: np.ndarray | None = None
) -> Interval:
    """Return the interval of an accuracy, given whether each image was labeled correctly: that of Wilson (1927).

    With each image's class, it is that of the classes' mean accuracy (Price and Bonett, 2004). With `groups` of
    several images, it is that of Korn and Graubard (1998).
    """
    if groups is not None and _has_repeats(groups):
        return _interval_of_groups(_Clustered.of(correct.astype(float), classes, groups), len(correct))
    if classes is None:
        low, high = scipy.stats.binomtest(int(correct.sum()), len(correct)).proportion_ci(method="wilson")
        return Interval(100 * float(low), 100 * float(high))
    counts, (hits,) = _tally(classes, correct)
    added = 2 / len(counts)  # right and wrong images, so that a perfect class still has a variance
    counts = counts + 2 * added
    shares = (hits + added) / counts
    variance = max(np.sum(shares * (1 - shares) / counts), _unbiased_variance(correct.astype(float), classes, counts))
    return _in_percent(shares.mean(), _Z * math.sqrt(variance) / len(counts), lowest=0)


def gain_interval(
    correct: np.ndarray,
    baseline_correct: np.ndarray,
    classes: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> Interval:
    """Return the interval of the difference between two accuracies on the same images (Agresti and Min, 2005).

    Only the images on which the two disagree make it uncertain. Half an image is added to each of the four outcomes,
    so that it has a width even if there are none. With `classes`, the accuracies are means over those. With `groups`,
    it is at least as wide as Student's interval over those.
    """
    differences = correct.astype(float) - baseline_correct
    strata = np.zeros(len(correct), int) if classes is None else classes
    counts, (won, lost) = _tally(strata, differences > 0, differences < 0)
    added = 0.5 / len(counts)
    counts = counts + 4 * added
    gains = (won - lost) / counts
    variance = np.sum(((won + lost + 2 * added) / counts - gains**2) / counts)
    variance = max(variance, _unbiased_variance(differences, strata, counts)) / len(counts) ** 2
    if groups is None or not _has_repeats(groups):
        return _in_percent(gains.mean(), _Z * math.sqrt(variance), lowest=-1)

    clustered = _Clustered.of(differences, classes, groups)
    if clustered.groups < _FEWEST_GROUPS:
        return Interval(-100.0, 100.0)
    return _in_percent(clustered.mean, clustered.quantile * math.sqrt(max(variance, clustered.variance)), lowest=-1)


def bootstrap_interval(
    rows: np.ndarray, groups: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray], lowest: float
) -> Interval:
    """Return the percentile interval of a `statistic` of the sum of `rows` [images, ...], by drawing whole groups.

    The statistic maps sums [resamples, ...] to percentages [resamples], from `lowest` to 100.
    """
    distinct, members = np.unique(groups, return_inverse=True)
    sums = np.zeros((len(distinct), rows[0].size))
    np.add.at(sums, members, rows.reshape(len(rows), -1))
    return weighted_bootstrap_interval(
        distinct, lambda drawn: statistic((drawn @ sums).reshape(-1, *rows.shape[1:])), lowest
    )


def weighted_bootstrap_interval(
    groups: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray], lowest: float, highest: float = 100.0
) -> Interval:
    """Return the percentile interval of a `statistic` of how often each image is drawn, as [resamples, images].

    The draws are seeded. Resamples vary less than samples do, so the interval is widened as Student's is. A resample
    without a score, such as one without any anomaly, counts as the sample itself.
    """
    _, members = np.unique(groups, return_inverse=True)
    count = members.max() + 1
    estimate = statistic(np.ones((1, len(groups))))[0]
    if count < _FEWEST_GROUPS or np.isnan(estimate):
        return Interval(lowest, highest)

    def of_draws(draws: np.ndarray, axis: int = -1) -> np.ndarray:
        times_drawn = np.array([np.bincount(own, minlength=count) for own in np.atleast_2d(draws)], float)
        return np.nan_to_num(statistic(times_drawn[:, members]), nan=estimate).reshape(draws.shape[:-1])

    every_group = np.arange(count)
    rng = np.random.default_rng(0)
    result = scipy.stats.bootstrap(
        (every_group,), of_draws, n_resamples=_RESAMPLES, batch=100, method="percentile", rng=rng
    )
    widening = scipy.stats.t.ppf(0.975, count - 1) / _Z * math.sqrt(count / (count - 1))
    return Interval(
        *(estimate + widening * (np.array(result.confidence_interval) - estimate)).clip(lowest, highest).tolist()
    )


def interval_over_seeds(means: Sequence[float], intervals: Sequence[Interval]) -> Interval:
    """Return the interval of the mean of several runs' scores on the same images, of which each has its own.

    The images' luck is the same for all, so it does not average out. That of training does, by Student's t.
    """
    of_images = statistics.fmean(high - low for low, high in intervals) / 2
    of_seeds = scipy.stats.t.ppf(0.975, len(means) - 1) * statistics.stdev(means) / math.sqrt(len(means))
    radius = math.hypot(of_images, of_seeds)
    return Interval(statistics.fmean(means) - radius, statistics.fmean(means) + radius)


class _Clustered(NamedTuple):
    """A mean over images, with the variance that the differences between its groups show."""

    mean: float
    variance: float
    groups: int
    effective_groups: float  # as many equal ones would tell as much (Kish, 1965)

    @classmethod
    def of(cls, values: np.ndarray, classes: np.ndarray | None, groups: np.ndarray) -> "_Clustered":
        weights = np.ones(len(values)) if classes is None else 1 / np.bincount(classes)[classes]
        weights /= weights.sum()
        mean = float(weights @ values)
        _, (shares, deviations) = _tally(groups, weights, weights * (values - mean))
        # A large group draws the mean toward itself, which hides a part of its deviation.
        variance = np.sum(deviations**2 / np.maximum(1 - shares, 1e-9))
        return cls(mean, float(variance), len(shares), float(1 / np.sum(shares**2)))

    @property
    def quantile(self) -> float:
        return float(scipy.stats.t.ppf(0.975, max(self.effective_groups - 1, 1)))


def _interval_of_groups(accuracy: _Clustered, images: int) -> Interval:
    """Return Clopper and Pearson's interval for as many independent images as would vary that much."""
    share = min(max(accuracy.mean, 0.0), 1.0)
    count = accuracy.effective_groups
    if accuracy.groups >= _FEWEST_GROUPS and accuracy.variance > 1e-12:
        count = max(min(share * (1 - share) / accuracy.variance, images) * (_Z / accuracy.quantile) ** 2, 1)
    hits = share * count
    low = scipy.stats.beta.ppf(0.025, hits, count - hits + 1) if share > 1e-9 else 0
    high = scipy.stats.beta.ppf(0.975, hits + 1, count - hits) if share < 1 - 1e-9 else 1
    return Interval(100 * float(low), 100 * float(high))


def _has_repeats(groups: np.ndarray) -> bool:
    return len(np.unique(groups)) < len(groups)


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
