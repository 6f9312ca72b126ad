"""Checks that a run of tiny.yaml really learned, and learned what another run did."""

from pathlib import Path
from unittest import mock

import numpy as np
import torch
from helpers import losses, saved_tensors, tiny_config

from dinov2_win.method.network import BackboneWithHeads
from dinov2_win.training import loss_scaler
from dinov2_win.training.loss_scaler import LossScaler
from dinov2_win.weights import checkpoints

# For each precision: the largest difference of a loss from fp32's, and the relative error of the weights' movement.
TOLERANCES = {"fp32": (1e-3, 0.01), "fp16": (0.01, 0.03), "bf16": (0.05, 0.1)}


def settled_loss_scale():
    """Start fp16 at a scale that does not overflow. From the usual one, a run of eight steps skips them all."""
    return mock.patch.object(loss_scaler, "_INITIAL_SCALE", 16.0)


def saved_state(run):
    return checkpoints.newest(Path(run) / "checkpoints").state


def movement(run, side):
    """Return how far each weight of the student or the teacher has come since the start, as one vector."""
    config, saved = tiny_config(), saved_tensors(run)
    torch.manual_seed(config.train.seed)
    initial = BackboneWithHeads(config).state_dict()
    # The keys' bias has no true gradient, so Adam moves it by rounding errors alone.
    names = [name for name in initial if not name.endswith("qkv.bias")]
    return torch.cat([(saved[f"{side}.{name}"] - initial[name]).flatten() for name in names])


def assert_follows(run, fp32_run, precision):
    loss_tolerance, movement_tolerance = TOLERANCES[precision]
    assert saved_state(run)["updates"] == saved_state(fp32_run)["step"]
    assert {tensor.dtype for tensor in saved_tensors(run).values()} == {torch.float32}
    np.testing.assert_allclose(losses(run), losses(fp32_run), rtol=0, atol=loss_tolerance)
    for side in ("student", "teacher"):
        found, expected = movement(run, side), movement(fp32_run, side)
        assert (found - expected).norm() < movement_tolerance * expected.norm(), side


def assert_found_its_loss_scale(run, at_least):
    """Each step of an fp16 run either halved the scale or updated the weights, and `at_least` did the latter."""
    state = saved_state(run)
    assert at_least <= state["updates"] < state["step"]
    assert state["guard"]["scale"] == LossScaler(enabled=True).scale / 2 ** (state["step"] - state["updates"])
    for side in ("student", "teacher"):
        assert movement(run, side).isfinite().all()
        assert movement(run, side).count_nonzero() > 0.9 * movement(run, side).numel()
