"""What each release stored still opens, and its paused work ends where that release would have ended it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from data_files import read_table
from helpers import ROOT, command_here, metrics, saved_tensors
from PIL import Image
from safetensors.torch import load_file

from dinov2_win.config import loading
from dinov2_win.evaluation.classification.linear_grid import Classifiers, read_classifiers
from dinov2_win.storage import checkpoints

RELEASES = sorted((ROOT / "tests" / "fixtures" / "releases").iterdir())


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    """Each test works in a copy of what one release recorded."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def read_json(path):
    return json.loads(Path(path).read_text())


def latest_state(run_folder):
    return checkpoints.newest(Path(run_folder, "checkpoints")).state


def finish_in_two_resumes(name):
    """Finish a copy of the recorded run `name` in the folder "run", and return what was printed."""
    recorded = read_json(f"{name}/run.json")
    arguments = recorded["arguments"].split()
    paused_at = recorded["paused_at"]
    shutil.copytree(f"{name}/paused", "run")

    first_output = command_here("train", *arguments, "--stop-at", paused_at + 2)
    second_output = command_here("train", *arguments)

    assert f"Resuming at step {paused_at}" in first_output
    assert f"Resuming at step {paused_at + 2}" in second_output
    return first_output + second_output


def assert_ends_as_recorded(name, tolerance):
    """Compare "run" with the recorded end. Weights may be off by `tolerance` of how far they moved since the pause."""
    recorded_end = read_json(f"{name}/run.json")["end"]
    state = latest_state("run")
    for key in ("step", "updates", "guard"):
        assert state[key] == recorded_end[key], key
    losses = [row["total_loss"] for row in metrics("run")]
    np.testing.assert_allclose(losses, recorded_end["losses"], rtol=tolerance / 10)

    paused = saved_tensors(f"{name}/paused")
    actual = saved_tensors("run")
    expected = load_file(f"{name}/end.safetensors")
    for part in ("teacher.", "student.", "centre."):
        # The key's bias has no effect, so its gradient is pure rounding, which AdamW turns into full steps.
        keys = [key for key in expected if key.startswith(part) and not key.endswith("qkv.bias")]
        error = torch.cat([(actual[key] - expected[key]).flatten() for key in keys])
        movement = torch.cat([(expected[key] - paused[key]).flatten() for key in keys])
        assert error.norm() <= tolerance * movement.norm(), part


@pytest.mark.parametrize(("name", "tolerance"), [("scratch", 1e-3), ("continued", 1e-3), ("fp16", 5e-2)])
def test_a_paused_run_resumes_twice_and_ends_as_recorded(name, tolerance):
    finish_in_two_resumes(name)
    assert_ends_as_recorded(name, tolerance)

    # The comparison says something only if the optimizer made updates both before and after the pause.
    updates_at_pause = latest_state(f"{name}/paused")["updates"]
    assert updates_at_pause > 0
    assert latest_state("run")["updates"] >= updates_at_pause + 6


@pytest.mark.parametrize("name", ["held_out", "tiles", "masks"])
def test_a_paused_run_keeps_its_images_though_a_new_one_would_choose_others(name):
    if not Path(name).exists():
        pytest.skip("the release had no such runs")
    output = finish_in_two_resumes(name)
    assert_ends_as_recorded(name, 1e-3)
    assert "changed data" not in output
    assert ("% before to" in output) == (name != "tiles")
    assert ("That overlap flatters" in output) == (name == "held_out")  # Its split went through subjects' folders.


@pytest.mark.parametrize("protocol", ["knn", "logreg", "segmentation"])
def test_a_stored_predictor_predicts_as_it_did(protocol):
    if not Path("predictors").exists():
        pytest.skip("the release had no predictors")
    model = ("--model", f"predictors/{protocol}.safetensors", "--data", "deep", "data.stack_slices=false")
    if protocol == "segmentation":
        command_here("predict", *model, "--output", "new")
        for old in sorted(Path("predictors/segmentation").glob("*.png")) or [Path("none recorded")]:
            np.testing.assert_array_equal(Image.open(Path("new", old.name)), Image.open(old))
    else:
        command_here("predict", *model, "--output", "new.csv")
        for new, old in zip(read_table("new.csv"), read_table(f"predictors/{protocol}.csv"), strict=True):
            assert float(new.pop("probability")) == pytest.approx(float(old.pop("probability")), abs=1e-3)
            assert new == old


def test_the_score_from_before_training_outlasts_an_upgrade():
    output = finish_in_two_resumes("scratch")

    first_score = metrics("run")[0]["knn_top1"]
    assert f"k-NN went from {first_score:.2f}% before" in output
    assert [path.name for path in Path("run").glob("best_*")] == ["best_teacher_checkpoint.pth"]


def test_a_run_keeps_the_preset_that_it_began_with(monkeypatch):
    presets = Path("presets").resolve()
    shutil.copytree(loading.PRESETS, presets)
    preset = presets / "finetune.yaml"
    preset.write_text(preset.read_text().replace("optim:\n", "optim:\n  adamw_beta1: 0.5\n"))
    monkeypatch.setattr(loading, "PRESETS", presets)

    output = finish_in_two_resumes("continued")

    assert output.count("The preset finetune has changed") == 2
    assert "optim.adamw_beta1=0.9" in output
    assert_ends_as_recorded("continued", tolerance=1e-3)


def test_another_preset_is_refused_and_not_taken_for_a_changed_one():
    arguments = read_json("continued/run.json")["arguments"].replace("finetune", "vits14").split()
    shutil.copytree("continued/paused", "run")

    assert "optim.backbone_lr_mult: was 0.1" in command_here("train", *arguments, status=2)


def test_a_paused_probe_resumes_twice_and_ends_as_recorded(monkeypatch):
    recorded = read_json("probe/probe.json")
    arguments = recorded["arguments"].split()
    path = Path("scores/linear_classifiers.safetensors")
    path.parent.mkdir()
    shutil.copy("probe/paused.safetensors", path)
    paused_at = read_classifiers(path, advice="").state["step"]
    save = Classifiers.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Classifiers, "save", save_and_stop)
        assert f"probe at step {paused_at}." in command_here("evaluate", *arguments, status=130)
    assert f"probe at step {paused_at + 3}." in command_here("evaluate", *arguments)

    torch.testing.assert_close(load_file(path), load_file("probe/end.safetensors"), atol=1e-5, rtol=1e-3)
    assert read_json("scores/results.json")["top1"] == recorded["top1"]


@pytest.mark.parametrize(
    "weights",
    ["scratch/paused", "scratch/paused/checkpoints", "exports/hub", "exports/timm", "exports/hf"],
)
def test_stored_weights_give_the_stored_features(weights):
    command_here("embed", "--weights", weights, "--data", "val", "--output", "new.npz", "--device", "cpu")

    with np.load("new.npz") as new, np.load("features.npz") as old:
        assert set(old) <= set(new)
        np.testing.assert_array_equal(new["files"], old["files"])
        np.testing.assert_allclose(new["features"], old["features"], atol=1e-5)


@pytest.mark.parametrize("layout", ["hub", "timm", "hf"])
def test_a_stored_export_can_be_repeated(layout):
    output = command_here(
        "export", "--weights", "scratch/paused", "--format", layout, "--output-dir", f"exports/{layout}"
    )
    assert "Exported" in output
