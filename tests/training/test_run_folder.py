"""What a run writes into its folder, and what it leaves alone there."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import TINY, class_folders, metrics, saved_tensors, train_here
from run_files import contents, names_in, tensorboard_events

from dinov2_win.storage import run_folder


def test_a_run_folder_holds_what_the_manual_says(finished_run):
    names = {"config.yaml", "logs", "checkpoints", "tensorboard", "report.html", "best_teacher_checkpoint.pth"}
    assert names < set(names_in(finished_run))


def test_metrics_go_to_json_lines_and_to_tensorboard(finished_run):
    rows = metrics(finished_run)
    assert [row["iteration"] for row in rows] == list(range(8))
    assert [row["iteration"] for row in rows if "knn_top1" in row] == [0, 3, 7]
    fields = "iter_time data_time lr wd mom last_layer_lr current_batch_size teacher_entropy feature_spread"
    assert set(fields.split()) < rows[1].keys()

    events = tensorboard_events(finished_run, "total_loss")
    assert [event.value for event in events] == pytest.approx([row["total_loss"] for row in rows])


def test_the_exported_teacher_is_that_of_the_last_checkpoint(finished_run):
    exported = torch.load(finished_run / "teacher_checkpoint.pth", weights_only=True)
    assert list(exported) == ["teacher"]

    stored = saved_tensors(finished_run)
    for name, tensor in exported["teacher"].items():
        assert torch.equal(tensor, stored[f"teacher.{name}"]), name


def test_the_report_stands_alone_and_keeps_names_as_text(tmp_path):
    name = "a&amp;b" if os.name == "nt" else "<img src=x onerror=alert(1)>"
    data = class_folders(tmp_path / name, {"red": 4, "blue": 4})
    train_here(data, f"run {name}", "--stop-at", 2)
    assert "hints, not proof" in train_here(data, f"run {name}")
    page = (tmp_path / f"run {name}" / "report.html").read_text("utf-8")
    assert name not in page
    assert set(re.findall(r'src="(.{15})', page)) == {"data:image/jpeg"}
    assert page.count("<polyline") == 5


def test_validation_with_other_classes_is_its_own_bank(photos, tmp_path):
    val = class_folders(tmp_path / "val", {"red": 4, "blue": 3}, seed=2)
    assert "7 validation images against 26" in train_here(photos, "fewer", "--val-data", val, "--steps", 1)

    (val / "blue").rename(val / "navy")
    output = train_here(photos, "run", "--val-data", val, "--steps", 1)
    assert f"3 validation images against 4 images of {val}" in output


def test_an_unwritable_folder_fails_before_training(photos, tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write to the folder" in train_here(photos, tmp_path / "file" / "run", status=2)


@pytest.mark.windows
def test_a_second_run_in_the_same_folder_is_refused(photos, tmp_path):
    with run_folder.claimed(tmp_path, resume=True, needed=[]):
        assert "Another run is using" in train_here(photos, tmp_path, "--no-resume", status=2)


def test_no_resume_keeps_the_earlier_run(photos, finished_run):
    shutil.copytree(finished_run, "run")
    assert "Choose another --output-dir" in train_here(photos, "run", "--no-resume", "--init", "run", status=2)

    train_here(photos, "run", "--no-resume", "--steps", 2)
    assert len(metrics("run")) == 2
    earlier = {path: content for path, content in contents(finished_run).items() if path.name != ".lock"}
    assert contents("run/earlier-1").items() >= earlier.items()

    shutil.rmtree("run/checkpoints")  # weights that can no longer be resumed are work too
    train_here(photos, "run", "--steps", 1)
    assert Path("run/earlier-2/teacher_checkpoint.pth").exists()


def test_a_users_own_folders_stay_where_they_are(photos, other_photos, tmp_path):
    shutil.copytree(other_photos, "eval")
    for flags in ([], ["--no-resume"]):
        train_here(photos, tmp_path, "--val-data", "eval", "--steps", 1, *flags)
    assert contents("eval") == contents(other_photos)


def test_other_validation_images_leave_the_best_teacher_alone(photos, other_photos):
    train_here(photos, "run", "--val-data", other_photos, "--stop-at", 2)
    best = Path("run/best_teacher_checkpoint.pth").read_bytes()

    train_here(photos, "run", "--stop-at", 3, "evaluation.knn_every=1")
    assert "% at step 8 to" in train_here(photos, "run", "--val-data", photos)
    assert Path("run/best_teacher_checkpoint.pth").read_bytes() == best
    assert Path("run/best_teacher_checkpoint.2.pth").exists()

    assert "at step 0: best_teacher_checkpoint.pth" in train_here(photos, "run", "--val-data", other_photos)


def test_a_run_that_held_images_out_never_trains_on_them(photos, other_photos):
    train_here(photos, "run", "--val-data", photos, "--stop-at", 2)
    assert "over its 20 images" in train_here(photos, "run", "--stop-at", 3)
    assert "over its 20 images" in train_here(photos, "run", "--val-data", other_photos)


def test_eval_only_exports_no_random_weights(photos):
    assert "needs a checkpoint" in train_here(photos, "typo", "--eval-only", status=2)


def test_a_users_own_config_in_the_folder_is_not_overwritten(photos, tmp_path):
    shutil.copy(TINY, "config.yaml")
    train_here(photos, tmp_path, "--steps", 1)
    assert Path("config.yaml").read_bytes() == TINY.read_bytes()
    assert Path("config.resolved.yaml").exists()
