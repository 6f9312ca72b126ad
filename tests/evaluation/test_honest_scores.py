"""Where nothing can be learned, no protocol says otherwise, and no model is scored in silence on what it has seen."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from data_files import read_table, write_dicom
from helpers import class_folders, command_here, metrics, picture, train_here
from PIL import Image

SUBJECTS = 24
SHOTS = 4
PROTOCOLS = [["knn", "--nb-knn", 1], ["logreg"], ["linear", "--quick", "--epochs", 2]]


def shots_of(subject):
    """Return nearly equal gray pictures [SHOTS, 16, 16], which say nothing of the subject's label."""
    noise = np.random.default_rng(subject).integers(0, 3, (SHOTS, 16, 16))
    return (np.asarray(picture(subject, (16, 16)).convert("L")) + noise).astype(np.uint8)


def write_subjects(kind):
    """Write the subjects in one of the forms in which they could leak, and return the arguments that name them."""
    rows = ["file,label,lesion_id"]
    for subject in range(SUBJECTS):
        shots = shots_of(subject)
        folder = Path("data", "ab"[subject % 2], f"s{subject}" if kind == "subject folders" else "")
        folder.mkdir(parents=True, exist_ok=True)
        if kind == "frames":
            write_dicom(folder / f"{subject}.dcm", shots)
        elif kind == "stacks":
            for shot in shots:
                tifffile.imwrite(folder / f"{subject}.tif", shot, append=True)
        elif kind == "tiles":
            Image.fromarray(np.hstack(shots)).save(folder / f"{subject}.png")
        elif kind == "slices":
            for number, shot in enumerate(shots):
                write_dicom(folder / f"{subject}-{number}.dcm", shot, PatientID=str(subject))
        else:
            for number, shot in enumerate(shots):
                Image.fromarray(shots[0] if kind == "copies" else shot).save(folder / f"{subject}-{number}.png")
                rows.append(f"{folder}/{subject}-{number}.png,{folder.name},{subject}")
    if kind == "group column":
        Path("table.csv").write_text("\n".join(rows))
        return ["table.csv"]
    return ["data", "data.tile_size=16"] if kind == "tiles" else ["data"]


def evaluate(weights, *arguments):
    command_here("evaluate", *arguments, "--weights", weights, "--output-dir", "scores", "--device", "cpu")
    return json.loads(Path("scores/results.json").read_text())


