import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import class_folders, command, here, picture
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from torchvision import transforms

import dinov2_win
from dinov2_win.data.decoding import Source
from dinov2_win.data.preprocessing import Preprocessing, ViewJob, make_views
from dinov2_win.data.specs import open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation import knn
from dinov2_win.evaluation.classifiers import RATES, Classifiers
from dinov2_win.evaluation.features import Features
from dinov2_win.evaluation.logreg import Regression
from dinov2_win.evaluation.metrics import LabeledDataset

SHORT_PROBE = ("--epochs", 3, "--epoch-length", 4, "--batch-size", 7)


@pytest.fixture
def evaluate(finished_run, photos, other_photos):
    def evaluate(protocol, *options, folder="out", train=photos, val=other_photos, via=here, status=0):
        data = ("--train-data", train, "--val-data", val, "--output-dir", folder, "--device", "cpu")
        output = via("evaluate", protocol, "--weights", finished_run, *data, *options, status=status)
        return output if status else json.loads(Path(folder, "results.json").read_text())

    return evaluate


def clusters(count, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(6, size=count)
    return torch.tensor(rng.normal(size=(count, 8)) + 2 * np.eye(8)[labels] + 1).float(), torch.tensor(labels)


def test_knn_agrees_with_scikit_learn(monkeypatch):
    monkeypatch.setattr(knn, "_BANK_ROWS", 70)
    (bank, labels), (queries, truth) = clusters(300, 0), clusters(200, 1)
    val = LabeledDataset(None, list("abcdef"), truth.numpy()[:, None])
    ours = knn.classify(DistContext(), bank, labels, Features(queries, np.arange(200)), val, [5, 20], 0.07)
    for k, score in ours.items():
        theirs = KNeighborsClassifier(k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
        assert score["top1"] == pytest.approx(100 * theirs.fit(bank, labels).score(queries, truth))


@pytest.mark.parametrize("strength", [0.01, 10])
def test_logistic_regression_agrees_with_scikit_learn(strength):
    features, labels = clusters(300, 0)
    ours = Regression(features.double(), labels, 6).fit(strength).logits(features).softmax(1)
    theirs = LogisticRegression(C=strength, tol=1e-10, max_iter=5000).fit(features.double(), labels)
    np.testing.assert_allclose(ours, theirs.predict_proba(features.double()), atol=1e-4)


def test_each_classifier_of_the_grid_learns_as_it_would_alone():
    grid, features, labels = Classifiers(4, 20, 3, RATES, torch.device("cpu")), torch.randn(9, 20), torch.arange(9) % 3
    index = grid.descriptions.index({"blocks": 1, "avgpool": True, "learning_rate": 0.05})
    alone = torch.nn.Linear(8, 3)
    alone.load_state_dict({"weight": grid.weights[1].unflatten(0, (13, 3))[index - 13], "bias": torch.zeros(3)})
    optimizer = torch.optim.SGD(alone.parameters(), lr=0.05 * 128 / 256, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    for step in range(10):
        grid.learn(features, labels, step / 10, 128)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(alone(features[:, -8:]), labels).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(grid(features)[:, index], alone(features[:, -8:]))


@pytest.mark.parametrize("size", [(500, 375), (28, 28), (231, 777)])
def test_the_standard_view_is_torchvisions(size, tmp_path):
    image, buffer = picture(0, size), np.empty(224 * 224 * 3, np.uint8)
    image.save(tmp_path / "a.png")
    job = ViewJob([Source("a", str(tmp_path / "a.png"))], Preprocessing(), 10**8)
    assert make_views(job, buffer) == {}
    theirs = transforms.CenterCrop(224)(transforms.Resize(256, transforms.InterpolationMode.BICUBIC)(image))
    error = np.abs(job.array(buffer)[0].astype(int) - np.asarray(theirs))
    assert error.max() <= 2 and error.mean() < 0.01  # each of the two passes rounds to 8 bits


def test_metric_types():
    predictions, labels = torch.tensor([[0, 1], [0, 1], [0, 2], [2, 1]]), np.array([[0], [0], [0], [1]])
    assert LabeledDataset(None, list("abc"), labels).score(predictions, np.arange(4))["top1"] == 75
    for metric in ("mean_per_class_accuracy", "per_class_accuracy"):
        score = LabeledDataset(None, list("abc"), labels, metric).score(predictions, np.arange(4))
        assert (score["top1"], score["top5"], score["per_class"]) == (50, 100, {"a": 100, "b": 0})


def test_real_labels_count_any_listed_class_and_skip_the_unlabelled(evaluate):
    Path("real.json").write_text(json.dumps([[0, 1, 2]] * 9 + [[]] * 3))
    result = evaluate("knn", "--metric-type", "imagenet_real_accuracy", "--real-labels", "real.json")
    assert (result["top1"], result["images"]) == (100, 9)


@pytest.mark.parametrize(
    "options",
    [
        ["knn"],
        ["logreg"],
        ["logreg", "--finetune-on-val"],
        ["linear", "--quick", "--epochs", 2],
        ["linear", *SHORT_PROBE],
    ],
    ids=str,
)
def test_two_classes_and_seven_images(options, evaluate, tmp_path):
    train, val = (
        class_folders(tmp_path / "train", {"red": 4, "blue": 3}),
        class_folders(tmp_path / "val", {"red": 2}, seed=5),
    )
    result = evaluate(*options, train=train, val=val)  # red is class 1 of the one and class 0 of the other
    assert (result["top1"], result["top5"], result["per_class"]) == (100, 100, {"red": 100})


def test_a_class_that_training_lacks_is_named(evaluate, tmp_path):
    assert "lack: green" in evaluate("knn", train=class_folders(tmp_path / "two", {"red": 2, "blue": 2}), status=2)


def test_several_ranks_give_the_same_results_and_count_each_image_once(evaluate):
    options = ("--n-per-class-list", 2, "--n-tries", 3, "--batch-size", 5)
    one, three = evaluate("knn", *options), evaluate("knn", *options, "--nproc", 3, via=command)
    assert one == three and one["images"] == 12 and list(one["few_shot"]["2"]) == ["2"]
    one = evaluate("linear", *SHORT_PROBE, folder="one")
    assert one == evaluate("linear", *SHORT_PROBE, "--nproc", 2, folder="two", via=command)
    assert len(one["classifiers"]) == 52
    torch.testing.assert_close(*(load_file(f"{name}/linear_classifiers.safetensors") for name in ("one", "two")))


def test_the_probe_resumes_exactly_and_scores_test_sets(evaluate, other_photos, monkeypatch):
    np.save("mapping.npy", [0, 1, 2])
    options = (*SHORT_PROBE, "--test-datasets", other_photos, "--test-class-mapping-fpaths", "mapping.npy")
    expected, learn, steps = evaluate("linear", *options, folder="whole"), Classifiers.learn, []

    def interrupted_once(self, *arguments):
        steps.append(self)
        if len(steps) == 7:
            raise KeyboardInterrupt
        learn(self, *arguments)

    monkeypatch.setattr(Classifiers, "learn", interrupted_once)
    evaluate("linear", *options, status=130)
    assert "unfinished probe" in evaluate("linear", *options, "--epochs", 9, status=2)
    assert evaluate("linear", *options) == expected
    assert len(steps) == 7 + 8 and expected["tests"][str(other_photos)]["top1"] == expected["top1"]
    states = [load_file(f"{name}/linear_classifiers.safetensors") for name in ("whole", "out")]
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_embed_writes_features_with_names_that_stay_text(finished_run, photos):
    shutil.copytree(photos / "red", "data")
    picture(3, (16, 16)).save("data/=1+2,图.png")
    Path("data/broken.jpg").touch()
    for name in ("out.npz", "out.csv"):
        assert "broken.jpg" in here(
            "embed", "--weights", finished_run, "--data", "data", "--output", name, "--device", "cpu"
        )
    arrays = np.load("out.npz")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        _, *rows = csv.reader(file)
    assert len(rows) == len(open_dataset("data")) - 1
    assert (rows[-1][0], arrays["files"][-1]) == ("./=1+2,图.png", "=1+2,图.png")
    np.testing.assert_array_equal(np.array([row[1:] for row in rows], np.float32), arrays["features"])
    normalised = transforms.Normalize(Preprocessing.mean, Preprocessing.std)(
        transforms.ToTensor()(Image.open("data/=1+2,图.png"))
    )
    np.testing.assert_allclose(
        dinov2_win.load_backbone(finished_run)(normalised[None]).detach()[0], arrays["features"][-1], atol=1e-5
    )


def test_features_that_are_not_finite_are_refused(finished_run, photos):
    content = torch.load(finished_run / "teacher_checkpoint.pth")
    content["teacher"]["backbone.norm.bias"][0] = torch.nan
    torch.save(content, "bad.pth")
    assert "not finite" in here(
        "embed", "--weights", "bad.pth", "--data", photos, "--output", "a.npz", "--device", "cpu", status=2
    )


def embedded(weights, photos, *options):
    here("embed", "--weights", weights, "--data", photos, "--output", "a.npz", *options)
    return np.load("a.npz")["features"]


def test_features_that_overflow_fp16_are_computed_in_fp32(finished_run, photos):
    content = torch.load(finished_run / "teacher_checkpoint.pth")
    content["teacher"]["backbone.blocks.0.mlp.fc2.bias"][0] = 1e6
    torch.save(content, "large.pth")
    half, full = (embedded("large.pth", photos, "--device", "cpu", f"train.precision={p}") for p in ("fp16", "fp32"))
    np.testing.assert_array_equal(half, full)


@pytest.mark.cuda
def test_features_on_a_card_are_as_exact_as_fp16_allows(finished_run, photos):
    exact = embedded(finished_run, photos, "--device", "cpu")
    on_card = ("--device", "cuda", "--nproc", 1, "train.num_workers=0")
    error, bf16_error = (
        np.linalg.norm(embedded(finished_run, photos, *on_card, f"train.precision={precision}") - exact)
        for precision in ("auto", "bf16")
    )
    assert 0 < error < bf16_error / 4
