"""What all commands have in common: how they start, what they take, and how they report a mistake."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from helpers import ROOT, TINY, command, command_here, request, run

from dinov2_win.__main__ import COMMANDS
from dinov2_win.config import parse_overrides


def test_commands_start_without_torch():
    imports = "; ".join(f"import dinov2_win.{name}" for name in COMMANDS)
    output = run([sys.executable, "-c", f"{imports}; import sys; print('torch' in sys.modules)"])
    assert output.strip() == "False"


def test_the_package_lists_its_commands():
    output = run([sys.executable, "-m", "dinov2_win"])
    assert set(COMMANDS) < set(output.split())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --config vits15", "preset: demo, distill, finetune"),
        ("train --config demo --data nowhere", "does not exist"),
        ("train --config demo --steps 0", "1 or more"),
        ("train --config demo optim.base_rl=1", "Did you mean optim.base_lr"),
        ("train --config demo --gpus 99", "--gpus 99"),
        ("train --config demo --nnodes 2", "--dist-url"),
        ("train --config demo --unheard-of", "--help"),
        ("export --weights nothing.pth --format hf --output-dir out", "no weights at"),
        ("embed --weights x --data . --output out.txt", ".npz or .csv"),
        ("visualize pca --data .", "--weights"),
    ],
)
def test_a_mistake_ends_with_one_message(line, message):
    assert message in command_here(*line.split(), status=2)


def test_the_originals_spellings_and_flags_after_overrides(photos):
    dataset = f"train.dataset_path={photos}"
    length = ("optim.epochs=1", "train.OFFICIAL_EPOCH_LENGTH=2")
    command_here("train", "--config-file", TINY, dataset, "--output_dir", "run", *length, "--device", "cpu")

    data = ("--train-dataset", photos, "--val-dataset", photos, "--output-dir", "run", "--device", "cpu")
    settings = Path("run/config.yaml").read_bytes()
    command_here(
        "evaluate", "knn", "--config-file", "run/config.yaml", "--pretrained-weights", "run", *data, "--nb_knn", 3
    )
    assert Path("run/checkpoints/step_0000002").exists()
    assert Path("run/config.yaml").read_bytes() == settings


def test_a_preset_without_data_is_a_trial_that_saves_nothing(tmp_path):
    output = command_here("train", "--config", TINY, "--device", "cpu")
    assert "This is a trial" in output
    assert "images/s" in output
    assert "GiB" in output
    assert list(tmp_path.iterdir()) == []


def test_the_demo_needs_no_arguments_and_prints_knn_before_and_after():
    output = command_here(
        "train", "--config", "demo.yaml", "--steps", 3, "--device", "cpu", "evaluation.max_images=100"
    )
    assert re.search(r"k-NN went from \d+\.\d+% before to \d+\.\d+% after", output)
    assert "Expected time" in output
    assert Path("runs/demo-fashion_mnist/report.html").exists()


@pytest.mark.windows
def test_output_under_cp1252_never_raises():
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    output = command("train", "--config", "demo", "--data", "图像", status=2, env=environment)
    assert "\\u56fe\\u50cf does not exist" in output


def test_every_command_in_the_manual_parses():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    text = "\n".join(page.read_text("utf-8") for page in pages)
    lines = re.findall(r"(?m)^dinov2-win (\w+)(.*)", text.replace(" \\\n", " "))
    assert len(lines) > 15
    for name, rest in lines:
        words = shlex.split(rest.replace("\\", "/"), comments=True)
        parse_overrides(getattr(request(name, *words), "overrides", []))


def test_every_link_in_the_manual_leads_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r'(?<!")\]\((?!http)([\w./-]*)#?([\w-]*)\)', page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
                assert anchor in [re.sub(r"[^\w -]", "", own).replace(" ", "-") for own in headings], (page, anchor)
