"""Scores come with their evidence, and an evaluation's folder is a model that reproduces them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from data_files import read_table
from helpers import command_here, command_on_ranks, metrics, picture, train_here
from PIL import Image

from dinov2_win.system import hardware

PROTOCOLS = [["knn"], ["logreg"], ["linear", "--quick", "--epochs", 1]]


def noise_classes(root, counts, seed):
    """Write classes that no model can tell apart, so that its answers are a mixture."""
    for number, (name, count) in enumerate(counts.items()):
        Path(root, name).mkdir(parents=True)
        for index in range(count):
            picture([seed, number, index]).save(Path(root, name, f"{index}.png"))
    return root


def evaluate(protocol, weights, train, val, *options, folder="out"):
    data = ("--train-data", train, "--val-data", val, "--output-dir", folder, "--device", "cpu")
    output = command_here("evaluate", *protocol, "--weights", weights, *data, *options)
    return json.loads(Path(folder, "results.json").read_text()), output


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda words: words[0])
def test_predict_reproduces_the_score_from_a_moved_folder_alone(protocol, finished_run):
    shutil.copytree(finished_run, "run")
    train = noise_classes("train", {"=1+1": 9, "-1": 9, "猫": 9}, seed=0)
    val = noise_classes("val", {"=1+1": 12, "-1": 4, "猫": 4}, seed=1)
    shutil.copy("train/猫/0.png", "val/猫/0.png")
    results, output = evaluate(protocol, "run", train, val)
    assert 0 < results["top1"] < 100
    assert (results["images"], results["image_size"]) == (20, 16)
    assert results["interval"][0] < results["top1"] < results["interval"][1]
    assert results["balanced_accuracy"] == pytest.approx(np.mean(list(results["per_class"].values())))
    assert f"balanced accuracy is {results['balanced_accuracy']:.2f}%" in output
    assert "20 images at 16 pixels" in output

    shutil.rmtree("run")
    shutil.rmtree(train)
    Path("out").rename("moved")
    command_on_ranks(
        "predict", "--model", "moved", "--data", val, "--output", "labels.csv", "--nproc", 2, "--batch-size", 3
    )
    rows = read_table("labels.csv")
    assert list(rows[0]) == ["file", "label", "probability"]
    assert {row["label"] for row in rows} <= {"'=1+1", "-1", "猫"}
    correct = [row["label"].lstrip("'") == row["file"].split("/")[-2] for row in rows]
    assert 100 * np.mean(correct) == pytest.approx(results["top1"], abs=1e-9)
    for row, own in zip(rows, read_table("moved/predictions.csv"), strict=True):
        assert (row["file"], row["label"]) == (own["file"], own["label"])
        assert float(row["probability"]) == pytest.approx(float(own["probability"]), abs=1e-3)


def test_a_baseline_is_scored_on_the_same_images_at_the_same_size(finished_run, photos):
    train_here(photos, "larger", "--steps", 1, "crops.global_crops_size=24", "train.seed=1")
    data = (noise_classes("train", {"a": 9, "b": 9}, seed=0), noise_classes("val", {"a": 9, "b": 9}, seed=1))
    for protocol in PROTOCOLS[::2]:
        results, output = evaluate(protocol, finished_run, *data, "--baseline", "larger")
        alone, _ = evaluate(protocol, "larger", *data, "--image-size", 16, folder="alone")
        assert results["baseline"]["image_size"] == 16
        assert results["baseline"]["per_class"] == alone["per_class"]
        assert results["gain"]["top1"] == pytest.approx(results["top1"] - alone["top1"])
        assert results["gain"]["within_noise"]
        assert "within noise" in output


def test_a_query_never_finds_its_own_pixels_in_another_format(finished_run):
    data = noise_classes("data", {"a": 10, "b": 10}, seed=0)
    shutil.copytree(data, "again")
    for path in list(Path("again").rglob("*.png")):
        Image.open(path).save(path.with_suffix(".bmp"))
        path.unlink()
    results, _ = evaluate(["knn"], finished_run, data, "again", "--temperature", 1e-5)
    assert results["top1"] < 90
    assert any("20 of the 20 validation images are in the k-NN bank too" in own for own in results["warnings"])


def test_a_baseline_sees_deep_images_as_the_model_does(finished_run):
    for number in range(16):  # The classes differ only in their absolute values.
        Path("data", str(number % 2)).mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(number).integers(0, 500, (16, 16)) + 3000 * (number % 2)
        tifffile.imwrite(f"data/{number % 2}/{number}.tif", values.astype("u2"))
    command_here(
        "export", "--weights", finished_run, "--format", "hub", "--output-dir", "ranged", "data.value_range=[0,4095]"
    )
    results, _ = evaluate(["knn"], "ranged", "data", "data", "--baseline", finished_run)
    assert (results["top1"], results["gain"]["top1"]) == (100, 0)


def test_predict_cuts_the_tiles_that_the_evaluation_did(finished_run):
    data = noise_classes("data", {"a": 3, "b": 3}, seed=0)
    Image.new("RGB", (48, 40)).save("data/a/blank.png")
    results, _ = evaluate(["knn"], finished_run, data, data, "data.tile_size=24", "data.min_tile_contrast=0")
    command_here("predict", "--model", "out", "--data", data, "--output", "tiles.csv")
    assert len(read_table("tiles.csv")) == 28
    assert results["images"] == 8


def test_a_class_without_a_vote_is_not_among_the_top_five(finished_run):
    for number, name in enumerate("abcdefg"):  # Each validation image is like the next class's.
        for split, seed in (("train", number), ("val", (number + 1) % 7)):
            Path(split, name).mkdir(parents=True)
            picture(seed, tint=(len(split), 0, 0)).save(Path(split, name, "0.png"))
    results, _ = evaluate(["knn"], finished_run, "train", "val", "--nb-knn", 1)
    assert (results["k"]["1"]["top1"], results["k"]["1"]["top5"]) == (0, 0)


@pytest.mark.parametrize("protocol", [*PROTOCOLS, ["logreg", "--finetune-on-val"]], ids=str)
def test_a_class_mapping_means_the_same_to_every_classifier(protocol, finished_run, photos, other_photos):
    shutil.copytree(other_photos / "red", "val/first")
    shutil.copytree(other_photos / "blue", "val/second")
    np.save("mapping.npy", [2, 0])
    results, _ = evaluate(protocol, finished_run, photos, "val", "--val-class-mapping-fpath", "mapping.npy")
    assert results["per_class"] == {"first": 100, "second": 100}


def test_the_probe_is_trained_again_after_its_labels_or_its_normalization_change(finished_run, photos, other_photos):
    shutil.copytree(photos, "train")
    arguments = (PROTOCOLS[2], finished_run, "train", other_photos)
    evaluate(*arguments)
    assert "Resuming the probe" in evaluate(*arguments)[1]
    assert "Resuming the probe" not in evaluate(*arguments, "data.mean=0.1")[1]
    Path("train/red/0.jpg").rename("train/blue/red.jpg")
    assert "Resuming the probe" not in evaluate(*arguments, "data.mean=0.1")[1]
    assert len(list(Path("out").glob("earlier-*/predictor_linear.safetensors"))) == 2


def test_what_a_probe_cannot_do_is_named(finished_run, photos, monkeypatch):
    arguments = ("evaluate", "linear", "--weights", finished_run, "--data", photos)
    torch.save({"weight": torch.zeros(3, 64), "bias": torch.zeros(3)}, "linear_head.pth")
    assert "one finished linear head" in command_here(*arguments, "--classifier-fpath", "linear_head.pth", status=2)
    monkeypatch.setattr(hardware, "free_memory", lambda *_: 100_000)
    assert "--learning-rates" in command_here(*arguments, status=2)
    assert [path.name for path in Path("runs").iterdir()] == [f"linear-{finished_run.name}"]


def test_predict_refuses_what_is_no_model_and_loses_nothing(finished_run, photos):
    arguments = ("predict", "--data", photos, "--output", "labels.csv", "--model")
    assert "holds no model" in command_here(*arguments, finished_run, status=2)
    assert "not an evaluation's model" in command_here(*arguments, finished_run / "teacher_checkpoint.pth", status=2)

    Path("out").mkdir()
    Path("out/report.html").write_text("mine")
    evaluate(["knn"], finished_run, photos, photos)
    assert Path("out/report.html").read_text() == "mine"
    Path("labels.csv").write_text("file,label\na.jpg,mine\n")
    assert "did not write it" in command_here(*arguments, "out", status=2)
    Path("list.csv").write_text(f"file\n{photos / 'red' / '0.jpg'}\n")
    assert "the dataset itself" in command_here(
        "predict", "--model", "out", "--data", "list.csv", "--output", "list.csv", status=2
    )


def test_the_scores_of_steps_0_and_1_are_both_kept(photos, other_photos):
    train_here(photos, "run", "--val-data", other_photos, "--steps", 2, "evaluation.knn_every=1")
    rows = [row for row in metrics("run") if "knn_top1" in row]
    assert [row["scored_step"] for row in rows] == [0, 1, 2]
    assert all(row["knn_top1_low"] <= row["knn_top1"] <= row["knn_top1_high"] for row in rows)