@pytest.mark.parametrize("kind", ["frames", "stacks", "tiles", "slices", "copies", "subject folders", "group column"])
def test_arbitrary_labels_score_near_chance(kind, finished_run):
    data = write_subjects(kind)
    for protocol in PROTOCOLS if kind in ("frames", "group column") else PROTOCOLS[:1]:  # They share one split.
        results = evaluate(finished_run, *protocol, "--data", *data, "data.val_fraction=0.5")
        assert (results["images"], results["groups"]) == (SHOTS * SUBJECTS // 2, SUBJECTS // 2)
        assert results["interval"][0] < 50 < results["interval"][1], protocol


def test_those_labels_would_be_found_without_the_groups(finished_run):
    data = write_subjects("subject folders")
    assert evaluate(finished_run, *PROTOCOLS[0], "--data", *data, "--group-column", "none")["top1"] > 95


def test_a_run_halves_its_validation_images_by_groups(photos):
    train_here(photos, "run", "--val-data", *write_subjects("frames"), "--steps", 1)
    scores = metrics("run")[-1]
    assert scores["knn_top1_low"] < 50 < scores["knn_top1_high"]


def test_copies_do_not_flatter_a_segmenter(finished_run):
    for folder in ("images", "masks"):
        Path("data", folder).mkdir(parents=True)
    for subject in range(SUBJECTS):
        mask = np.random.default_rng(subject).integers(0, 2, (4, 4), np.uint8).repeat(4, 0).repeat(4, 1)
        for copy in range(SHOTS):
            picture(subject, (16, 16)).save(f"data/images/{subject} ({copy}).png")
            Image.fromarray(mask).save(f"data/masks/{subject} ({copy}).png")
    results = evaluate(finished_run, "segmentation", "--quick", "--data", "data")
    assert results["images"] == SHOTS * results["groups"]
    assert results["miou"] < 45  # Chance is a third.


def test_the_probe_is_chosen_on_other_images_unless_the_papers_way_is_asked_for(finished_run):
    data = ("--data", *write_subjects("copies"))
    honest = evaluate(finished_run, *PROTOCOLS[2], *data)
    papers = evaluate(finished_run, *PROTOCOLS[2], *data, "--choose-on-val")
    assert (honest["chosen_on"], papers["chosen_on"]) == ("training", "validation")
    assert honest["top1"] < papers["top1"] == max(own["top1"] for own in papers["classifiers"])
    assert honest["warnings"] == []
    assert papers["warnings"][0] in Path("scores/report_linear.html").read_text("utf-8")


def test_later_commands_keep_to_what_a_run_has_not_seen(tmp_path):
    def files_in(manifest, split):
        return {Path(row["file"]).name + row["label"] for row in read_table(manifest) if row["split"] == split}

    data = class_folders(tmp_path / "data", {"red": 10, "blue": 10})
    train_here(data, "run", "--val-data", data, "--steps", 1)
    trained = files_in("run/manifest.csv", "train")
    for path in class_folders(tmp_path / "later", {"red": 10, "blue": 10}, seed=1).rglob("*.jpg"):
        shutil.copy(path, data / path.parent.name / f"new {path.name}")

    command_here("train", "--extend", "run", "--output-dir", "more", "--steps", 1, "--device", "cpu")
    held_out = files_in("more/manifest.csv", "val")
    assert len(held_out) == 8
    assert not held_out & trained

    shutil.move(data, "moved")
    assert evaluate("more", "knn", "--data", "moved", "data.val_fraction=0.6")["warnings"] == []
    assert files_in("scores/manifest_knn.csv", "val") == held_out


def test_an_overlap_that_cannot_be_avoided_is_counted(finished_run, photos):
    (warning,) = evaluate(finished_run, "knn", "--data", photos)["warnings"]
    assert "trained on 6 of the 6 files" in warning


def test_a_test_split_is_scored_only_on_request(finished_run, tmp_path):
    for seed, split in enumerate(("train", "val", "test"), start=5):
        class_folders(tmp_path / "data" / split, {"red": seed, "blue": seed}, seed)
    assert evaluate(finished_run, "knn", "--data", "data")["tests"] == {}
    results = evaluate(finished_run, "knn", "--data", "data", "--test")
    assert (results["images"], results["tests"]["test"]["images"]) == (12, 14)


def test_a_runs_verdict_uses_all_voters_and_the_start_at_its_own_size(finished_run, photos, other_photos):
    settings = ("--steps", 1, "crops.global_crops_size=24", "evaluation.max_images=8")
    output = train_here(photos, "run", "--init", finished_run, "--val-data", other_photos, *settings)
    assert "On 12 images at 24 pixels, with 26 voting" in output
    assert "12 images at 16 pixels). Against that:" in output


def test_deep_images_keep_their_level_and_later_commands_a_runs_tiles(tmp_path):
    for number in range(12):
        Path("data", str(number % 2)).mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(number).integers(0, 500, (16, 32)) + 3000 * (number % 2)
        tifffile.imwrite(f"data/{number % 2}/{number}.tif", values.astype("u2"))
    settings = ("--steps", 1, "data.tile_size=16", "augment.preset=xray")
    train_here("data", "run", "--val-data", "data", *settings)
    results = evaluate("run", "knn", "--data", "data")
    assert (results["top1"], results["images"], results["groups"]) == (100, 4, 2)
    assert results["preprocessing"]["value_range"] == pytest.approx([0, 3500], abs=60)

    command_here("predict", "--model", "scores", "--data", "data", "--output", "whole.csv", "data.tile_size=0")
    assert len(read_table("whole.csv")) == 12
    train_here("data", "next", "--init", "run", "--steps", 1)
    assert "preset: xray" in Path("next/config.yaml").read_text()
    assert "tile_size: 16" in Path("next/config.yaml").read_text()


def test_every_file_has_a_row(finished_run, photos):
    shutil.copytree(photos / "blue", "new")
    Path("new/empty.jpg").touch()
    shutil.copy("new/0.jpg", "new/.hidden.jpg")
    evaluate(finished_run, "knn", "--data", photos)
    command_here("predict", "--model", "scores", "--data", "new", "--output", "labels.csv")
    rows = read_table("labels.csv")
    assert sorted(row["file"] for row in rows) == sorted(path.name for path in Path("new").iterdir())
    assert all(bool(row["label"]) != bool(row["left_out"]) for row in rows)
