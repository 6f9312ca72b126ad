"""The classifiers, the metrics and the central crop, each against an independent implementation or a worked example."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import picture
from sklearn import linear_model
from sklearn.neighbors import KNeighborsClassifier
from torchvision import transforms

from dinov2_win.config.schema import Data
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.transforms.preprocessing import Preprocessing, ViewJob, make_views
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation import neighbors
from dinov2_win.evaluation.classification import knn
from dinov2_win.evaluation.classification.linear_grid import Classifiers
from dinov2_win.evaluation.classification.predictors import KnnPredictor
from dinov2_win.evaluation.features import Features
from dinov2_win.evaluation.fitting.linear import LinearModel
from dinov2_win.evaluation.fitting.objectives import OneClass
from dinov2_win.evaluation.labeled import LabeledDataset, LabeledFeatures
from dinov2_win.evaluation.probes.linear import LinearProbe


def independent(count):
    """Stand in for a dataset in which each image is a group."""
    return SimpleNamespace(groups=np.arange(count), class_titles={})


def overlapping_clusters(count, seed):
    """Return features [count, 8] and their labels, of six classes."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(6, size=count)
    features = rng.normal(size=(count, 8)) + 2 * np.eye(8)[labels] + 1
    return torch.tensor(features).float(), torch.tensor(labels)


@pytest.mark.parametrize("k", [5, 20])
def test_knn_agrees_with_scikit_learn(k, monkeypatch):
    monkeypatch.setattr(neighbors, "_BANK_ROWS_PER_PRODUCT", 70)  # The bank then has several parts.
    bank, bank_labels = overlapping_clusters(300, seed=0)
    queries, query_labels = overlapping_clusters(200, seed=1)
    val = LabeledDataset(images=independent(200), classes=list("abcdef"), labels=query_labels.numpy()[:, None])

    query_features = Features(queries, indices=np.arange(200), digests=torch.arange(1, 201))
    predictor = KnnPredictor(bank, bank_labels, torch.zeros_like(bank_labels), k, temperature=0.07)
    outcomes = knn.classify(DistContext(), predictor, LabeledFeatures(query_features, val), ks=[5, 20])
    ranking = predictor.rank(query_features, torch.device("cpu"))

    reference = KNeighborsClassifier(k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    reference.fit(bank, bank_labels)
    assert outcomes[k].score == pytest.approx(100 * reference.score(queries, query_labels))
    np.testing.assert_array_equal(ranking.classes[:, 0], reference.predict(queries))
    np.testing.assert_allclose(ranking.probabilities, reference.predict_proba(queries).max(1), atol=1e-5)


@pytest.mark.parametrize("C", [0.01, 10])
def test_logistic_regression_agrees_with_scikit_learn(C):
    features, labels = overlapping_clusters(300, seed=0)
    features = features.double()

    weight, bias = LinearModel(features, labels, OneClass("abcdef")).fit(C)

    reference = linear_model.LogisticRegression(C=C, tol=1e-10, max_iter=5000).fit(features, labels)
    np.testing.assert_allclose(
        F.linear(features, weight, bias).softmax(1), reference.predict_proba(features), atol=1e-4
    )


def test_each_classifier_of_the_grid_learns_as_it_would_alone():
    features = torch.randn(9, 20)
    labels = torch.arange(9) % 3
    rates = LinearProbe.learning_rates
    grid = Classifiers(embed_dim=4, feature_dim=20, num_classes=3, learning_rates=rates, device=torch.device("cpu"))

    # This classifier has the grid's second kind of input: the last class token and the mean patch token.
    index = grid.descriptions.index({"blocks": 1, "avgpool": True, "learning_rate": 0.05})
    own_features = features[:, -8:]
    weights_by_rate = grid.weights[1].unflatten(0, (len(rates), 3))
    alone = torch.nn.Linear(8, 3)
    alone.load_state_dict({"weight": weights_by_rate[rates.index(0.05)], "bias": torch.zeros(3)})
    optimizer = torch.optim.SGD(alone.parameters(), lr=0.05 * 128 / 256, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=10)

    for step in range(10):
        grid.train_step(features, labels, progress=step / 10, batch_size=128)

        optimizer.zero_grad()
        F.cross_entropy(alone(own_features), labels).backward()
        optimizer.step()
        schedule.step()

    torch.testing.assert_close(grid(features)[:, index], alone(own_features))


@pytest.mark.parametrize("size", [(500, 375), (28, 28), (231, 777)])
def test_the_central_crop_agrees_with_torchvision(size, tmp_path):
    image = picture(0, size)
    image.save(tmp_path / "a.png")
    job = ViewJob([ImageRef("a", str(tmp_path / "a.png"))], Preprocessing(), Data())
    buffer = np.empty(224 * 224 * 3, np.uint8)

    failures = make_views(job, buffer).failures

    resized = transforms.Resize(256, transforms.InterpolationMode.BICUBIC)(image)
    expected = np.asarray(transforms.CenterCrop(224)(resized))
    error = np.abs(job.array(buffer)[0].astype(int) - expected)
    assert failures == {}
    assert error.max() <= 2  # Each of a resize's two passes rounds to 8 bits.
    assert error.mean() < 0.01


@pytest.mark.parametrize(
    ("metric", "top1"), [("mean_accuracy", 75), ("mean_per_class_accuracy", 50), ("per_class_accuracy", 50)]
)
def test_accuracy_is_averaged_over_images_or_over_classes(metric, top1):
    # The three images of class a are right at once. The one of class b is right only at the second guess.
    labels = np.array([[0], [0], [0], [1]])
    predictions = torch.tensor([[0, 1], [0, 1], [0, 2], [2, 1]])
    labeled = LabeledDataset(images=independent(4), classes=list("abcdef"), labels=labels, metric=metric)

    score = labeled.outcome(predictions, indices=np.arange(4)).as_results()

    assert score["top1"] == top1
    assert score["top5"] == 100
    assert score["per_class"] == {"a": 100, "b": 0}
