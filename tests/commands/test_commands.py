import importlib
import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TINY, command, here, run

from dinov2_win.__main__ import COMMANDS
from dinov2_win.config import parse_overrides
from dinov2_win.diagnostics import diagnosis
from dinov2_win.system import gpus


def test_commands_start_without_torch():
    imports = "; ".join(f"import dinov2_win.{name}" for name in COMMANDS)
    assert run([sys.executable, "-c", f"{imports}; import sys; print('torch' in sys.modules)"]).strip() == "False"
    assert set(COMMANDS) < set(run([sys.executable, "-m", "dinov2_win"]).split())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --config vits15", "preset: demo, finetune"),
        ("train --config demo --data nowhere", "does not exist"),
        ("train --config demo --steps 0", "above 0"),
        ("train --config demo optim.base_rl=1", "Did you mean optim.base_lr"),
        ("train --config demo --gpus 99", "--gpus 99"),
        ("train --config demo --nnodes 2", "--dist-url"),
        ("train --config demo --unheard-of", "--help"),
        ("export --weights nothing.pth --format hf --output-dir out", "no weights at"),
        ("embed --weights x --data . --output out.txt", ".npz or .csv"),
        ("visualize pca --data .", "--weights"),
    ],
)
def test_a_mistake_ends_with_one_message(words, message):
    assert message in here(*words.split(), status=2)


def test_the_originals_spellings_and_flags_after_overrides(photos):
    here(
        "train",
        "--config-file",
        TINY,
        f"train.dataset_path={photos}",
        "--output_dir",
        "run",
        "optim.epochs=1",
        "train.OFFICIAL_EPOCH_LENGTH=2",
        "--device",
        "cpu",
    )
    data = ("--train-dataset", photos, "--val-dataset", photos, "--output-dir", "run", "--device", "cpu")
    settings = Path("run/config.yaml").read_bytes()
    here("evaluate", "knn", "--config-file", "run/config.yaml", "--pretrained-weights", "run", *data, "--nb_knn", 3)
    assert Path("run/checkpoints/step_0000002").exists() and Path("run/config.yaml").read_bytes() == settings


def test_a_preset_without_data_is_a_trial_that_saves_nothing(tmp_path):
    output = here("train", "--config", TINY, "--device", "cpu")
    assert "This is a trial" in output and "images/s" in output and "GiB" in output
    assert list(tmp_path.iterdir()) == []


def test_the_demo_needs_no_arguments_and_prints_knn_before_and_after():
    output = here("train", "--config", "demo.yaml", "--steps", 3, "--device", "cpu", "evaluation.max_images=100")
    assert re.search(r"k-NN went from \d+\.\d+% before to \d+\.\d+% after", output) and "Expected time" in output
    assert Path("runs/demo-fashion_mnist/report.html").exists()


@pytest.mark.windows
def test_output_under_cp1252_never_raises():
    output = command(
        "train", "--config", "demo", "--data", "图像", status=2, env=os.environ | {"PYTHONIOENCODING": "cp1252"}
    )
    assert "\\u56fe\\u50cf does not exist" in output


def test_doctor_runs_real_checks_and_names_fixes():
    output = command(
        "doctor", "--device", "cpu", status=1, env=os.environ | {"RANK": "1", "GLOO_SOCKET_IFNAME": "127.0.0.1"}
    )
    assert "only a launcher should do: RANK" in output and "IP address 127.0.0.1" in output
    assert "ok       Two ranks add up" in output and "ok       Two ranks take a training step" in output


@pytest.mark.parametrize(
    ("source", "fix"),
    [
        ("raise OSError('[WinError 126] The specified module could not be found')", "Visual C++"),
        ("__version__ = '2.10.0+cpu'\nclass cuda: device_count = int", "2.11 or newer"),
        ("__version__ = '2.14.1+cpu'\nclass cuda: device_count = int", "cu130"),
    ],
    ids=["no runtime", "old", "CPU-only"],
)
def test_doctor_explains_an_unusable_torch(source, fix, monkeypatch):
    Path("torch.py").write_text(source)  # the child process finds this first
    monkeypatch.setattr(gpus, "find_gpus", lambda: (gpus.GPU("RTX 4090", 24564, "581.1", 8.9),))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert fix in list(diagnosis.findings("auto"))[-1].fix


@pytest.mark.parametrize(
    "sections", ["step", pytest.param("collectives loader memory scaling balance dry_run", marks=pytest.mark.slow)]
)
def test_the_benchmark_prints_and_writes_its_figures(sections):
    only = [f"--only={name}" for name in sections.split()]
    output = command("benchmark", "--config", TINY, "--device", "cpu", "--rounds", 1, "--json", "out.json", *only)
    written = json.loads(Path("out.json").read_text())
    assert all(row["value"] > 0 and row["name"] in output for name in sections.split() for row in written[name])


def test_every_command_in_the_manual_parses():
    text = "\n".join(path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    lines = re.findall(r"(?m)^dinov2-win (\w+)(.*)", text)
    assert len(lines) > 15
    for name, rest in lines:
        words = shlex.split(rest.replace("\\", "/"), comments=True)
        args = importlib.import_module(f"dinov2_win.{name}").build_parser().parse_intermixed_args(words)
        parse_overrides(getattr(args, "overrides", []))
