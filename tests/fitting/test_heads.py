"""The heads of `fit` and their scores are scikit-learn's."""

import numpy as np
import pytest
import torch
from sklearn import linear_model, metrics

from dinov2_win.evaluation.fitting.linear import Examples, LinearModel, choose_regularization
from dinov2_win.evaluation.fitting.objectives import Number, OneClass, Tags
from dinov2_win.evaluation.value_scores import Detection, Regression, Tagging


def outcome(kind, truth, predicted, *others):
    rows = np.arange(len(truth))
    return kind(list("abc")[: truth.shape[1]], rows, rows, truth.astype(float), predicted, *others)


@pytest.mark.parametrize("seed", range(3))
def test_each_score_is_scikit_learns_also_with_ties(seed):
    rng = np.random.default_rng(seed)
    truth = rng.random((80, 3)) < [0.1, 0.4, 0.8]
    predicted = (0.3 * truth + 0.7 * rng.random(truth.shape)).round(1)

    tagging = outcome(Tagging, truth, predicted)
    assert tagging.score == pytest.approx(100 * metrics.average_precision_score(truth, predicted))
    assert tagging.f1 == pytest.approx(100 * metrics.f1_score(truth, predicted > 0.5, average="macro"))
    detection = outcome(Detection, truth[:, 1:2], predicted[:, 1:2], 0.5, np.ones(len(truth), bool))
    assert detection.score == pytest.approx(100 * metrics.roc_auc_score(truth[:, 1], predicted[:, 1]))
    regression = outcome(Regression, predicted[:, :1] + truth[:, :1], predicted[:, :1])
    assert regression.score == pytest.approx(100 * metrics.r2_score(regression.truth, regression.predicted))
    assert regression.mae == pytest.approx(metrics.mean_absolute_error(regression.truth, regression.predicted))
    for own in (tagging, detection, regression):
        assert own.interval().low < own.score < own.interval().high


def test_a_perfect_ranking_of_few_images_has_a_wide_interval():
    truth = np.array([[0], [0], [0], [1], [1]])
    assert outcome(Detection, truth, truth + 0.0, 0.5, np.ones(len(truth), bool)).interval().low < 50


@pytest.mark.parametrize("width", [6, 120, 200])
def test_each_linear_head_is_scikit_learns(width):
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(90, width, generator=generator).double() * torch.linspace(1, 6, width) + 3
    noisy = features[:, :3] - 3 + torch.randn(90, 3, generator=generator)
    logistic = linear_model.LogisticRegression(C=0.1, tol=1e-10, max_iter=1000)
    cases = [
        (OneClass("abc"), noisy.argmax(1), logistic),
        (Tags("a"), (noisy[:, :1] > 0).double(), logistic),
        (Number(0, 1), noisy[:, :1], linear_model.Ridge(alpha=10)),
    ]
    for objective, targets, reference in cases:
        weight, _ = LinearModel(features, targets, objective).fit(0.1)
        expected = reference.fit(features.numpy(), targets.flatten().numpy()).coef_
        np.testing.assert_allclose(weight, np.atleast_2d(expected), atol=1e-4)


def test_copies_of_an_image_do_not_talk_the_head_into_memorizing():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(40, 60, generator=generator).repeat_interleave(5, 0)
    labels = torch.randint(2, (40,), generator=generator).repeat_interleave(5)

    def chosen(groups):
        return choose_regularization(Examples(features, labels, labels.numpy(), groups), OneClass("ab")).C.item()

    assert chosen(np.arange(200) // 5) < 0.1 < chosen(np.arange(200))
