"""When a run saves checkpoints, and what it does about a corrupt one."""

from pathlib import Path

import pytest
from helpers import assert_identical, train_here
from run_files import SAME_BATCH, names_in

from dinov2_win.training import checkpointer


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-300] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[:1000])


@pytest.mark.parametrize(
    ("pattern", "corrupt"),
    [("student*", flip_a_bit), ("student*", truncate), ("student*", Path.unlink), ("*.json", flip_a_bit)],
)
def test_a_corrupt_checkpoint_gives_way_to_the_one_before(pattern, corrupt, photos, finished_run):
    train_here(photos, "run", SAME_BATCH, "--stop-at", 5, "train.checkpoint_every=1", "evaluation.knn_every=0")
    assert names_in("run/checkpoints") == ["step_0000003", "step_0000004", "step_0000005"]
    [path] = Path("run/checkpoints/step_0000005").glob(pattern)
    corrupt(path)

    output = train_here(photos, "run", SAME_BATCH, "evaluation.knn_every=0")
    assert "step_0000005 is damaged" in output
    assert "Resuming at step 4" in output
    assert_identical(finished_run, "run")


def test_checkpoints_also_come_by_the_clock_and_exports_by_their_period(photos, monkeypatch):
    monkeypatch.setattr(checkpointer, "CHECKPOINT_SECONDS", 0)
    train_here(photos, "run", "--steps", 3, "evaluation.eval_period_iterations=2")
    train_here(photos, "run", "--steps", 3, "--eval-only")

    assert len(names_in("run/checkpoints")) == 3
    assert sorted(path.parent.name for path in Path("run/eval").glob("*/*.pth")) == ["manual_3", "training_1"]
