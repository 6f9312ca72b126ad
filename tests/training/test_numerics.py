"""Steps at the edge of what the formulas allow."""

import math

import numpy as np
import pytest
import torch
from helpers import metrics, on_ranks, saved_tensors, tiny_config, train_here
from PIL import Image
from updates import saved_state

from dinov2_win.data.loading.loader import Loader
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.methods.cross_entropy import LogitsFormat
from dinov2_win.methods.schedules import schedule_at
from dinov2_win.methods.targets import StepLogits, sinkhorn_knopp
from dinov2_win.models.head import FactoredLogits
from dinov2_win.parallel.gradient_check import CHECKED_STEPS
from dinov2_win.parallel.planner.plan import Plan
from dinov2_win.training import train_state
from dinov2_win.training.loss_scaler import Fp16Overflow, LossScaler, Verdict
from dinov2_win.training.train_step import TrainStep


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
def test_corner_cases_train(settings, photos):
    train_here(photos, "run", "--steps", 3, "evaluation.knn_every=0", *settings.split())
    assert saved_state("run")["updates"] == 3
    assert all(tensor.isfinite().all() for tensor in saved_tensors("run").values())


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_black_duplicates_train_in_half_precision(precision, tmp_path):
    (tmp_path / "black").mkdir()
    for index in range(4):
        Image.new("RGB", (20, 20)).save(tmp_path / "black" / f"{index}.png")
    output = train_here("black", "run", "--steps", 25, f"train.precision={precision}")
    assert "Skipping" not in output
    assert "collapsed" not in output  # They were alike from the start.
    assert saved_state("run")["updates"] == 25


def copy_of_state(train_step):
    tensors, _ = train_state.split_state(train_step.state_dict())
    return {name: tensor.clone() for name, tensor in train_state.gather_tensors(tensors)}


def poison_second_rank(dist_ctx, photos, strategy, *settings):
    """Take good steps until their sums are no longer checked, two that are not finite on rank 1, and a good one."""
    config = tiny_config("train.global_batch_size=8", *settings)
    train_step = TrainStep(dist_ctx, config, Plan(strategy=strategy))
    train_state.initialize(train_step)
    with Loader(open_dataset(str(photos)), config, dist_ctx.device, torch.float32, workers=0) as loader:
        batches = list(loader.stream(range(4), range(dist_ctx.rank, dist_ctx.rank + 1)))
    for _ in range(CHECKED_STEPS):
        train_step([batches[0]])
    before = copy_of_state(train_step)

    # A crop is not finite.
    if dist_ctx.rank == 1:
        batches[1].crops[0][0] = torch.nan
    assert math.isnan(train_step([batches[1]])["total_loss"])

    # The loss is finite, but a gradient is not.
    step_losses = train_step.forward_backward(train_step.regroup([batches[2]]))
    train_step.parallel.wait_for_grads()
    if dist_ctx.rank == 1:
        train_step.method.student.tensors["backbone.norm.bias"].grad.mul_(torch.inf)
    train_step.update(step_losses)

    assert train_step.loss_scaler.failures == 2
    assert train_step.loss_scaler.nonfinite == "the gradient of backbone"
    torch.testing.assert_close(copy_of_state(train_step), before, rtol=0, atol=0)
    assert math.isfinite(train_step([batches[3]])["grad_norm_backbone"])
    return train_step.optimizer.updates


def poison_under_each_strategy(dist_ctx, photos):
    other_method = ("train.centering=sinkhorn_knopp", "ibot.mask_sample_probability=0")
    return {
        "ddp": poison_second_rank(dist_ctx, photos, "ddp"),
        "fsdp": poison_second_rank(dist_ctx, photos, "fsdp", *other_method),
    }


def test_all_ranks_skip_a_step_that_is_not_finite_on_one(photos):
    updates_by_rank = on_ranks(poison_under_each_strategy, 2, photos)
    assert updates_by_rank == [{"ddp": CHECKED_STEPS + 1, "fsdp": CHECKED_STEPS + 1}] * 2


def test_a_run_that_stays_non_finite_stops_and_keeps_its_checkpoint(photos):
    output = train_here(photos, "run", "--steps", 40, "optim.base_lr=1e30", "train.checkpoint_every=1", status=2)
    assert "10 skipped steps in a row. Not finite: dino_global_crops_loss" in output
    assert metrics("run")[-1]["total_loss"] is None
    assert all(tensor.isfinite().all() for tensor in saved_tensors("run").values())


def test_overflows_halve_the_loss_scale_without_counting_as_failures():
    scaler = LossScaler(enabled=True)
    losses = {"total_loss": 1.0}
    finite = {"backbone": 1.0}
    overflowed = {"backbone": math.inf}

    for step in range(12):
        assert scaler.judge(step, losses, overflowed) is Verdict.REPEAT
    assert scaler.scale == 16
    assert scaler.failures == 0

    for step in range(2000):
        assert scaler.judge(step, losses, finite) is Verdict.APPLY
    assert scaler.scale == 32

    # Once the scale can fall no further, fp16 is given up.
    with pytest.raises(Fp16Overflow, match="the gradient of backbone"):
        for _ in range(6):
            scaler.judge(0, losses, overflowed)
    assert scaler.scale == 1


def test_sinkhorn_knopp_survives_logits_whose_exponential_overflows():
    torch.manual_seed(0)
    bottleneck = torch.nn.functional.normalize(torch.randn(9, 4))
    prototypes = 4 * torch.randn(20, 4)

    expected = (bottleneck.double() @ prototypes.double().T / 0.04).exp()
    assert expected.float().isinf().any()
    for _ in range(3):
        expected = expected / expected.sum(0)
        expected = expected / expected.sum(1, keepdim=True)

    logits = StepLogits(LogitsFormat.choose("cpu", torch.float32), temperature=0.04)
    probs = logits.add(FactoredLogits(bottleneck, prototypes))
    list(sinkhorn_knopp([logits], DistContext().start_all_gather))
    torch.testing.assert_close(probs.compute(), expected.float(), atol=1e-4, rtol=1e-3)


def test_a_shorter_run_keeps_the_shape_of_its_schedules():
    long = tiny_config("train.steps=10000", "optim.freeze_backbone_epochs=20")
    short = tiny_config("train.steps=1000", "optim.freeze_backbone_epochs=20")
    for step in (50, 100, 250, 500, 999):
        np.testing.assert_allclose(schedule_at(short, step), schedule_at(long, 10 * step), rtol=0.02)
    assert schedule_at(short, 199).backbone_lr == 0
    assert schedule_at(short, 200).backbone_lr > 0
