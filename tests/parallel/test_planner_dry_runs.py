"""A sample of `scripts/check_planner.py`: real runs on simulated cards, which these tests start themselves."""

import os
import re
import sys

import pytest
from helpers import ROOT, command_line, run

pytestmark = pytest.mark.dry_run


@pytest.mark.parametrize(
    ("preset", "cards", "precision", "gib", "plan"),
    [
        ("demo", 1, "bf16", 8, "one rank, 64 images, 0 recomputed"),  # fixed costs, and joined micro-batches
        ("finetune", 2, "fp16", 8, r"ddp, \d+ images, 0 recomputed"),  # DDP's buckets, and what fp16 saves
        ("vitb14", 2, "bf16", 4, r"fsdp\w*, \d+ images, \d+ recomputed"),  # the smallest preset that can need FSDP
    ],
)
def test_what_the_planner_admits_runs_within_a_tenth_of_its_estimate(preset, cards, precision, gib, plan):
    case = [f"--preset={preset}", f"--cards={cards}", f"--precision={precision}", f"--gib={gib}"]
    output = run([sys.executable, ROOT / "scripts" / "check_planner.py", *case])
    assert re.search(rf"(?m)^{preset} .* {plan}  .* ok$", output), output


def test_the_steps_after_ddp_has_rebuilt_its_buckets_stay_within_the_estimate(tmp_path):
    simulator = [ROOT / "tests" / "cardsim" / "cardsim", "--dry", "--cards", "4090,4090"]
    settings = ("--nproc=2", "train.batch_size_per_gpu=8", "train.global_batch_size=16", "parallel.strategy=ddp")
    settings += ("train.num_workers=0", "evaluation.knn_every=0")
    arguments = ("--config", "finetune", "--data", "FashionMNIST:split=TEST", "--steps", 4, "--output-dir", "run")
    run([*simulator, *command_line("train", *arguments, *settings)])

    log = (tmp_path / "run" / "logs" / "log.txt").read_text("utf-8")
    estimate, peak = (int(re.search(rf"{name} peak: (\d+)", log)[1]) for name in ("Estimated", "Allocator"))
    second_set_of_buckets = 4 * 28e6
    assert peak < estimate + second_set_of_buckets / 2


def test_memory_that_another_program_holds_is_not_planned_with():
    simulator = [ROOT / "tests" / "cardsim" / "cardsim", "--dry", "--cards", "4090"]
    environment = os.environ | {"CARDSIM_HELD_GIB": "20"}
    train_command = command_line(
        "train", "--config", "vitl14", "--data", "FashionMNIST:split=TEST", "--output-dir", "run"
    )
    output = run([*simulator, *train_command], status=2, env=environment)
    assert "3.5 GiB are free" in output
