"""What a run keeps, and that nothing in it gets lost."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY, assert_identical, class_folders, here, metrics, saved_tensors, train_here
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dinov2_win.config import loading
from dinov2_win.training import checkpointer, run_folder
from dinov2_win.training.eval_history import History
from dinov2_win.weights import checkpoints
from dinov2_win.weights.reading import read_weights

BATCH = "train.global_batch_size=12"


def saved(run_folder):
    return [path.name for path in sorted(Path(run_folder, "checkpoints").iterdir())]


def contents(root):
    return {path.relative_to(root): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def test_a_run_folder_holds_what_the_manual_says(finished_run):
    names = {"config.yaml", "logs", "checkpoints", "tensorboard", "report.html", "best_teacher_checkpoint.pth"}
    assert names < {path.name for path in finished_run.iterdir()}
    rows = metrics(finished_run)
    assert [row["iteration"] for row in rows] == list(range(8))
    assert [row["iteration"] for row in rows if "knn_top1" in row] == [0, 3, 7]
    fields = "iter_time data_time lr wd mom last_layer_lr current_batch_size teacher_entropy feature_spread"
    assert set(fields.split()) < rows[1].keys()
    exported = torch.load(finished_run / "teacher_checkpoint.pth", weights_only=True)
    assert list(exported) == ["teacher"]
    stored = saved_tensors(finished_run)
    assert all(torch.equal(tensor, stored[f"teacher.{name}"]) for name, tensor in exported["teacher"].items())

    events = EventAccumulator(str(finished_run / "tensorboard")).Reload().Scalars("total_loss")
    assert [event.value for event in events] == pytest.approx([row["total_loss"] for row in rows])


def test_the_report_stands_alone_and_keeps_names_as_text(tmp_path):
    name = "a&amp;b" if os.name == "nt" else "<img src=x onerror=alert(1)>"
    data = class_folders(tmp_path / name, {"red": 4, "blue": 4})
    train_here(data, f"run {name}", "--stop-at", 2)
    assert "hints, not proof" in train_here(data, f"run {name}")
    page = (tmp_path / f"run {name}" / "report.html").read_text("utf-8")
    assert name not in page
    assert re.findall(r'src="(.{15})', page) == ["data:image/jpeg"] * 5
    assert page.count("<polyline") == 5


def test_validation_with_other_classes_is_its_own_bank(photos, tmp_path):
    val = class_folders(tmp_path / "val", {"red": 4, "blue": 3})
    assert f"3 validation images against 4 images of {val}" in train_here(
        photos, "run", "--val-data", val, "--steps", 1
    )


def warnings(first, latest, progress):
    return History(first=first, latest=latest).warnings(progress)


def test_falling_scores_and_collapse_are_warned_of():
    start = {"knn_top1": 80, "eval_spread": 0.7}
    assert warnings(start, {"knn_top1": 81, "eval_spread": 0.5}, 0.5) == []
    assert "below its start" in warnings(start, {"knn_top1": 79, "eval_spread": 0.5}, 0.5)[0]
    assert "collapsed" in warnings(start, {"knn_top1": 80, "eval_spread": 0.03}, 0.1)[0]
    assert warnings({"eval_spread": 1e-5}, {"eval_spread": 1e-3}, 0.1) == []


@pytest.mark.parametrize("damage", ["flip", "truncate", "delete", "manifest"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, photos, finished_run):
    train_here(photos, "run", BATCH, "--stop-at", 5, "train.checkpoint_every=1")
    assert saved("run") == ["step_0000003", "step_0000004", "step_0000005"]
    [path] = Path("run/checkpoints/step_0000005").glob("*.json" if damage == "manifest" else "student*")
    content = bytearray(path.read_bytes())
    content[-300] ^= 1
    path.write_bytes(content[:1000] if damage == "truncate" else content)
    if damage == "delete":
        path.unlink()
    output = train_here(photos, "run", BATCH)
    assert "step_0000005 is damaged" in output and "Resuming at step 4" in output
    assert_identical(finished_run, "run")


def test_checkpoints_also_come_by_the_clock_and_exports_by_their_period(photos, monkeypatch):
    monkeypatch.setattr(checkpointer, "CHECKPOINT_SECONDS", 0)
    train_here(photos, "run", "--steps", 3, "evaluation.eval_period_iterations=2")
    train_here(photos, "run", "--steps", 3, "--eval-only")
    assert len(saved("run")) == 3
    assert sorted(path.parent.name for path in Path("run/eval").glob("*/*.pth")) == ["manual_3", "training_1"]


def test_an_unwritable_folder_fails_before_training(photos, tmp_path):
    (tmp_path / "file").touch()
    assert "Cannot write to the folder" in train_here(photos, tmp_path / "file" / "run", status=2)


@pytest.mark.windows
def test_a_second_run_in_the_same_folder_is_refused(photos, tmp_path):
    with run_folder.claimed(tmp_path, resume=True, init=""):
        assert "Another run is using" in train_here(photos, tmp_path, "--no-resume", status=2)


def test_a_resume_that_differs_is_refused_with_the_differences(photos, other_photos, finished_run):
    shutil.copytree(finished_run, "run")
    before = contents("run/checkpoints")
    output = train_here(other_photos, "run", "--steps", 9, "student.depth=3", "train.log_every=5", status=2)
    assert set(re.findall(r"(?m)^  (.*?):", output)) == {"student.depth", "train.steps", "the data"}
    assert contents("run/checkpoints") == before


def test_a_key_that_is_newer_than_the_checkpoint_has_its_default(photos, finished_run):
    train_here(photos, "run", BATCH, "--stop-at", 2)
    old = checkpoints.newest(Path("run/checkpoints"))
    for kind in ("asked", "settled"):
        del old.state["settings"][kind]["optim.adamw_beta1"]
    checkpoints.write(old.folder.parent, 2, old.state, list(old.tensors()), keep=2)
    assert "optim.adamw_beta1: was 0.9" in train_here(photos, "run", BATCH, "optim.adamw_beta1=0.5", status=2)
    train_here(photos, "run", BATCH, "--stop-at", 4)
    train_here(photos, "run", BATCH)
    assert_identical(finished_run, "run")


def test_a_changed_preset_leaves_a_paused_run_as_it_was(photos, finished_run, monkeypatch, tmp_path):
    (tmp_path / "presets").mkdir()
    preset = Path(shutil.copy(TINY, "presets/shipped.yaml"))
    monkeypatch.setattr(loading, "PRESETS", tmp_path / "presets")
    train_here(photos, "run", BATCH, "--config", "shipped", "--stop-at", 2)
    preset.write_text(TINY.read_text().replace("base_lr: 0.02", "base_lr: 1").replace("gpu: 4", "gpu: 2"))
    assert "optim.base_lr: was" in train_here(photos, "run", BATCH, "--config", "shipped", "optim.base_lr=1", status=2)
    assert "optim.base_lr: was" in train_here(
        photos, "run", BATCH, "--config", shutil.copy(preset, "own.yaml"), status=2
    )
    output = train_here(photos, "run", BATCH, "--config", "shipped")
    assert "keeps its own optim.base_lr=0.02, train.batch_size_per_gpu=4" in output
    assert_identical(finished_run, "run")


def test_data_may_move_and_the_runs_own_config_resumes_it(photos):
    train_here(photos, "run", "--stop-at", 2)
    assert "Resuming at step 2" in here(
        "train", "--config", "run/config.yaml", "--data", shutil.copytree(photos, "moved"), "--device", "cpu"
    )


def test_the_micro_batch_may_shrink_but_the_global_batch_stays(photos):
    train_here(photos, "run", "--stop-at", 2)
    assert "train.batch_size_per_gpu: was 4, now 8" in train_here(photos, "run", "train.batch_size_per_gpu=8", status=2)
    output = train_here(photos, "run", "train.batch_size_per_gpu=2")
    assert "KoLeo" in output and "4 images (2 x 2)" in output


def test_no_resume_keeps_the_earlier_run(photos, finished_run):
    shutil.copytree(finished_run, "run")
    assert "Choose another --output-dir" in train_here(photos, "run", "--no-resume", "--init", "run", status=2)
    train_here(photos, "run", "--no-resume", "--steps", 2)
    assert len(metrics("run")) == 2
    assert (
        contents("run/earlier-1").items()
        >= {k: v for k, v in contents(finished_run).items() if k.name != ".lock"}.items()
    )
    shutil.rmtree("run/checkpoints")  # weights that can no longer be resumed are work too
    train_here(photos, "run", "--steps", 1)
    assert Path("run/earlier-2/teacher_checkpoint.pth").exists()


def test_a_users_own_folders_stay_where_they_are(photos, other_photos, tmp_path):
    shutil.copytree(other_photos, "eval")
    for more in ([], ["--no-resume"]):
        train_here(photos, tmp_path, "--val-data", "eval", "--steps", 1, *more)
    assert contents("eval") == contents(other_photos)


def test_other_validation_images_leave_the_best_teacher_alone(photos, other_photos):
    train_here(photos, "run", "--val-data", other_photos, "--stop-at", 2)
    best = Path("run/best_teacher_checkpoint.pth").read_bytes()
    train_here(photos, "run", "--stop-at", 3, "evaluation.knn_every=1")
    assert "% at step 8 to" in train_here(photos, "run", "--val-data", photos)
    assert Path("run/best_teacher_checkpoint.pth").read_bytes() == best
    assert Path("run/best_teacher_checkpoint.2.pth").exists()
    assert "at step 0: best_teacher_checkpoint.pth" in train_here(photos, "run", "--val-data", other_photos)


def test_eval_only_exports_no_random_weights(photos):
    assert "needs a checkpoint" in train_here(photos, "typo", "--eval-only", status=2)


def test_a_users_own_config_in_the_folder_is_not_overwritten(photos, tmp_path):
    shutil.copy(TINY, "config.yaml")
    train_here(photos, tmp_path, "--steps", 1)
    assert Path("config.yaml").read_bytes() == TINY.read_bytes() and Path("config.resolved.yaml").exists()


@pytest.mark.parametrize(
    "stored", sorted((ROOT / "tests" / "fixtures" / "formats").glob("v*")), ids=lambda path: path.name
)
def test_runs_stored_by_earlier_releases_open_and_resume(stored):
    shutil.copytree(stored, "run")
    assert read_weights("run").digest() == read_weights("run/checkpoints").digest()
    assert "Resuming at step 2" in here(
        "train", "--config", "run/config.yaml", "--output-dir", "run", "--device", "cpu"
    )
