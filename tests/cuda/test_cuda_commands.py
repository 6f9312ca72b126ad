"""Every command besides `train` runs on the cards, and gives what it gives on the CPU."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, command, command_here, command_line, run
from PIL import Image

from dinov2_win import load_backbone

SIMULATOR = ROOT / "tests" / "cardsim" / "cardsim"
NO_WORKERS = "train.num_workers=0"


def read_features(path):
    with np.load(path) as stored:
        return list(stored["files"]), stored["features"]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "options",
    [
        "knn --nb-knn 3",
        "linear --epochs 2 --epoch-length 5 --batch-size 8 --learning-rates 0.1 1",
        "linear --quick --epochs 1 --batch-size 8 --learning-rates 0.1 1",
        "logreg --train-features-device cuda --max-train-iters 5",
    ],
    ids=["knn", "linear", "quick linear", "logreg"],
)
def test_evaluate_scores_as_the_cpu_does(options, pair, finished_run, photos, other_photos, tmp_path):
    data = ("--weights", finished_run, "--train-data", photos, "--val-data", other_photos, NO_WORKERS)
    pair.command("evaluate", *options.split(), *data, "--output-dir", tmp_path / "cards")
    command_here("evaluate", *options.split(), *data, "--output-dir", "cpu", "--device", "cpu")

    on_cards = json.loads(Path("cards/results.json").read_text())
    on_cpu = json.loads(Path("cpu/results.json").read_text())
    assert on_cpu["top1"] > 60  # chance is 33
    assert on_cards["top1"] == pytest.approx(on_cpu["top1"], abs=9)  # one of the twelve images


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("precision", "workers", "tolerance"), [("fp32", 0, 1e-3), ("fp16", 0, 5e-3), ("bf16", 0, 0.03), ("auto", 1, 0.03)]
)
def test_embed_gives_the_cpus_features(precision, workers, tolerance, pair, finished_run, photos, tmp_path):
    source = ("--weights", finished_run, "--data", photos, "--batch-size", 5)
    settings = (f"train.precision={precision}", f"train.num_workers={workers}")
    pair.command("embed", *source, *settings, "--output", tmp_path / "cards.npz")
    command_here("embed", *source, "--output", "cpu.npz", "--device", "cpu")

    names, actual = read_features("cards.npz")
    expected_names, expected = read_features("cpu.npz")
    assert names == expected_names
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["hub", "timm", "hf"])
def test_an_export_gives_the_runs_features_on_a_card(layout, finished_run):
    command_here("export", "--weights", finished_run, "--format", layout, "--output-dir", "exported")
    images = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        actual = load_backbone("exported").cuda()(images.cuda())
        torch.testing.assert_close(actual.cpu(), load_backbone(finished_run)(images), atol=2e-3, rtol=2e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["pca", "attention", "crops"])
def test_visualize_draws_the_cpus_picture(kind, finished_run, photos):
    source = ("--config", TINY) if kind == "crops" else ("--weights", finished_run)
    for device in ("cuda", "cpu"):
        command_here("visualize", kind, *source, "--data", photos, "--output", f"{device}.png", "--device", device)

    actual = np.asarray(Image.open("cuda.png"), dtype=float)
    expected = np.asarray(Image.open("cpu.png"), dtype=float)
    assert expected.std() > 20
    assert np.abs(actual - expected).mean() < 3  # of 255


@pytest.mark.cuda
def test_doctor_runs_a_kernel_on_each_card_and_trains():
    output = command("doctor", "--device", "cuda")
    for index in range(torch.cuda.device_count()):
        assert f"ok       Card {index} (" in output
    assert "ok       A step's gradients in fp16 agree" in output
    assert re.search(r"ViT-B \d\.\d times as fast", output)
    assert "ok       Two ranks take a training step" in output


def assert_figures(path, sections, output):
    written = json.loads(path.read_text())
    for section in sections:
        assert written[section]
        for row in written[section]:
            assert row["value"] > 0, row
            assert row["name"] in output


def benchmark_in_own_folder(*arguments):
    output = command_here("benchmark", "--config", TINY, "--device", "cuda", "--rounds", 1, *arguments)
    return Path("benchmark.json").resolve(), output


@pytest.mark.cuda
def test_the_benchmark_measures_memory_and_scaling(pair):
    path, output = pair.call(benchmark_in_own_folder, "--only=memory", "--only=scaling")[0]
    assert_figures(path, ["memory", "scaling"], output)


@pytest.mark.dry_run
def test_the_benchmark_measures_steps_and_collectives():
    """This is a dry run because both sections use tensors that a CPU would need minutes for."""
    options = ("--config", TINY, "--device", "cuda", "--rounds", 1, "--only=step", "--only=collectives")
    output = run([SIMULATOR, "--dry", *command_line("benchmark", *options)])
    assert_figures(Path("benchmark.json"), ["step", "collectives"], output)

    rows = json.loads(Path("benchmark.json").read_text())["step"]
    assert [row["name"] for row in rows if not row["projected"]] == ["launches for each image in it"]
    assert "ms, projected" in output
