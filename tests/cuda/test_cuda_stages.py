"""Adapters, frozen blocks, kept heads and distillation learn on two cards what they learn on the CPU."""

import numpy as np
import pytest
from helpers import metrics, saved_tensors, train_here
from stages import stage_settings
from updates import LOSS_TOLERANCES, saved_state

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize(
    ("stage", "strategy", "precision"),
    [
        ("adapters", "fsdp_heads", "bf16"),
        ("adapters", "fsdp", "fp16"),
        ("last block", "fsdp_full", "bf16"),
        ("high resolution", "ddp", "fp32"),
        ("distilled by heads", "fsdp", "bf16"),
        ("distilled features", "fsdp_full", "fp16"),
        ("distilled features", "fsdp_heads", "bf16"),
    ],
)
def test_a_stage_on_two_cards_follows_the_cpu(stage, strategy, precision, pair, photos, finished_run, tmp_path):
    settings = (
        *stage_settings(stage, finished_run),
        "--steps",
        5,
        "train.global_batch_size=8",
        "evaluation.knn_every=0",
    )
    train_here(photos, "cpu", *settings)
    on_cards = ("--device", "cuda", f"parallel.strategy={strategy}", f"train.precision={precision}")
    arguments = (photos, tmp_path / "cards", *settings, *on_cards, "train.num_workers=0")
    pair.call(train_here, *arguments, "parallel.stream_signals=false", "--stop-at", 3)
    pair.call(train_here, *arguments)

    assert saved_state("cards")["updates"] == 5
    assert saved_tensors("cards").keys() == saved_tensors("cpu").keys()
    for name in ("total_loss", "grad_norm_backbone"):
        actual, expected = ([row[name] for row in metrics(run)] for run in ("cards", "cpu"))
        np.testing.assert_allclose(actual, expected, rtol=3 * LOSS_TOLERANCES[precision])
