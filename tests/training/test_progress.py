"""What a run tells its user about its speed and its scores."""

import pytest
import torch

from dinov2_win.training.eval_history import History
from dinov2_win.training.progress import bottleneck
from dinov2_win.training.timing import StepTimes


def times(data=0.0, compute=0.0, communication=0.0):
    return StepTimes(iter_time=1, data_time=data, compute_time=compute, communication_time=communication)


@pytest.mark.parametrize(
    ("verdict", "times_by_rank"),
    [
        ("loading images", [times(data=0.5, compute=0.5), times(compute=0.5, communication=0.5)]),
        ("communication", [times(compute=0.6, communication=0.4)] * 2),
        ("a slower rank", [times(compute=1), times(compute=0.5, communication=0.5)]),
        ("computation", [times(data=0.02, compute=0.95, communication=0.03)] * 2),
    ],
)
def test_the_bottleneck_is_named(verdict, times_by_rank):
    assert bottleneck(times_by_rank, torch.device("cuda")).startswith(verdict)


def warnings(first, latest, progress):
    return History(first=first, latest=latest).warnings(progress)


def test_falling_scores_and_collapse_are_warned_of():
    start = {"knn_top1": 80, "eval_spread": 0.7}
    assert warnings(start, {"knn_top1": 81, "eval_spread": 0.5}, progress=0.5) == []
    assert "below its start" in warnings(start, {"knn_top1": 79, "eval_spread": 0.5}, progress=0.5)[0]
    assert "collapsed" in warnings(start, {"knn_top1": 80, "eval_spread": 0.03}, progress=0.1)[0]
    assert warnings({"eval_spread": 1e-5}, {"eval_spread": 1e-3}, progress=0.1) == []
