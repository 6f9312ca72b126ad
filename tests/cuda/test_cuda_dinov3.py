"""A DINOv3 whose activations are beyond fp16 trains and embeds rightly, with no setting."""

import numpy as np
import pytest
from dinov3_models import save_small
from helpers import ROOT, command_here, command_line, losses, run, train_arguments, train_here


@pytest.mark.simulator
def test_on_a_card_without_bf16(photos):
    def on_a_2070(name, *arguments):
        return run(
            [ROOT / "tests/cardsim/cardsim", "--cards", "2070", *command_line(name, *arguments, "--device=cuda")]
        )

    settings = ("--init", save_small("dinov3", is_beyond_fp16=True), "--steps", 2, "train.num_workers=0")
    train_here(photos, "cpu", *settings)
    printed = on_a_2070("train", *train_arguments(photos, "card", *settings))
    assert "Using fp32" in printed and "overflow" not in printed
    np.testing.assert_allclose(losses("card"), losses("cpu"), atol=1e-3)

    images = ("--weights", "dinov3", "--data", photos, "--image-size", 16, "train.num_workers=0")
    command_here("embed", *images, "--output", "cpu.npz", "--device", "cpu")
    assert "not finite" not in on_a_2070("embed", *images, "--output", "card.npz")
    np.testing.assert_allclose(np.load("card.npz")["features"], np.load("cpu.npz")["features"], atol=1e-3)


@pytest.mark.cuda
def test_anchored_on_two_cards(pair, photos, tmp_path):
    weights = save_small(tmp_path / "dinov3", is_beyond_fp16=True)
    settings = (
        "--init",
        weights,
        "--steps",
        2,
        "gram.loss_weight=1",
        "train.global_batch_size=8",
        "train.num_workers=0",
    )
    train_here(photos, "cpu", *settings)
    printed = pair.call(
        train_here, photos, tmp_path / "cards", *settings, "--device", "cuda", "parallel.strategy=fsdp"
    )[0]
    assert "Using fp16" not in printed
    np.testing.assert_allclose(losses("cards"), losses("cpu"), atol=0.1)
