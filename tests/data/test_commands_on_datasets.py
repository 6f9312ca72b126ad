"""One description of a dataset serves every command, and a run on it resumes exactly."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from data_files import read_table, write_dicom, write_images
from helpers import ROOT, assert_identical, command_here, metrics, picture, train_here

from dinov2_win.data.listing import reasons
from dinov2_win.system import progress


@pytest.fixture
def forms(photos, other_photos):
    """Return the same labeled images in each form, by the arguments that name them."""
    shutil.copytree(photos, "root/train")
    shutil.copytree(other_photos, "root/valid")
    shutil.make_archive("packed", "zip", ".", "root")
    rows = ["Datei;label;split"]
    Path("flat").mkdir()
    for path in sorted(Path("root").glob("*/*/*.jpg")):
        shutil.copy(path, Path("flat", "-".join(path.parts[1:])))
        rows.append(f"{'-'.join(path.with_suffix('').parts[1:])};{path.parts[2]};{path.parts[1]}")
    Path("flat/labels.csv").write_text("\n".join(rows), "utf-16")
    return ["root", "packed.zip", "flat/labels.csv"]


def test_every_form_gives_the_same_run_and_the_same_score(forms, photos, other_photos, finished_run):
    def knn(*data):
        command_here("evaluate", "knn", "--weights", finished_run, *data, "--output-dir", "scores")
        results = json.loads(Path("scores/results.json").read_text())
        return results["images"], results["per_class"], results["k"]

    expected = knn("--train-data", photos, "--val-data", other_photos)
    for number, form in enumerate(forms):
        assert knn("--data", form) == knn("--train-data", form, "--val-data", form) == expected
        arguments = (form, f"run {number}", "train.global_batch_size=12")
        assert "26 images in the training split" in train_here(*arguments, "--stop-at", 3)
        train_here(*arguments)
        assert_identical(f"run {number}", finished_run)
        assert metrics(f"run {number}")[-1]["knn_top1"] == metrics(finished_run)[-1]["knn_top1"]


def test_several_sources_with_tiles_and_frames_resume_exactly(photos, tmp_path):
    tifffile.imwrite("scene.tif", np.asarray(picture(0, (100, 70))), tile=(16, 16))
    write_dicom(tmp_path / "scans" / "IM1", np.random.default_rng(0).integers(0, 4096, (3, 40, 40)).astype("u2"))
    settings = ("--data", "scene.tif", "--data", "scans", "--exclude", "red", "data.tile_size=48", "--steps", 6)
    output = train_here(photos, "whole", *settings)
    assert "26 images in" in output  # 17 photos, 6 tiles and 3 frames
    train_here(photos, "paused", *settings, "--stop-at", 3, "train.num_workers=1")
    command_here("train", "--config", "paused/config.yaml", "--device", "cpu", "train.num_workers=0")
    assert_identical("whole", "paused")
    assert "9 added" in train_here(photos, "paused", *settings[:4], *settings[6:], status=2)

    for output in ("tiles.csv", "tiles.npz"):
        command_here("embed", "--weights", "whole", "--data", "scene.tif", "--output", output, "data.tile_size=48")
    rows = read_table("tiles.csv")
    with np.load("tiles.npz") as arrays:
        assert [(int(row["x"]), int(row["y"])) for row in rows] == list(zip(arrays["x"], arrays["y"]))
        assert (set(arrays["files"]), arrays["x"].tolist()) == ({"scene.tif"}, [0, 48, 52] * 2)
        picture(0, (100, 70)).crop((52, 22, 100, 70)).save("last.png")
        command_here("embed", "--weights", "whole", "--data", "last.png", "--output", "last.npz")
        np.testing.assert_allclose(np.load("last.npz")["features"][0], arrays["features"][-1], atol=1e-5)


def test_a_run_starts_with_what_it_found_and_keeps_the_manifest(photos, other_photos, monkeypatch):
    monkeypatch.setattr(progress, "_FIRST_LINE_SECONDS", 0)
    shutil.copytree(photos, "data")
    shutil.copy("data/red/0.jpg", "data/red/copy.jpg")
    shutil.copy(other_photos / "blue" / "1.jpg", "data/blue/leak.jpg")
    tifffile.imwrite("data/deep.tif", np.arange(200, dtype="u2").reshape(10, 20))
    Path("data/notes.txt").touch()
    output = train_here("data", "run", "--val-data", other_photos, "--steps", 1, "evaluation.knn_every=0")
    for expected in (
        "Listing ",
        "Training data: 28 images in",
        "3 classes: blue 8, green 9, red 10. 1 image has no class.",
        "from 20 x 10 to 48 x 40 pixels, typically 48 x 40; 27 8-bit color, 1 16-bit gray",
    ):
        assert expected in output
    assert "tile_size" not in output

    rows = {Path(row["file"]).name: row for row in read_table("run/manifest.csv")}
    assert (rows["leak.jpg"]["left_out"], rows["notes.txt"]["left_out"]) == (reasons.SHARES_GROUP, reasons.NOT_AN_IMAGE)
    assert rows["copy.jpg"]["group"].endswith("data/red/0.jpg")

    picture(0, (3000, 2000)).save("scene.jpg")
    assert "data.tile_size=" in train_here("scene.jpg", "large", "--eval-only", "--init", "run")


def test_a_run_of_the_first_release_keeps_the_files_that_it_had(tmp_path):
    """That release dropped all sources but the last, and passed over files that are read today."""
    release = ROOT / "tests" / "fixtures" / "releases" / "0.1.0"
    shutil.copytree(release / "scratch" / "paused", "run")
    shutil.copytree(release / "train", "train")
    write_images(tmp_path, ["train/red/no_extension", "dropped/1.png"])
    data = ("--data", "dropped", "--data", "train", "--val-data", release / "val")
    for stop_at in (4, 5):
        output = command_here(
            "train", "--config", "run/config.yaml", *data, "--output-dir", "run", "--stop-at", stop_at
        )
        assert f"Resuming at step {stop_at - 1}" in output
