"""Evaluation on cards gives what the CPU gives, also when memory is short."""

import json

import numpy as np
import pytest
import torch
from data_files import write_scenes
from helpers import command_here
from torch.overrides import TorchFunctionMode

from dinov2_win.system import hardware, transfer

pytestmark = pytest.mark.cuda

NO_WORKERS = "train.num_workers=0"
ON_ONE_CARD = ("--device", "cuda", "--nproc", 1, NO_WORKERS)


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
    data = ("--data", photos)
    pair.command("evaluate", "knn", "--weights", finished_run, *data, "--output-dir", tmp_path / "out", NO_WORKERS)
    pair.command("predict", "--model", tmp_path / "out", "--data", photos, "--output", tmp_path / "new.csv", NO_WORKERS)
    own, new = ((tmp_path / name).read_text().splitlines() for name in ("out/predictions.csv", "new.csv"))
    held_out = {line.rpartition(",")[0] for line in own}
    assert len(held_out) > 3
    assert held_out < set(new)


@pytest.fixture
def leave_free(monkeypatch):
    """Return a function that has other programs fill the card, but for so many MiB."""

    def leave_free(mib):
        torch.cuda.empty_cache()
        budget = torch.cuda.memory_reserved() + mib * 2**20
        monkeypatch.setattr(hardware, "free_memory", lambda *_: budget)

    yield leave_free
    torch.cuda.set_per_process_memory_fraction(1.0)


def test_on_a_nearly_full_card_features_are_computed_in_parts(leave_free, finished_run, photos):
    arguments = ("embed", "--weights", finished_run, "--data", photos, "--image-size", 128, "train.precision=fp32")
    arguments += ("data.cache_gb=0",)  # Otherwise the second command would compute nothing.
    assert "short of memory" not in command_here(*arguments, *ON_ONE_CARD, "--output", "whole.npz")
    leave_free(24)
    assert "short of memory" in command_here(*arguments, *ON_ONE_CARD, "--output", "parts.npz")
    np.testing.assert_allclose(np.load("parts.npz")["features"], np.load("whole.npz")["features"], atol=1e-4)


def test_no_command_takes_more_than_is_free_on_a_card(finished_run, photos, leave_free):
    inputs = ("--weights", finished_run, "--data", photos, "--image-size", 512)
    command_here("evaluate", "knn", *inputs[:4], "--output-dir", "model", "--device", "cpu")
    commands = [
        ("evaluate", "knn", *inputs, *ON_ONE_CARD),
        ("embed", *inputs, "--output", "a.npz", *ON_ONE_CARD),
        (
            "predict",
            "--model",
            "model",
            "--data",
            photos,
            "--output",
            "a.csv",
            "evaluation.image_size=512",
            *ON_ONE_CARD,
        ),
        ("visualize", "attention", *inputs, "--device", "cuda"),
    ]
    for words in commands:
        torch.cuda.set_per_process_memory_fraction(1.0)
        leave_free(0)
        assert "Close other programs" in command_here(*words, status=1)


class WithoutPageLocking(TorchFunctionMode):
    """A system that has no more memory to page-lock."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is torch.Tensor.pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return function(*arguments, **keywords or {})


def test_a_batch_that_cannot_be_pinned_still_arrives(printed):
    device = torch.device("cuda", 0)
    for upload in (transfer.upload, transfer.upload_beside_kernels):
        array = np.arange(1000)
        with WithoutPageLocking():
            uploaded = upload(array, device)
        array[:] = 0  # Callers reuse their buffers at once.
        assert uploaded.device == device
        assert uploaded.tolist() == list(range(1000))
    assert printed().count("cannot be page-locked") == 1


def test_fine_tuning_on_two_cards_follows_the_cpu(pair, finished_run, tmp_path):
    data = ("--data", write_scenes(tmp_path / "data"), "train.batch_size_per_gpu=2", "train.global_batch_size=4")
    arguments = ("fit", "--weights", finished_run, *data, "--train-backbone", "--steps", 2, NO_WORKERS)
    command_here(*arguments, "--output-dir", "cpu", "--device", "cpu")
    pair.command(*arguments, "--output-dir", tmp_path / "cards")
    on_cards, on_cpu = (json.loads((tmp_path / name / "results.json").read_text()) for name in ("cards", "cpu"))
    for model in ("frozen", "fine_tuned"):
        assert on_cards[model]["miou"] == pytest.approx(on_cpu[model]["miou"], abs=3)
