"""The `evaluate` command, from class folders to results.json."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import class_folders, command_here, command_on_ranks
from safetensors.torch import load_file

from dinov2_win.evaluation.classification.linear_grid import Classifiers
from dinov2_win.evaluation.features import FeatureExtractor

SHORT_PROBE = ("--epochs", 3, "--epoch-length", 4, "--batch-size", 7)


@pytest.fixture
def evaluate(finished_run, photos, other_photos):
    """A function that runs `evaluate`. It returns the results, or what was printed if `status` is not 0."""

    def evaluate(protocol, *options, folder="out", train=photos, val=other_photos, via=command_here, status=0):
        data = ("--train-data", train, "--val-data", val, "--output-dir", folder, "--device", "cpu")
        output = via("evaluate", protocol, "--weights", finished_run, *data, *options, status=status)
        if status != 0:
            return output
        return json.loads(Path(folder, "results.json").read_text())

    return evaluate


@pytest.fixture
def photos_with_a_corrupt_one(photos):
    shutil.copytree(photos, "photos")
    Path("photos/red/broken.jpg").touch()
    return "photos"


def saved_classifiers(folder):
    return load_file(f"{folder}/linear_classifiers.safetensors")


def test_real_labels_count_any_listed_class_and_skip_the_unlabeled(evaluate):
    every_class = [0, 1, 2]
    Path("real.json").write_text(json.dumps([every_class] * 9 + [[]] * 3))

    result = evaluate("knn", "--metric-type", "imagenet_real_accuracy", "--real-labels", "real.json")

    assert result["top1"] == 100
    assert result["images"] == 9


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
def test_two_classes_and_seven_images_are_enough(options, evaluate, tmp_path):
    # Red is class 1 of the one folder and class 0 of the other, so the classes must be matched by name.
    train = class_folders(tmp_path / "train", {"red": 4, "blue": 3})
    val = class_folders(tmp_path / "val", {"red": 2}, seed=5)

    result = evaluate(*options, train=train, val=val)

    assert result["top1"] == 100
    assert result["top5"] is None
    assert result["per_class"] == {"red": 100}


def test_a_class_that_training_lacks_is_named(evaluate, tmp_path):
    train = class_folders(tmp_path / "two", {"red": 2, "blue": 2})
    assert "lack: green" in evaluate("knn", train=train, status=2)


def test_a_normalization_for_other_channels_is_refused(evaluate):
    assert "one for each of the 3 channels" in evaluate("knn", "data.std=[0.5,0.5]", status=2)


def test_knn_on_three_ranks_gives_the_same_results_and_counts_each_image_once(evaluate):
    options = ("--n-per-class-list", 2, "--n-tries", 3, "--batch-size", 5)

    one_rank = evaluate("knn", *options)
    three_ranks = evaluate("knn", *options, "--nproc", 3, via=command_on_ranks)

    assert one_rank == three_ranks
    assert one_rank["images"] == 12
    assert list(one_rank["few_shot"]["2"]) == ["2"]


def test_the_probe_on_two_ranks_trains_the_same_classifiers(evaluate, photos_with_a_corrupt_one):
    one_rank = evaluate("linear", *SHORT_PROBE, train=photos_with_a_corrupt_one, folder="one")
    two_ranks = evaluate(
        "linear", *SHORT_PROBE, "--nproc", 2, train=photos_with_a_corrupt_one, folder="two", via=command_on_ranks
    )

    assert one_rank == two_ranks
    assert len(one_rank["classifiers"]) == 52
    torch.testing.assert_close(saved_classifiers("one"), saved_classifiers("two"))


def test_the_probe_exchanges_corrupt_images_only_when_a_batch_has_one(evaluate, photos_with_a_corrupt_one, monkeypatch):
    exchanged = []
    gather = FeatureExtractor.gather_corrupt_images

    def recording_gather(self, own_skipped):
        exchanged.append(len(own_skipped))
        return gather(self, own_skipped)

    monkeypatch.setattr(FeatureExtractor, "gather_corrupt_images", recording_gather)
    one_pass = ("--epochs", 1, "--epoch-length", 9, "--batch-size", 3)
    evaluate("linear", *one_pass, train=photos_with_a_corrupt_one)

    assert exchanged == [0, 0, 1, 1]  # for the validation set, those to choose on, one step, and the report's neighbors


def test_the_probe_resumes_exactly_and_scores_test_sets(evaluate, other_photos, monkeypatch):
    np.save("mapping.npy", [0, 1, 2])
    options = (*SHORT_PROBE, "--test-datasets", other_photos, "--test-class-mapping-fpaths", "mapping.npy")
    expected = evaluate("linear", *options, folder="whole")
    assert expected["tests"][str(other_photos)]["top1"] == expected["top1"]

    steps_begun = 0
    train_step = Classifiers.train_step

    def interrupt_the_seventh_step(self, *arguments):
        nonlocal steps_begun
        steps_begun += 1
        if steps_begun == 13:  # Each step trains two grids, one of which is only for the choice.
            raise KeyboardInterrupt
        train_step(self, *arguments)

    monkeypatch.setattr(Classifiers, "train_step", interrupt_the_seventh_step)
    evaluate("linear", *options, status=130)
    assert "unfinished probe" in evaluate("linear", *options, "--epochs", 9, status=2)

    assert evaluate("linear", *options) == expected
    assert steps_begun == 13 + 16  # The first epoch, of four steps, was saved.
    torch.testing.assert_close(saved_classifiers("whole"), saved_classifiers("out"), atol=0, rtol=0)
