"""Steps at the edge of what the formulas allow."""

import json
import math

import numpy as np
import pytest
import torch
from helpers import metrics, on_ranks, saved_tensors, tiny_config, train_here
from PIL import Image

from dinov2_win.data.loader import Loader
from dinov2_win.data.specs import open_dataset
from dinov2_win.errors import UserError
from dinov2_win.method.targets import StepLogits, sinkhorn_knopp
from dinov2_win.model.head import FactoredLogits
from dinov2_win.training import train_state
from dinov2_win.training.loss_scaler import LossScaler
from dinov2_win.training.planner import Plan
from dinov2_win.training.schedules import schedule_at
from dinov2_win.training.train_step import TrainStep


def updates(run):
    return json.loads(max(run.glob("checkpoints/*/checkpoint.json")).read_text())["content"]["state"]["updates"]


@pytest.mark.parametrize(
    "settings",
    [
        "train.batch_size_per_gpu=1",
        "train.batch_size_per_gpu=32",
        "ibot.mask_sample_probability=0",
        "ibot.mask_sample_probability=0 ibot.separate_head=false train.centering=sinkhorn_knopp",
        "crops.local_crops_number=0",
        "dino.loss_weight=0 dino.koleo_loss_weight=0",
        "ibot.loss_weight=0 student.drop_path_uniform=false student.layerscale=null dino.head_nlayers=1",
    ],
)
def test_corner_cases_train(settings, photos, tmp_path):
    train_here(photos, "run", "--steps", 3, "evaluation.knn_every=0", *settings.split())
    assert updates(tmp_path / "run") == 3
    assert all(tensor.isfinite().all() for tensor in saved_tensors("run").values())


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_black_duplicates_train_in_half_precision(precision, tmp_path):
    (tmp_path / "black").mkdir()
    for n in range(4):
        Image.new("RGB", (20, 20)).save(tmp_path / "black" / f"{n}.png")
    output = train_here("black", "run", "--steps", 25, f"train.precision={precision}")
    assert "Skipping" not in output and "collapsed" in output
    assert updates(tmp_path / "run") >= 10  # fp16 spends some steps on finding its scale


def whole_tensors(train_step):
    tensors, _ = train_state.split_state(train_step.state_dict())
    return train_state.gather_tensors(tensors)


def poison_one_rank(dist_ctx, photos):
    for strategy, settings in [
        ("ddp", []),
        ("fsdp", ["train.centering=sinkhorn_knopp", "ibot.mask_sample_probability=0"]),
    ]:
        config = tiny_config("train.global_batch_size=8", *settings)
        trainer = TrainStep(dist_ctx, config, Plan(strategy=strategy))
        train_state.initialize(trainer)
        with Loader(open_dataset(str(photos)), config, dist_ctx.device, torch.float32, 0) as loader:
            batches = list(loader.stream(range(4), range(dist_ctx.rank, dist_ctx.rank + 1)))
        trainer(batches[:1])
        before = {name: tensor.clone() for name, tensor in whole_tensors(trainer)}
        if dist_ctx.rank == 1:
            batches[1].crops[0][0] = torch.nan
        assert math.isnan(trainer(batches[1:2])["total_loss"])
        own_losses = trainer.forward_backward(batches[2:3])
        if dist_ctx.rank == 1:
            trainer.method.trained.parameters["backbone.norm.bias"].grad.mul_(torch.inf)
        trainer.update(own_losses)
        assert (trainer.loss_scaler.failures, trainer.loss_scaler.nonfinite) == (2, "the gradient of backbone")
        assert all(torch.equal(tensor, before[name]) for name, tensor in whole_tensors(trainer))
        assert math.isfinite(trainer(batches[3:])["grad_norm_backbone"])
    return trainer.optimizer.updates


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(photos):
    assert on_ranks(poison_one_rank, 2, photos) == [2, 2]


def test_a_run_that_stays_non_finite_stops_and_keeps_its_checkpoint(photos):
    output = train_here(photos, "run", "--steps", 40, "optim.base_lr=1e30", "train.checkpoint_every=1", status=2)
    assert "10 skipped steps in a row. Not finite: dino_global_crops_loss" in output
    assert metrics("run")[-1]["total_loss"] is None
    assert all(tensor.isfinite().all() for tensor in saved_tensors("run").values())


def test_overflows_halve_the_loss_scale_without_counting_as_failures():
    guard, fine, overflowed = LossScaler(enabled=True), {"backbone": 1.0}, {"backbone": math.inf}
    assert not any(guard.should_step(step, {"total_loss": 1.0}, overflowed) for step in range(12))
    assert (guard.scale, guard.failures) == (16, 0)
    assert all(guard.should_step(step, {"total_loss": 1.0}, fine) for step in range(2000))
    assert guard.scale == 32
    with pytest.raises(UserError, match="the gradient of backbone"):
        for step in range(15):
            guard.should_step(step, {"total_loss": 1.0}, overflowed)
            guard.raise_if_diverged(step + 1, total_steps=100)


def test_sinkhorn_knopp_survives_logits_whose_exponential_overflows():
    torch.manual_seed(0)
    codes, prototypes = torch.nn.functional.normalize(torch.randn(9, 4)), 4 * torch.randn(20, 4)
    expected = (codes.double() @ prototypes.double().T / 0.04).exp()
    assert expected.float().isinf().any()
    for _ in range(3):
        expected = expected / expected.sum(0)
        expected = expected / expected.sum(1, keepdim=True)
    logits = StepLogits()
    logits.append(FactoredLogits(codes, prototypes))
    [probs] = sinkhorn_knopp(logits, 0.04, all_gather=lambda x: x[None])
    found = probs.compute()
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=1e-3)


def test_a_shorter_run_keeps_the_shape_of_its_schedules():
    long, short = (tiny_config(f"train.steps={steps}", "optim.freeze_backbone_epochs=20") for steps in (10_000, 1000))
    for step in (50, 100, 250, 500, 999):
        np.testing.assert_allclose(schedule_at(short, step), schedule_at(long, 10 * step), rtol=0.02)
    assert schedule_at(short, 199).backbone_lr == 0 < schedule_at(short, 200).backbone_lr
