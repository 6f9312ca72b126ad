"""What each release stored still opens, and its paused work ends where that release would have ended it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, here, metrics, saved_tensors
from safetensors.torch import load_file

from dinov2_win.config import loading
from dinov2_win.evaluation.classifiers import Classifiers, saved_state
from dinov2_win.weights import checkpoints

RELEASES = sorted((ROOT / "tests" / "fixtures" / "releases").iterdir())


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path):
    """Each test works in a copy of what one release recorded."""
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def finish_in_two_resumes(name):
    recorded = json.loads(Path(name, "run.json").read_text())
    arguments, step = recorded["arguments"].split(), recorded["paused_at"]
    shutil.copytree(f"{name}/paused", "run")
    first = here("train", *arguments, "--stop-at", step + 2)
    second = here("train", *arguments)
    assert f"Resuming at step {step}" in first
    assert f"Resuming at step {step + 2}" in second
    return recorded["end"], first + second


def assert_ends_as_recorded(name, end, tolerance):
    """The weights may be off by `tolerance` of the way that they have moved since the pause."""
    state = checkpoints.newest(Path("run/checkpoints")).state
    assert {key: state[key] for key in ("step", "updates", "guard")} == {
        key: end[key] for key in ("step", "updates", "guard")
    }
    np.testing.assert_allclose([row["total_loss"] for row in metrics("run")], end["losses"], rtol=tolerance / 10)

    start, found, expected = saved_tensors(f"{name}/paused"), saved_tensors("run"), load_file(f"{name}/end.safetensors")
    for part in ("teacher.", "student.", "centre."):
        # The key's bias has no effect, so its gradient is pure rounding, which AdamW turns into full steps.
        keys = [key for key in expected if key.startswith(part) and not key.endswith("qkv.bias")]
        error = torch.cat([(found[key] - expected[key]).flatten() for key in keys])
        movement = torch.cat([(expected[key] - start[key]).flatten() for key in keys])
        assert error.norm() <= tolerance * movement.norm(), part


@pytest.mark.parametrize(("name", "tolerance"), [("scratch", 1e-3), ("continued", 1e-3), ("fp16", 5e-2)])
def test_a_paused_run_resumes_twice_and_ends_where_its_release_would_have(name, tolerance):
    end, _ = finish_in_two_resumes(name)
    assert_ends_as_recorded(name, end, tolerance)
    paused = checkpoints.newest(Path(name, "paused/checkpoints")).state
    assert end["updates"] >= paused["updates"] + 6 > 6


def test_the_score_from_before_training_outlasts_an_upgrade():
    _, output = finish_in_two_resumes("scratch")
    assert f"k-NN went from {metrics('run')[0]['knn_top1']:.2f}% before" in output
    assert [path.name for path in Path("run").glob("best_*")] == ["best_teacher_checkpoint.pth"]


def test_a_run_keeps_the_preset_that_it_began_with(monkeypatch):
    presets = Path(shutil.copytree(loading.PRESETS, "presets")).resolve()
    text = (presets / "finetune.yaml").read_text()
    (presets / "finetune.yaml").write_text(text.replace("optim:\n", "optim:\n  adamw_beta1: 0.5\n"))
    monkeypatch.setattr(loading, "PRESETS", presets)
    end, output = finish_in_two_resumes("continued")
    assert output.count("The preset finetune has changed") == 2 and "optim.adamw_beta1=0.9" in output
    assert_ends_as_recorded("continued", end, 1e-3)


def test_another_preset_is_no_changed_preset():
    arguments = json.loads(Path("continued/run.json").read_text())["arguments"]
    shutil.copytree("continued/paused", "run")
    assert "optim.backbone_lr_mult: was 0.1" in here(
        "train", *arguments.replace("finetune", "vits14").split(), status=2
    )


def test_a_paused_probe_resumes_twice_and_ends_where_its_release_would_have(monkeypatch):
    recorded = json.loads(Path("probe/probe.json").read_text())
    Path("scores").mkdir()
    path = Path(shutil.copy("probe/paused.safetensors", "scores/linear_classifiers.safetensors"))
    step, save = saved_state(path)["step"], Classifiers.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Classifiers, "save", save_and_stop)
        assert f"probe at step {step}." in here("evaluate", *recorded["arguments"].split(), status=130)
    assert f"probe at step {step + 3}." in here("evaluate", *recorded["arguments"].split())
    torch.testing.assert_close(load_file(path), load_file("probe/end.safetensors"), atol=1e-5, rtol=1e-3)
    assert json.loads(Path("scores/results.json").read_text())["top1"] == recorded["top1"]


@pytest.mark.parametrize(
    "weights",
    ["scratch/paused", "scratch/paused/checkpoints", "exports/hub", "exports/timm", "exports/hf"],
)
def test_stored_weights_give_the_stored_features(weights):
    here("embed", "--weights", weights, "--data", "val", "--output", "new.npz", "--device", "cpu")
    with np.load("new.npz") as new, np.load("features.npz") as old:
        assert set(old) <= set(new)
        np.testing.assert_array_equal(new["files"], old["files"])
        np.testing.assert_allclose(new["features"], old["features"], atol=1e-5)


@pytest.mark.parametrize("layout", ["hub", "timm", "hf"])
def test_a_stored_export_can_be_repeated(layout):
    output = here("export", "--weights", "scratch/paused", "--format", layout, "--output-dir", f"exports/{layout}")
    assert "Exported" in output
