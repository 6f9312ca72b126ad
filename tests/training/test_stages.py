"""Every way to go on from a model gives one result on any ranks, resumes exactly, and ends in a plain DINOv2."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, command_here, metrics, on_ranks, saved_tensors, train_here
from stages import STAGES, after_steps, first_step, stage_settings

from dinov2_win import load_backbone
from dinov2_win.config import build_config, read_settings
from dinov2_win.distributed.context import DistContext
from dinov2_win.storage.reading import read_weights

PLANS = [{"strategy": "ddp"}, {"strategy": "fsdp"}, {"strategy": "fsdp_full", "recomputed_blocks": 2}]


def assert_same_steps(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], atol=1e-4, rtol=1e-3)
    assert np.linalg.norm(actual[1] - expected[1]) < 0.01 * np.linalg.norm(expected[1])


def every_stage_under_every_plan(dist_ctx, photos, run):
    return {
        stage: [after_steps(dist_ctx, photos, stage_settings(stage, run), **plan) for plan in PLANS] for stage in STAGES
    }


def test_ranks_strategies_and_passes_change_only_the_rounding(photos, finished_run):
    by_rank = on_ranks(every_stage_under_every_plan, 2, photos, finished_run)
    for stage in STAGES:
        settings = stage_settings(stage, finished_run)
        expected = after_steps(DistContext(), photos, settings)
        for actual in by_rank[0][stage] + by_rank[1][stage]:
            assert_same_steps(actual, expected)
        for images in (3, 16):
            assert_same_steps(after_steps(DistContext(), photos, settings, images_per_forward=images), expected)


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_resumes_exactly_without_its_source_and_exports(stage, photos, finished_run):
    shutil.copytree(finished_run, "source")
    arguments = ["--steps", 4, *stage_settings(stage, "source"), "evaluation.knn_every=0", "augment.preset=microscopy"]
    train_here(photos, "whole", *arguments)
    train_here(photos, "paused", *arguments, "--stop-at", 2)
    shutil.rmtree("source")
    train_here(photos, "paused", *arguments)
    torch.testing.assert_close(saved_tensors("paused"), saved_tensors("whole"), rtol=0, atol=0)

    command_here("export", "--weights", "whole", "--format", "hub", "--output-dir", "exported")
    models = [load_backbone(source) for source in ("whole", "whole/checkpoints", "exported")]
    side = read_weights("whole").trained_size
    images = torch.randn(2, 3, side, side)
    for model in models[1:]:
        torch.testing.assert_close(model(images), models[0](images))


def test_the_high_resolution_stage_starts_from_the_runs_teacher_and_heads(photos, finished_run):
    sizes = ("crops.global_crops_size=32", "crops.local_crops_size=8", "--device", "cpu", "--eval-only")
    output = command_here("train", "--config", "highres", "--init", finished_run, "--data", photos, *sizes)
    assert "dino.head_n_prototypes=64" in output

    earlier = read_weights(str(finished_run))
    (run,) = (path.parent for path in Path().glob("runs/highres-*/config.yaml"))
    start = read_weights(str(run))
    assert start.arch.image_size == 32
    torch.testing.assert_close(start.heads, earlier.heads, rtol=0, atol=0)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(start.build()(images), earlier.build()(images))


def test_heads_are_fresh_unless_they_are_to_be_kept(finished_run):
    name = "dino_head.last_layer.weight_v"
    stored = read_weights(str(finished_run)).heads[name]
    assert not first_step(f"student.pretrained_weights={finished_run}").method.student.tensors[name].equal(stored)
    kept = first_step(f"student.pretrained_weights={finished_run}", "student.keep_heads=true").method
    assert kept.student.tensors[name].equal(stored)
    assert kept.networks["teacher"].tensors[name].equal(stored)


def test_heads_that_cannot_be_kept_are_named(photos, finished_run):
    command_here("export", "--weights", finished_run, "--format", "hub", "--output-dir", "bare")
    assert "bare has no heads to keep" in train_here(photos, "a", "--init", "bare", "--keep-heads", "--eval-only")

    teacher = torch.load(finished_run / "teacher_checkpoint.pth")
    del teacher["teacher"]["ibot_head.mlp.2.weight"]
    torch.save({"teacher": teacher["teacher"]}, "torn.pth")
    torn = ("--init", "torn.pth", "student.num_heads=2", "--keep-heads")
    assert "ibot_head.* in torn.pth" in train_here(photos, "b", *torn, status=2)

    other_size = ("--init", finished_run, "--keep-heads", "dino.head_n_prototypes=10")
    assert "has dino.head_n_prototypes=64" in train_here(photos, "c", *other_size, status=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config", "highres"], "--init RUN"),
        (["--config", "distill"], "Give --teacher"),
        (["--extend", "."], "not the folder of a run"),
        (["--extend", ".", "--config", TINY], "Leave out --config"),
        (["adapt.train_last_blocks=most"], "all, or a whole number"),
        (["adapt.train_last_blocks=-1"], "adapt.train_last_blocks"),
        (["adapt.train_last_blocks=1.5"], "adapt.train_last_blocks"),
    ],
)
def test_a_stage_without_what_it_needs_is_refused(photos, arguments, message):
    assert message in command_here("train", "--data", photos, *arguments, status=2)


def test_a_finished_run_is_extended_by_one_command(finished_run, other_photos):
    shutil.copytree(finished_run, "run")
    before = saved_tensors("run")
    extend = ("--extend", "run", "--data", other_photos, "--steps", 3, "--device", "cpu")
    command_here("train", *extend, "--eval-only")
    torch.testing.assert_close(read_weights("run-extended").heads, read_weights("run").heads, rtol=0, atol=0)

    command_here("train", *extend, "--stop-at", 1)
    assert "Resuming at step 1" in command_here("train", *extend)
    assert [row["iteration"] for row in metrics("run-extended")] == [0, 1, 2]
    earlier, later = (build_config(read_settings(Path(run, "config.yaml"))) for run in ("run", "run-extended"))
    assert (later.optim, later.crops, later.augment) == (earlier.optim, earlier.crops, earlier.augment)
    torch.testing.assert_close(saved_tensors("run"), before, rtol=0, atol=0)


def test_an_extension_leaves_open_what_its_run_did(photos, finished_run):
    train_here(photos, "run", "--teacher", finished_run, "--stop-at", 1, "ibot.loss_weight=0", "evaluation.knn_every=0")
    extend = ("train", "--extend", "run", "--steps", 1, "--device", "cpu", "--no-resume")
    output = command_here(*extend, "train.batch_size_per_gpu=8")
    assert "paused at step 1 of 8" in output
    assert "steps of 8 images" in output
    assert "Distilling" not in command_here(*extend, "distill.teacher=")

    train_here(photos, "other", "--steps", 1, "dino.head_n_prototypes=10", "evaluation.knn_every=0")
    assert "student.keep_heads=false" in command_here(*extend, "--teacher", "other", status=2)
    command_here(*extend, "--teacher", "other", "student.keep_heads=false")
