"""Which changes a paused run accepts when it resumes, and which it refuses."""

import re
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, TINY, assert_identical, command_here, train_here
from run_files import SAME_BATCH, contents

from dinov2_win.config import loading
from dinov2_win.storage import checkpoints
from dinov2_win.storage.reading import read_weights

STORED_RUNS = sorted((ROOT / "tests" / "fixtures" / "formats").glob("v*"))


def test_a_resume_that_differs_is_refused_with_the_differences(photos, other_photos, finished_run):
    shutil.copytree(finished_run, "run")
    before = contents("run/checkpoints")
    output = train_here(other_photos, "run", "--steps", 9, "student.depth=3", "train.log_every=5", status=2)

    differences = re.findall(r"(?m)^  (.*?):", output)
    assert set(differences) == {"student.depth", "train.steps", "the data"}
    assert contents("run/checkpoints") == before


def test_a_key_that_is_newer_than_the_checkpoint_has_its_default(photos, finished_run):
    train_here(photos, "run", SAME_BATCH, "--stop-at", 2)
    old = checkpoints.newest(Path("run/checkpoints"))
    for kind in ("asked", "settled"):
        del old.state["settings"][kind]["optim.adamw_beta1"]
    checkpoints.write(old.folder.parent, 2, old.state, list(old.tensors()), keep=2)

    refusal = train_here(photos, "run", SAME_BATCH, "optim.adamw_beta1=0.5", status=2)
    assert "optim.adamw_beta1: was 0.9" in refusal

    train_here(photos, "run", SAME_BATCH, "--stop-at", 4)
    train_here(photos, "run", SAME_BATCH)
    assert_identical(finished_run, "run")


def test_a_changed_preset_leaves_a_paused_run_as_it_was(photos, finished_run, monkeypatch, tmp_path):
    (tmp_path / "presets").mkdir()
    preset = Path(shutil.copy(TINY, "presets/shipped.yaml"))
    monkeypatch.setattr(loading, "PRESETS", tmp_path / "presets")
    train_here(photos, "run", SAME_BATCH, "--config", "shipped", "--stop-at", 2)
    preset.write_text(TINY.read_text().replace("base_lr: 0.02", "base_lr: 1").replace("gpu: 4", "gpu: 2"))

    # The same change is refused if the user asks for it, on the command line or in a file of their own.
    refusal = train_here(photos, "run", SAME_BATCH, "--config", "shipped", "optim.base_lr=1", status=2)
    assert "optim.base_lr: was" in refusal
    shutil.copy(preset, "own.yaml")
    refusal = train_here(photos, "run", SAME_BATCH, "--config", "own.yaml", status=2)
    assert "optim.base_lr: was" in refusal

    output = train_here(photos, "run", SAME_BATCH, "--config", "shipped")
    assert "keeps its own optim.base_lr=0.02, train.batch_size_per_gpu=4" in output
    assert_identical(finished_run, "run")


def test_data_may_move_and_the_runs_own_config_resumes_it(photos):
    train_here(photos, "run", "--stop-at", 2)
    shutil.copytree(photos, "moved")
    output = command_here("train", "--config", "run/config.yaml", "--data", "moved", "--device", "cpu")
    assert "Resuming at step 2" in output


def test_the_micro_batch_may_shrink_but_the_global_batch_stays(photos):
    train_here(photos, "run", "--stop-at", 2)
    refusal = train_here(photos, "run", "train.batch_size_per_gpu=8", status=2)
    assert "train.batch_size_per_gpu: was 4, now 8" in refusal

    output = train_here(photos, "run", "train.batch_size_per_gpu=2")
    assert "KoLeo" in output
    assert "4 images (2 x 2)" in output


@pytest.mark.parametrize("stored", STORED_RUNS, ids=lambda path: path.name)
def test_runs_stored_by_earlier_releases_open_and_resume(stored):
    shutil.copytree(stored, "run")
    assert read_weights("run").digest() == read_weights("run/checkpoints").digest()

    output = command_here("train", "--config", "run/config.yaml", "--output-dir", "run", "--device", "cpu")
    assert "Resuming at step 2" in output
