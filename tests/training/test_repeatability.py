"""The result depends on the config and the data, not on ranks, strategy or interruptions."""

import numpy as np
import pytest
from helpers import assert_identical, losses, metrics, saved_tensors, train_here, train_on_ranks
from run_files import SAME_BATCH
from updates import assert_follows, saved_state


def assert_equal_to_rounding(first_run, second_run):
    np.testing.assert_allclose(losses(first_run), losses(second_run), atol=2e-5)
    first = saved_tensors(first_run)
    second = saved_tensors(second_run)
    for name in first:
        is_weight = name.startswith(("teacher", "student", "centre"))  # and not a moment of the optimizer
        # The keys' bias has no true gradient, so Adam moves it by rounding errors alone.
        if is_weight and not name.endswith("qkv.bias"):
            assert (first[name] - second[name]).norm() <= 2e-4 * first[name].norm(), name


def test_a_run_may_change_ranks_and_strategy_at_every_resume(photos, finished_run):
    least_memory = ("parallel.strategy=fsdp_full", "train.activation_checkpointing=true")
    train_on_ranks(photos, "run", SAME_BATCH, "--nproc", 2, "--stop-at", 2, "parallel.strategy=fsdp")
    train_on_ranks(photos, "run", "--nproc", 3, "--stop-at", 4, *least_memory)
    train_here(photos, "run", "--stop-at", 5)
    train_on_ranks(photos, "run", "--nproc", 2, "parallel.strategy=ddp", "parallel.backend=gloo")
    assert_equal_to_rounding(finished_run, "run")


def test_three_ranks_under_ddp_with_sinkhorn_equal_one(photos, other_photos):
    settings = ("train.global_batch_size=16", "train.centering=sinkhorn_knopp", "--val-data", other_photos)
    train_here(photos, "one", *settings)
    train_on_ranks(photos, "three", *settings, "--nproc", 3)
    assert_equal_to_rounding("one", "three")
    assert metrics("one")[-1]["knn_top1"] == metrics("three")[-1]["knn_top1"]


def test_resuming_is_bit_identical(photos, finished_run):
    assert "Paused at step 3" in train_here(photos, "run", SAME_BATCH, "--stop-at", 3)
    assert "Resuming at step 3" in train_here(photos, "run", SAME_BATCH)
    assert_identical(finished_run, "run")

    assert "is complete" in train_here(photos, "run", SAME_BATCH)  # and takes no further step
    assert_identical(finished_run, "run")


def test_the_seed_matters(photos, finished_run):
    train_here(photos, "run", SAME_BATCH, "train.seed=1")
    assert np.abs(losses("run") - losses(finished_run)).max() > 0.01


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32_and_keeps_fp32_weights(precision, photos, finished_run):
    train_here(photos, "run", SAME_BATCH, f"train.precision={precision}")
    assert_follows("run", finished_run, precision)


def test_fp16_finds_its_loss_scale_and_resumes_with_it(photos):
    settings = ("train.precision=fp16", "--steps", 20, "evaluation.knn_every=0")
    train_here(photos, "straight", *settings)
    assert saved_state("straight")["guard"]["scale"] < 65536
    assert saved_state("straight")["updates"] == 20

    train_here(photos, "resumed", *settings, "--stop-at", 6)
    train_here(photos, "resumed", *settings)
    assert_identical("straight", "resumed")
