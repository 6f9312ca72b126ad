"""A step's `state_dict` holds everything that later steps depend on."""

import pytest
import torch
from helpers import tiny_config

from dinov2_win.data.loading.loader import Loader
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.diagnostics.training_step import build_train_step
from dinov2_win.distributed.context import DistContext
from dinov2_win.training.train_state import split_state


@pytest.mark.parametrize("centering", ["centering", "sinkhorn_knopp"])
def test_a_loaded_state_continues_bit_for_bit(centering, photos):
    dist_ctx = DistContext()
    original = build_train_step(dist_ctx, tiny_config(f"train.centering={centering}"))
    restored = build_train_step(dist_ctx, tiny_config(f"train.centering={centering}", "train.seed=1"))

    def micro_batches_of(step):
        with Loader(open_dataset(str(photos)), original.config, dist_ctx.device, torch.float32, workers=0) as loader:
            return list(loader.stream([step], range(1)))

    for step in range(3):
        original(micro_batches_of(step))
    restored.load_state_dict(original.state_dict())

    for step in range(3, 6):
        assert restored(micro_batches_of(step)) == original(micro_batches_of(step))

    expected_tensors, expected_counters = split_state(original.state_dict())
    tensors, counters = split_state(restored.state_dict())
    assert counters["updates"] == 6
    assert counters == expected_counters
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
