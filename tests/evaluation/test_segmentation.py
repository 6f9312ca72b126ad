"""`evaluate segmentation`, its masks and its models."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from data_files import MASK_COLORS, described, scene, write_scenes
from helpers import command_here, command_on_ranks, metrics, train_here
from PIL import Image
from sklearn.metrics import jaccard_score

from dinov2_win.config.schema import Data
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.images.label_masks import IGNORED, read_mask
from dinov2_win.data.images.legends import read_legend
from dinov2_win.data.manifest.masked_images import MaskedImages
from dinov2_win.errors import UserError
from dinov2_win.evaluation.segmentation.linear import _Head
from dinov2_win.evaluation.segmentation.segmenters import window_starts
from dinov2_win.storage.reading import read_weights

METHODS = {
    "linear": ("--steps", 150, "--batch-size", 5),
    "fresh": ("--steps", 100, "--batch-size", 3, "--fresh-crops"),
    "knn": ("--quick",),
}


@pytest.fixture
def evaluate(finished_run):
    def evaluate(*options, folder="out", via=command_here):
        via("evaluate", "segmentation", "--weights", finished_run, "--output-dir", folder, "--device", "cpu", *options)
        return json.loads(Path(folder, "results.json").read_text())

    return evaluate


def labels_in(path):
    colors = np.asarray(Image.open(path).convert("RGB"))
    return (colors[..., None, :] == MASK_COLORS).all(-1).argmax(-1).flatten()


@pytest.mark.parametrize("method", METHODS)
def test_ranks_agree_and_predicted_masks_reproduce_the_score(method, evaluate, tmp_path):
    root = write_scenes(tmp_path / "data")
    folders = {
        "train-data": "images/train",
        "train-masks": "annotations/train",
        "val-data": "images/val",
        "val-masks": "annotations/val",
    }
    options = [*(f"--{flag}={root / folder}" for flag, folder in folders.items()), *METHODS[method]]
    results = evaluate(*options)
    assert evaluate(*options, "--nproc", 2, folder="two", via=command_on_ranks)["miou"] == pytest.approx(
        results["miou"], abs=0.05
    )
    assert results["miou"] > 50

    Path("out").rename("moved")
    shutil.rmtree(root / "images" / "train")
    for _ in range(2):  # Its own masks may be replaced.
        command_here("predict", "--model", "moved", "--data", root / "images" / "val", "--output", "masks")
    truth = np.concatenate([labels_in(root / "annotations" / "val" / f"{number}_mask.png") for number in range(4)])
    for folder in ("masks", "moved/predictions_segmentation"):
        predicted = np.concatenate([labels_in(f"{folder}/{number}.png") for number in range(4)])
        ious = 100 * jaccard_score(truth, predicted, average=None)
        assert results["per_class"] == pytest.approx(dict(zip(["#000000", "#00b000", "#ff0000"], ious)))
        assert results["miou"] == pytest.approx(ious.mean())
    among_images = ("--data", root / "images" / "val", "--output", root / "images" / "val")
    assert "is not a prediction" in command_here("predict", "--model", "moved", *among_images, status=2)


def test_every_kind_of_mask_and_layout_gives_the_same_score(evaluate, finished_run, tmp_path):
    scores = []
    for kind in ("colors", "palette", "indices"):
        root = write_scenes(tmp_path / kind, kind)
        scores.append(evaluate("--data", root, "--quick")["miou"])
        predicted = Image.open("out/predictions_segmentation/images/val/0.png")
        assert predicted.mode == Image.open(root / "annotations" / "val" / "0_mask.png").mode
    scores.append(
        evaluate("--train-data", root / "images" / "train", "--val-data", root / "images" / "val", "--quick")["miou"]
    )

    shutil.copytree(root / "annotations", root / "images", dirs_exist_ok=True)
    results = evaluate("--data", root / "images", "--masks", root / "images", "--quick")
    assert scores == [results["miou"]] * 4
    assert evaluate("--data", root / "images", "--quick", "data.tile_size=24")["images"] == 8


def test_a_gain_over_a_blind_backbone_is_beyond_noise(evaluate, finished_run, tmp_path):
    tensors = read_weights(str(finished_run)).tensors
    torch.save(tensors | {"patch_embed.proj.weight": 0 * tensors["patch_embed.proj.weight"]}, "blind.pth")
    root = write_scenes(tmp_path / "data", counts=(8, 16))
    results = evaluate("--data", root, "--quick", "--baseline", "blind.pth", "student.num_heads=2")
    low, high = results["interval"]
    assert results["miou"] - 10 < low < results["miou"] < high < results["miou"] + 10
    assert not results["gain"]["within_noise"]
    assert f"{results['gain']['miou']:+.2f}" in Path("out/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("values", "settings", "names"),
    [
        ([0, 1, 255], {}, ["0", "1"]),
        ([0, 255], {}, ["0", "255"]),
        ([0, 127, 255], {}, ["0", "127", "255"]),
        ([0, 1, 2], {"ignore_label": 0}, ["1", "2"]),
        ([3, 1000], {}, ["3", "1000"]),
    ],
)
def test_255_is_ignored_unless_it_is_white(values, settings, names):
    Image.fromarray(np.array([values], np.uint8 if max(values) < 256 else np.uint16)).save("a.png")
    source = ImageRef("a.png", "a.png")
    legend = read_legend([source], Data(**settings))
    assert legend.names == names
    labels = legend.labels_of(read_mask(source, 100).codes)[0]
    assert [names[label] for label in labels if label != IGNORED] == names
    assert legend.decode(legend.encode(labels[labels != IGNORED][None])).tolist() == [list(range(len(names)))]


def test_bad_masks_are_named(tmp_path, printed):
    root = write_scenes(tmp_path / "data")
    (root / "annotations" / "val" / "0_mask.png").unlink()
    manifest = described(root)
    assert len(MaskedImages(manifest, Data(), 3).part(manifest.is_scored, "validation").images) == 3
    assert "images/val/0.png" in printed()
    with pytest.raises(UserError, match=r"No image .* has a mask in"):
        described(root / "images" / "val" / "0.png", masks=str(root / "annotations" / "val"))
    scene(0)[0].save("photo.png")
    with pytest.raises(UserError, match="over 255 different values"):
        read_legend([ImageRef("photo.png", "photo.png")], Data())


def test_the_stored_probe_computes_what_was_trained():
    head = _Head(dim=8, classes=3)
    tokens = 3 + 2 * torch.randn(4, 16, 8)
    head(tokens)  # which moves the norm's statistics
    stored = head.eval().folded()
    torch.testing.assert_close(tokens @ stored.weight.T + stored.bias, head(tokens))


def test_windows_are_the_papers():
    assert [window_starts(length, 512) for length in (512, 683, 1024)] == [[0], [0, 171], [0, 341, 512]]


def test_a_run_tracks_the_miou_and_keeps_its_best_teacher_by_it(photos, evaluate, tmp_path):
    root = write_scenes(tmp_path / "data")
    arguments = ("--val-data", root / "images", "--val-masks", root / "annotations", "evaluation.knn_every=4")
    train_here(photos, "run", *arguments, "--stop-at", 4)
    output = train_here(photos, "run", *arguments)
    scores = [row["miou"] for row in metrics("run") if "miou" in row]
    assert len(scores) == 3
    assert f"mIoU went from {scores[0]:.2f}% before to {scores[-1]:.2f}% after. That is" in output
    assert read_weights("run/best_teacher_checkpoint.pth").notes["step"] == 4 * np.argmax(scores)
    assert evaluate("--data", root, "--quick", "--weights", "run")["miou"] == scores[-1]

    train_images = root / "images" / "train"
    one_folder = ("--val-data", train_images, "--val-masks", root / "annotations" / "train", "--steps", 1)
    assert "passes over its 6 images" in train_here(train_images, "split", *one_folder)
