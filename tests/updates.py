"""Checks that a run of tiny.yaml really learned, and learned what another run did."""

from pathlib import Path

import numpy as np
import torch
from helpers import losses, saved_tensors, tiny_config

from dinov2_win.methods.encoders import BackboneWithHeads
from dinov2_win.storage import checkpoints

LOSS_TOLERANCES = {"fp32": 1e-3, "fp16": 0.01, "bf16": 0.05}  # the largest difference of a loss from that in fp32
MOVEMENT_TOLERANCES = {"fp32": 0.01, "fp16": 0.03, "bf16": 0.1}  # the relative error of the weights' movement


def saved_state(run):
    """Return the counters in the newest checkpoint."""
    return checkpoints.newest(Path(run) / "checkpoints").state


def movement(run, network):
    """Return how far each weight of the student or the teacher has come since the start, as one vector."""
    config = tiny_config()
    saved = saved_tensors(run)
    torch.manual_seed(config.train.seed)
    initial = BackboneWithHeads(config.architecture, config.head_shapes).state_dict()
    # The keys' bias has no true gradient, so Adam moves it by rounding errors alone.
    names = [name for name in initial if not name.endswith("qkv.bias")]
    return torch.cat([(saved[f"{network}.{name}"] - initial[name]).flatten() for name in names])


def assert_follows(run, fp32_run, precision):
    """Check that `run` skipped no step, kept its weights in fp32, and learned what `fp32_run` did."""
    assert saved_state(run)["updates"] == saved_state(fp32_run)["step"]
    assert {tensor.dtype for tensor in saved_tensors(run).values()} == {torch.float32}
    np.testing.assert_allclose(losses(run), losses(fp32_run), rtol=0, atol=LOSS_TOLERANCES[precision])
    for network in ("student", "teacher"):
        actual = movement(run, network)
        expected = movement(fp32_run, network)
        assert (actual - expected).norm() < MOVEMENT_TOLERANCES[precision] * expected.norm(), network
