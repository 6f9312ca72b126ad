"""Each block's gradient on the cards is that of fp32 on the CPU. Losses can agree while gradients do not."""

import functools

import pytest
import torch
from helpers import saved_tensors, tiny_config, train_here

from dinov2_win.diagnostics.cards import cosines_by_block, first_gradients
from dinov2_win.distributed.context import DistContext

pytestmark = pytest.mark.cuda

SETTINGS = ("student.depth=4", "train.num_workers=0", "evaluation.knn_every=0", "train.global_batch_size=8")
STARTS = {
    "trained": SETTINGS,
    # With the original's first LayerScale, a block's gradients are near the least that fp16 holds. The class tokens
    # then differ by less than any half precision resolves, so KoLeo has no gradient to compare.
    "fresh": (*SETTINGS, "student.layerscale=1e-5", "dino.koleo_loss_weight=0"),
}


@functools.cache
def on_the_cpu(photos, start):
    return first_gradients(DistContext(), tiny_config(*STARTS[start]), 2, str(photos))


def assert_alike(actual, expected):
    assert min(cosines_by_block(actual, expected).values()) > 0.999
    for name in (name for name in expected if name.endswith(("fc1.weight", "fc2.weight", "qkv.weight", "gamma"))):
        assert (actual[name] - expected[name]).norm() < 0.05 * expected[name].norm(), name


@pytest.mark.parametrize("fp16_sums", [False, True])
@pytest.mark.parametrize("start", STARTS)
def test_one_card_has_the_cpus_gradients(start, fp16_sums, photos):
    config = tiny_config(*STARTS[start], f"train.fp16_accumulation={fp16_sums}")
    actual = first_gradients(DistContext(torch.device("cuda", 0)), config, 2, str(photos))
    assert_alike(actual, on_the_cpu(photos, start))


@pytest.mark.parametrize(("strategy", "start"), [("ddp", "fresh"), ("fsdp_heads", "trained"), ("fsdp", "fresh")])
def test_two_cards_have_the_cpus_gradients(strategy, start, pair, photos, tmp_path):
    settings = (*STARTS[start], f"parallel.strategy={strategy}")
    output = pair.call(train_here, photos, tmp_path / "run", *settings, "--device", "cuda", "--stop-at", 1)[0]
    assert "Using fp16" in output

    actual = {name.removeprefix("exp_avg."): tensor for name, tensor in saved_tensors("run").items()}
    assert_alike(actual, on_the_cpu(photos, start))
