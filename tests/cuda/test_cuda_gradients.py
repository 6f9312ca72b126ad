"""Each block's gradient on the cards is that of fp32 on the CPU. Losses can agree while gradients do not."""

import functools

import pytest
import torch
from helpers import saved_tensors, tiny_config, train_here

from dinov2_win.diagnostics.cards import cosines_by_block, first_gradients
from dinov2_win.distributed.context import DistContext

pytestmark = pytest.mark.cuda

# With the original's first LayerScale, a block's gradients are near the least that fp16 holds.
SETTINGS = ("student.depth=4", "train.num_workers=0", "evaluation.knn_every=0", "train.global_batch_size=8")
LAYERSCALES = (0.5, 1e-5)


@functools.cache
def on_the_cpu(photos, layerscale):
    return first_gradients(DistContext(), tiny_config(*SETTINGS, f"student.layerscale={layerscale}"), 2, str(photos))


def assert_alike(actual, expected):
    assert min(cosines_by_block(actual, expected).values()) > 0.999
    for name in (name for name in expected if name.endswith(("fc1.weight", "fc2.weight", "qkv.weight", "gamma"))):
        assert (actual[name] - expected[name]).norm() < 0.05 * expected[name].norm(), name


@pytest.mark.parametrize("layerscale", LAYERSCALES)
def test_one_card_has_the_cpus_gradients(layerscale, photos):
    config = tiny_config(*SETTINGS, f"student.layerscale={layerscale}")
    actual = first_gradients(DistContext(torch.device("cuda", 0)), config, 2, str(photos))
    assert_alike(actual, on_the_cpu(photos, layerscale))


@pytest.mark.parametrize(("strategy", "layerscale"), [("ddp", 1e-5), ("fsdp_heads", 0.5), ("fsdp", 1e-5)])
def test_two_cards_have_the_cpus_gradients(strategy, layerscale, pair, photos, tmp_path):
    settings = (*SETTINGS, f"student.layerscale={layerscale}", f"parallel.strategy={strategy}")
    output = pair.call(train_here, photos, tmp_path / "run", *settings, "--device", "cuda", "--stop-at", 1)[0]
    assert "Using fp16" in output

    actual = {name.removeprefix("exp_avg."): tensor for name, tensor in saved_tensors("run").items()}
    assert_alike(actual, on_the_cpu(photos, layerscale))
