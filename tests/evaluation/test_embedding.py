"""The `embed` command: its files, and the precision of its features."""

import csv
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import command_here, command_on_ranks, picture
from PIL import Image
from torchvision import transforms

import dinov2_win
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.data.transforms.preprocessing import Preprocessing

ON_CPU = ("--device", "cpu")


def embed(weights, data, *options, output="out.npz", status=0):
    """Run `embed`, and return what it printed."""
    return command_here("embed", "--weights", weights, "--data", data, "--output", output, *options, status=status)


def features_of(weights, data, *options):
    embed(weights, data, *options)
    with np.load("out.npz") as arrays:
        return arrays["features"]


def save_altered_teacher(run, path, tensor_name, first_value):
    content = torch.load(run / "teacher_checkpoint.pth")
    content["teacher"][tensor_name][0] = first_value
    torch.save(content, path)


def test_both_formats_hold_the_models_features_and_names_stay_text(finished_run, photos):
    formula = "=1+2,图.png"
    shutil.copytree(photos / "red", "data")
    picture(3, (16, 16)).save(f"data/{formula}")
    Path("data/broken.jpg").touch()

    assert "broken.jpg" in embed(finished_run, "data", *ON_CPU, output="out.npz")
    assert "broken.jpg" in embed(finished_run, "data", *ON_CPU, output="out.csv")

    arrays = np.load("out.npz")
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        _header, *rows = csv.reader(file)
    assert len(rows) == len(open_dataset("data")) - 1
    assert rows[-1][0] == f"./{formula}"
    assert arrays["files"][-1] == formula
    csv_features = np.array([row[1:] for row in rows], np.float32)
    np.testing.assert_array_equal(csv_features, arrays["features"])

    image = transforms.ToTensor()(Image.open(f"data/{formula}"))
    image = transforms.Normalize(Preprocessing.mean, Preprocessing.std)(image)
    expected = dinov2_win.load_backbone(finished_run)(image[None]).detach()
    np.testing.assert_allclose(expected[0], arrays["features"][-1], atol=1e-5)


def test_features_that_are_not_finite_are_refused(finished_run, photos):
    save_altered_teacher(finished_run, "nan.pth", "backbone.norm.bias", first_value=torch.nan)
    assert "not finite" in embed("nan.pth", photos, *ON_CPU, status=2)


def test_features_that_overflow_fp16_are_computed_in_fp32(finished_run, photos):
    save_altered_teacher(finished_run, "large.pth", "backbone.blocks.0.mlp.fc2.bias", first_value=1e6)

    fp16_features = features_of("large.pth", photos, *ON_CPU, "train.precision=fp16")
    fp32_features = features_of("large.pth", photos, *ON_CPU, "train.precision=fp32")

    np.testing.assert_array_equal(fp16_features, fp32_features)


@pytest.mark.cuda
def test_features_on_a_card_are_as_exact_as_fp16_allows(finished_run, photos):
    on_card = ("--device", "cuda", "--nproc", 1, "train.num_workers=0")
    exact = features_of(finished_run, photos, *ON_CPU)

    default_features = features_of(finished_run, photos, *on_card, "train.precision=auto")
    bf16_features = features_of(finished_run, photos, *on_card, "train.precision=bf16")

    default_error = np.linalg.norm(default_features - exact)
    bf16_error = np.linalg.norm(bf16_features - exact)
    assert 0 < default_error < bf16_error / 4


def test_patches_are_the_models_own_on_any_ranks(finished_run, photos):
    shutil.copytree(photos, "photos")
    Path("photos/green/0 broken.jpg").touch()
    arguments = ("--weights", finished_run, "--data", "photos", "--patches", "--batch-size", 3, "--device", "cpu")
    command_here("embed", *arguments, "--output", "one.npz")
    command_on_ranks("embed", *arguments, "--output", "two.npz", "--nproc", 2)

    model = dinov2_win.load_backbone(finished_run)
    for output in ("one.npz", "two.npz"):
        with np.load(output) as arrays, torch.no_grad():
            images = model.preprocess([Path("photos", name) for name in arrays["files"]])
            assert arrays["patches"].shape == (26, 4, 4, 32)
            np.testing.assert_allclose(arrays["patches"], model.patch_features(images), atol=1e-4)
            np.testing.assert_allclose(arrays["features"], model(images), atol=1e-4)
    assert "ends in .npz" in command_here("embed", *arguments, "--output", "patches.csv", status=2)


def test_a_backbone_preprocesses_files_pictures_and_arrays_alike(finished_run):
    image = picture(0)
    image.save("a.png")
    model = pickle.loads(pickle.dumps(dinov2_win.load_backbone(finished_run)))
    from_file, *others = model.preprocess(["a.png", image, np.asarray(image), image.convert("RGBA")])
    assert from_file.shape == (3, 16, 16)
    assert all(other.equal(from_file) for other in others)
    with pytest.raises(ValueError, match="Cannot use gone"):
        model.preprocess("gone.png")
