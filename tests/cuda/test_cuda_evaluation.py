"""Segmentation and prediction on two cards give what the CPU gives."""

import json

import pytest
from data_files import write_scenes
from helpers import command_here

pytestmark = pytest.mark.cuda

NO_WORKERS = "train.num_workers=0"


@pytest.mark.parametrize("method", [["--quick"], ["--steps", 6, "--batch-size", 4]], ids=["knn", "linear"])
def test_segmentation_on_cards_follows_the_cpu(method, pair, finished_run, tmp_path):
    root = write_scenes(tmp_path / "data")
    arguments = ("evaluate", "segmentation", "--weights", finished_run, "--data", root, *method, NO_WORKERS)
    command_here(*arguments, "--output-dir", "cpu", "--device", "cpu")
    pair.command(*arguments, "--output-dir", tmp_path / "cards")
    on_cards, on_cpu = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("cards", "cpu"))
    assert on_cards["miou"] == pytest.approx(on_cpu["miou"], abs=0.5)

    pair.command("predict", "--model", tmp_path / "cards", "--data", root, "--output", tmp_path / "masks", NO_WORKERS)
    own_masks = tmp_path / "cards" / "predictions_segmentation"
    for mask in own_masks.rglob("*.png"):
        assert (tmp_path / "masks" / mask.relative_to(own_masks)).read_bytes() == mask.read_bytes()


def test_predict_on_cards_repeats_the_evaluation(pair, finished_run, photos, tmp_path):
    data = ("--train-data", photos, "--val-data", photos)
    pair.command("evaluate", "knn", "--weights", finished_run, *data, "--output-dir", tmp_path / "out", NO_WORKERS)
    pair.command("predict", "--model", tmp_path / "out", "--data", photos, "--output", tmp_path / "new.csv", NO_WORKERS)
    own, new = ((tmp_path / name).read_text().splitlines() for name in ("out/predictions.csv", "new.csv"))
    assert [line.rpartition(",")[0] for line in own] == new
