"""A run resolves its precision once, loses no step to fp16, and gives fp16 up if that overflows."""

import pytest
import torch
from helpers import metrics, train_here
from updates import assert_follows, saved_state

from dinov2_win.kernels.layer_scale import Folding, scaled_linear
from dinov2_win.kernels.packing import UNSCALED
from dinov2_win.methods.dinov2 import DINOv2
from dinov2_win.system import card_speed, hardware
from dinov2_win.training.start.resume import precision_to_keep

SETTINGS = ("train.global_batch_size=12", "evaluation.knn_every=0")


@pytest.mark.parametrize(
    ("capability", "fp16_speed", "precision"),
    [((8, 9), 2, "fp16"), ((7, 5), 6, "fp16"), ((7, 5), 0.2, "fp32"), ((6, 1), 1, "fp32")],
    ids=["RTX 40", "RTX 20", "GTX 16", "GTX 10"],
)
def test_a_card_gets_the_best_precision_that_it_has(monkeypatch, capability, fp16_speed, precision):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(card_speed, "product_flops", lambda _, dtype: fp16_speed if dtype == torch.float16 else 1)
    assert card_speed.best_precision(torch.device("cuda")) == precision


def test_the_weakest_card_decides_the_precision():
    assert hardware.common_precision(["fp16", "fp32", "fp16"]) == "fp32"


@pytest.mark.parametrize(
    ("stored", "stored_on", "best", "has_bf16", "kept"),
    [
        ("bf16", "cuda", "fp16", True, "bf16"),
        ("bf16", "cuda", "fp16", False, None),
        ("fp32", "cuda", "fp16", True, "fp32"),
        ("fp32", "cpu", "fp16", True, None),
        ("fp16", "cuda", "fp32", False, None),
    ],
)
def test_a_resumed_run_keeps_its_precision_on_cards_that_suit_it(stored, stored_on, best, has_bf16, kept):
    record = {"settled": {"train.precision": stored}} | {"device_type": stored_on}
    assert precision_to_keep(record, "cuda", best, has_bf16) == kept


def test_a_run_stores_what_auto_came_to(finished_run):
    assert saved_state(finished_run)["settings"]["settled"]["train.precision"] == "fp32"


@pytest.mark.parametrize("good_steps", [0, 3])
def test_an_overflow_in_the_forward_pass_moves_a_run_to_bf16_for_good(good_steps, photos, finished_run, monkeypatch):
    loss = DINOv2.loss

    def loss_past_fp16(method, batch, targets):
        if len(metrics("run")) >= good_steps:
            batch.crops[0] = batch.crops[0] * 2.0**10 * 2.0**10 / 2.0**10 / 2.0**10
        return loss(method, batch, targets)

    monkeypatch.setattr(DINOv2, "loss", loss_past_fp16)
    output = train_here(photos, "run", *SETTINGS, "train.precision=fp16", "--stop-at", 5)
    assert f"Step {good_steps + 1} overflows fp16" in output
    assert "Using bf16" in output

    assert "Using fp16" not in train_here(photos, "run", *SETTINGS, "train.precision=fp16")
    assert_follows("run", finished_run, "bf16")


@pytest.mark.parametrize("size", [1.0, 1e-5])
def test_layerscale_folded_in_fp16_keeps_values_and_gradients(size):
    torch.manual_seed(0)
    inputs = [torch.randn(9, 64), 0.02 * torch.randn(16, 64), 0.02 * torch.randn(16), size * (1 + torch.rand(16))]
    exact = [tensor.half().double().requires_grad_() for tensor in inputs]
    half = [tensor.half().requires_grad_() for tensor in inputs]
    upstream = 1000 * torch.randn(9, 16)

    x, weight, bias, gamma = exact
    expected = gamma * (x @ weight.T + bias)
    actual = scaled_linear(*half, UNSCALED, Folding())
    for output in (expected, actual):
        output.backward(upstream.to(output.dtype))

    pairs = [(actual, expected), *((ours.grad, theirs.grad) for ours, theirs in zip(half, exact))]
    for ours, theirs in pairs:
        assert (ours - theirs).norm() < 0.01 * theirs.norm()
