"""What a run tells its user about its speed and its scores."""

import numpy as np
import pytest
import torch

from dinov2_win.evaluation.scores import Classification
from dinov2_win.parallel.timing import StepTimes
from dinov2_win.training.progress import bottleneck
from dinov2_win.training.validation.history import History


def times(data=0.0, compute=0.0, communication=0.0):
    return StepTimes(iter_time=1, data_time=data, compute_time=compute, communication_time=communication)


@pytest.mark.parametrize(
    ("verdict", "times_by_rank"),
    [
        ("loading images", [times(data=0.6, compute=0.4), times(compute=0.4, communication=0.6)]),
        ("computation, but loading", [times(data=0.2, compute=0.8)]),
        ("communication", [times(compute=0.4, communication=0.6)] * 2),
        ("a slower rank", [times(compute=1), times(compute=0.5, communication=0.5)]),
        ("computation", [times(data=0.02, compute=0.95, communication=0.03)] * 2),
    ],
)
def test_the_bottleneck_is_named(verdict, times_by_rank):
    assert bottleneck(times_by_rank, torch.device("cuda")).startswith(verdict)


def history(*measurements):
    """Return the history of measurements in which so many of 100 images were right, at such a spread."""
    history = History()
    for step, (right, spread) in enumerate(measurements):
        ranking = (np.arange(100) >= right).astype(int)[:, None]
        outcome = Classification(["a", "b"], np.arange(100), np.arange(100), np.zeros((100, 1), int), ranking)
        history.add(step, {"knn_top1": outcome.score, "eval_spread": spread}, {"knn_top1": outcome})
    return history


def test_only_a_fall_beyond_noise_is_warned_of():
    assert history((80, 0.7), (78, 0.5)).warnings(progress=0.5) == []
    assert "below its start" in history((80, 0.7), (70, 0.5)).warnings(progress=0.5)[0]


def test_collapse_is_warned_of():
    assert "collapsed" in history((80, 0.7), (80, 0.03)).warnings(progress=0.1)[0]
    assert history((80, 1e-5), (80, 1e-3)).warnings(progress=0.1) == []


@pytest.mark.parametrize(("right", "words"), [(82, "within noise"), (90, "a real gain"), (70, "a real fall")])
def test_the_verdict_says_whether_a_change_is_noise(right, words):
    headline, details = history((80, 0.7), (right, 0.7)).verdict(total_steps=1, image_size=56, best_by="knn_top1")
    assert f"from 80.00% before to {right}.00% after. That is {right - 80:+}.00 points" in headline
    assert headline.endswith(f"{words}.")
    assert "On 100 images at 56 pixels" in details
