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
        ("demo", 2, "bf16", 8, "ddp"),  # fixed costs, and DDP's buckets
        ("finetune", 1, "fp16", 8, "one rank"),  # what fp16 saves for LayerScale
        ("vitb14", 2, "bf16", 5, "fsdp, checkpointing"),  # the smallest preset that a card size can push to FSDP
    ],
)
def test_what_the_planner_admits_runs_within_a_tenth_of_its_estimate(preset, cards, precision, gib, plan):
    case = [f"--preset={preset}", f"--cards={cards}", f"--precision={precision}", f"--gib={gib}"]
    output = run([sys.executable, ROOT / "scripts" / "check_planner.py", *case])
    assert re.search(rf"(?m)^{preset} .* {plan}  .* ok$", output), output


def test_memory_that_another_program_holds_is_not_planned_with():
    simulator = [ROOT / "tests" / "cardsim" / "cardsim", "--dry", "--cards", "4090"]
    environment = os.environ | {"CARDSIM_HELD_GIB": "20"}
    train_command = command_line(
        "train", "--config", "vitl14", "--data", "FashionMNIST:split=TEST", "--output-dir", "run"
    )
    output = run([*simulator, *train_command], status=2, env=environment)
    assert "3.5 GiB are free" in output
