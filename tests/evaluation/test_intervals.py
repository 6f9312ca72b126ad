"""Intervals agree with SciPy's, and cover the truth about 95% of the time."""

import numpy as np
import pytest
from scipy import stats

from dinov2_win.evaluation import intervals
from dinov2_win.evaluation.intervals import accuracy_interval, gain_interval
from dinov2_win.evaluation.scores import Gain, Segmentation


def coverage(truth, interval_of, trials=2000):
    rng = np.random.default_rng(0)
    return np.mean([low <= truth <= high for low, high in (interval_of(rng) for _ in range(trials))])


def paired_results(rng, count, both=0.7, only_first=0.12, only_second=0.07):
    outcome = rng.choice(4, count, p=[both, only_first, only_second, 1 - both - only_first - only_second])
    return outcome <= 1, (outcome == 0) | (outcome == 2)


def pixel_counts(rng, images, skill=0.8):
    """Return [images, 3, 2] for two classes, in images of unlike content and difficulty."""
    true = rng.integers(100, 1000, (images, 2))
    hits = rng.binomial(true, rng.beta(10 * skill, 10 * (1 - skill), (images, 1)))
    return np.stack([hits, hits + (true - hits)[:, ::-1], true], axis=1)


def segmentation(counts):
    return Segmentation(["a", "b"], np.arange(len(counts)), np.arange(len(counts)), counts, np.zeros((2, 2)))


@pytest.mark.parametrize(("hits", "count"), [(0, 7), (231, 300), (50, 50), (1790, 2000)])
def test_an_accuracys_interval_is_scipys_wilson_interval(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert accuracy_interval(np.arange(count) < hits) == pytest.approx(100 * np.array(expected), abs=1e-9)


def test_a_gains_interval_agrees_with_scipys_paired_t_test():
    first, second = paired_results(np.random.default_rng(0), 1000)
    expected = stats.ttest_rel(first.astype(float), second.astype(float)).confidence_interval()
    assert gain_interval(first, second) == pytest.approx(100 * np.array(expected), abs=0.05)
    low, high = gain_interval(first, first)
    assert low < 0 < high


def test_the_mious_interval_agrees_with_scipys_bootstrap():
    counts = pixel_counts(np.random.default_rng(0), 60)
    expected = stats.bootstrap(
        (np.arange(60),), lambda rows: segmentation(counts[rows]).score, method="percentile", n_resamples=4000, rng=0
    )
    assert segmentation(counts).interval() == pytest.approx(tuple(expected.confidence_interval), abs=0.4)


@pytest.mark.parametrize("count", [60, 300])
def test_intervals_of_accuracies_cover_the_truth(count):
    classes = np.repeat([0, 1, 2], [count * 2 // 3, count // 4, count // 12])
    skills = np.array([0.9, 0.7, 0.5])
    coverages = [
        coverage(83, lambda rng: accuracy_interval(rng.random(count) < 0.83)),
        coverage(5, lambda rng: gain_interval(*paired_results(rng, count))),
        coverage(70, lambda rng: accuracy_interval(rng.random(count) < skills[classes], classes)),
        coverage(5, lambda rng: gain_interval(*paired_results(rng, count), classes)),
    ]
    assert min(coverages) >= 0.93
    assert max(coverages) <= (0.97 if count > 100 else 0.98)  # With five images in a class, they err on the wide side.


def test_intervals_of_the_miou_cover_the_truth(monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 200)
    rng = np.random.default_rng(1)
    good, poor = (segmentation(pixel_counts(rng, 200_000, skill)).score for skill in (0.8, 0.7))

    def gain(rng):
        return Gain.of(*(segmentation(pixel_counts(rng, 80, skill)) for skill in (0.8, 0.7))).interval

    assert coverage(good, lambda rng: segmentation(pixel_counts(rng, 80)).interval(), 300) == pytest.approx(
        0.95, abs=0.035
    )
    assert coverage(good - poor, gain, 300) == pytest.approx(0.95, abs=0.035)


@pytest.mark.parametrize("images_in_a_class", [1, 2, 5])
def test_many_tiny_classes_are_covered_too(images_in_a_class):
    classes = np.repeat(np.arange(100), images_in_a_class)
    count = len(classes)
    assert coverage(70, lambda rng: accuracy_interval(rng.random(count) < 0.7, classes), 500) >= 0.92
    assert coverage(5, lambda rng: gain_interval(*paired_results(rng, count), classes), 500) >= 0.92


@pytest.mark.parametrize("images", [1, 4, 8])
def test_with_few_masks_noise_is_seldom_called_real(images, monkeypatch):
    monkeypatch.setattr(intervals, "_RESAMPLES", 200)
    assert (
        coverage(0, lambda rng: Gain.of(*(segmentation(pixel_counts(rng, images)) for _ in "ab")).interval, 200) >= 0.92
    )


@pytest.mark.parametrize("sizes", [[30] * 20, [5] * 60, [1, 2, 3, 4, 20] * 10], ids=["scans", "subjects", "uneven"])
def test_with_groups_about_one_verdict_in_twenty_calls_noise_real(sizes):
    groups = np.repeat(np.arange(len(sizes)), sizes)

    def correct(rng):
        """A model is mostly right or mostly wrong on a whole group."""
        return rng.random(len(groups)) < rng.beta(0.3, 0.3, len(sizes))[groups]

    assert 0.93 <= coverage(0, lambda rng: gain_interval(correct(rng), correct(rng), groups=groups), 1000) <= 0.975
    assert 0.93 <= coverage(50, lambda rng: accuracy_interval(correct(rng), groups=groups), 1000) <= 0.99
    assert coverage(0, lambda rng: gain_interval(correct(rng), correct(rng)), 200) < 0.8
