"""The drive with a command's output goes away as it works, and leaves an empty mount point or a broken link."""

import os
import threading
import types
from pathlib import Path

import pytest
import tifffile
import torch
from data_files import write_scenes
from helpers import assert_identical, command_here, metrics, on_ranks, train_here, train_on_ranks, wait_until
from run_files import SAME_BATCH, names_in, tensorboard_events

from dinov2_win.errors import RunError
from dinov2_win.inference import scenes
from dinov2_win.storage import checkpoints, run_folder
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.system import drives, files, outputs
from dinov2_win.training import trainer

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows cannot rename a folder whose lock is held")


class Drive:
    """The folder `mount`, which is empty while its content is away."""

    def __init__(self):
        self.mount = files.full_path("mount")
        self.away = files.full_path("away")
        self.mount.mkdir()
        self.strays = []

    def unmount(self):
        self.mount.rename(self.away)
        self.mount.mkdir()

    def remount(self):
        self.strays += names_in(self.mount)
        self.mount.rmdir()
        self.away.rename(self.mount)


@pytest.fixture
def drive():
    return Drive()


@pytest.fixture
def returning_drive(drive, monkeypatch):
    """Return a drive that comes back in the first pause of whoever waits for it."""
    monkeypatch.setattr(drives, "time", types.SimpleNamespace(sleep=lambda _: drive.remount()))
    return drive


def before_each_call(monkeypatch, owner, name, action):
    function = getattr(owner, name)

    def act_then_call(*arguments, **options):
        action()
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, act_then_call)


@pytest.mark.parametrize("folder", ["mount", "mount/runs/a"])
def test_every_writer_waits_for_the_drive(folder, returning_drive, photos, other_photos, finished_run, monkeypatch):
    writers = {
        trainer.Trainer: "_log export_teacher _update_report",
        trainer.Checkpointer: "save",
        trainer.Report: "_keep",
    }
    for owner, names in writers.items():
        for name in names.split():
            before_each_call(monkeypatch, owner, name, returning_drive.unmount)
    output = train_here(photos, folder, SAME_BATCH, "--val-data", other_photos, "evaluation.knn_every=4")

    assert returning_drive.strays == []
    assert "Could not" not in output
    assert_identical(finished_run, folder)
    assert names_in(folder) == names_in(finished_run)
    assert len(tensorboard_events(Path(folder), "total_loss")) == 8
    assert Path(folder, "logs/log.txt").read_text().count("is gone") == output.count("is back") > 10


@pytest.fixture
def flickering_drive(returning_drive, monkeypatch):
    """Return a drive that goes away before each write, once a command has read its weights."""
    has_begun = []

    def lose():
        if has_begun and not returning_drive.away.exists():
            returning_drive.unmount()

    before_each_call(monkeypatch, BackboneWeights, "__init__", lambda: has_begun.append(True))
    for name in ("write_atomically", "make_folder"):
        before_each_call(monkeypatch, files, name, lose)
    for name in ("locked", "may_replace", "move_into_place"):
        before_each_call(monkeypatch, outputs, name, lose)
    return returning_drive


@pytest.mark.parametrize(
    ("words", "result"),
    [
        ("fit --data DATA --weights RUN --baseline none --output-dir mount/out", "out/results.json"),
        ("evaluate knn --data DATA --weights RUN --output-dir mount", "results.json"),
        ("embed --data DATA --weights RUN --patches --output mount/out/a.npz", "out/a.npz"),
        ("audit --data DATA --weights RUN --output-dir mount/out", "out/report.html"),
        ("search --data DATA --query DATA --weights RUN --output-dir mount/out", "out/matches.csv"),
        ("compare RUN --output-dir mount/out", "out/scores.csv"),
        ("visualize pca --data DATA --weights RUN --output mount/a.png", "a.png"),
        ("export --weights RUN --format hub --output-dir mount/out", "out/backbone.pth"),
    ],
    ids=lambda text: text.split()[0],
)
def test_every_command_waits_for_the_drive(words, result, photos, finished_run, flickering_drive):
    output = command_here(*({"DATA": photos, "RUN": finished_run}.get(word, word) for word in words.split()))
    assert "is back" in output
    assert flickering_drive.strays == []
    assert Path("mount", result).is_file()
    assert list(Path("mount").rglob(".*")) == []


def test_masks_and_scenes_outlast_the_loss_of_their_drive(finished_run, returning_drive, monkeypatch):
    data = write_scenes(Path("data"))
    command_here("evaluate", "segmentation", "--quick", "--data", data, "--weights", finished_run, "--output-dir", "m")
    monkeypatch.setattr(scenes, "LARGE_FROM_PIXELS", 0)
    arguments = ("predict", "--model", "m", "--data", data / "images", "--output")
    command_here(*arguments, "expected")
    before_each_call(monkeypatch, tifffile, "imwrite", returning_drive.unmount)
    command_here(*arguments, "mount/masks")

    assert returning_drive.strays == []
    expected, found = (
        [path.read_bytes() for path in sorted(Path(own).rglob("*.tif"))] for own in ("expected", "mount")
    )
    assert found == expected != []


def write_a_file(_, folder):
    files.write_atomically(files.writable_folder(folder) / "result", "")


def test_ranks_write_nothing_in_the_place_of_a_drive_that_stays_away(drive):
    folder = files.writable_folder("mount/out")
    with outputs.guarded(folder, seconds=0), pytest.raises(RunError, match="its drive is disconnected"):
        drive.unmount()
        on_ranks(write_a_file, 1, folder)
    assert names_in("mount") == []


def test_only_the_markers_of_dead_commands_are_removed(drive):
    with outputs.guarded(drive.mount, seconds=0):
        (marker,) = drive.mount.iterdir()
    prefix = marker.name.removesuffix(str(os.getpid()))
    alive, dead = (f"{prefix}{pid}" for pid in (os.getppid(), 1 << 30))
    for name in (alive, dead):
        (drive.mount / name).touch()
    with outputs.guarded(drive.mount, seconds=0):
        pass
    assert names_in("mount") == [alive]


def test_a_checkpoint_outlasts_the_loss_of_its_drive_at_any_stage(returning_drive, monkeypatch):
    def tensors():
        for part in "abc":
            yield f"{part}.weight", torch.ones(3)
        returning_drive.unmount()

    marker = returning_drive.mount / "marker"
    marker.touch()
    losses = [returning_drive.unmount]
    before_each_call(monkeypatch, checkpoints, "_read_manifest", lambda: losses and losses.pop(0)())
    with drives.guarding(marker, seconds=5):
        saved = checkpoints.write(returning_drive.mount / "checkpoints", 1, {}, tensors(), keep=2)
    assert saved.name == "step_0000001"
    assert len(dict(checkpoints.Checkpoint.open(saved).tensors())) == 3
    assert returning_drive.strays == []


@pytest.mark.parametrize("link", ["run", "run/checkpoints"])
def test_a_linked_share_is_waited_for(link, returning_drive, photos, monkeypatch):
    Path("mount/share").mkdir()
    Path(link).parent.mkdir(exist_ok=True)
    Path(link).symlink_to(returning_drive.mount / "share")
    before_each_call(monkeypatch, trainer.Checkpointer, "save", returning_drive.unmount)
    assert "is back" in train_here(photos, "run", "--steps", 1, "evaluation.knn_every=0")
    assert names_in("run/checkpoints") == ["step_0000001"]


def test_a_broken_link_is_named_at_the_start(photos):
    Path("runs").symlink_to("nowhere")
    assert "runs is a link to a place that is gone" in train_here(photos, "runs/a", status=2)


def test_a_drive_that_stays_away_ends_the_run_and_no_restart_begins_anew(drive, photos, monkeypatch):
    settings = ("evaluation.knn_every=0", "data.wait_seconds=0", "--max-restarts", 1)
    train_here(photos, "mount/run", *settings, "--stop-at", 2)
    with monkeypatch.context() as patch:
        before_each_call(patch, trainer.Trainer, "_log", drive.unmount)
        output = train_here(photos, "mount/run", *settings, status=1)
    assert "its drive is disconnected" in output.rpartition("Error: ")[2]
    drive.remount()
    assert drive.strays == []
    assert "Resuming at step 2" in train_here(photos, "mount/run", *settings, "--stop-at", 3)


def test_another_run_under_the_mount_point_is_not_taken_for_this_one(drive):
    with run_folder.claimed(drive.mount, resume=True, needed=[]) as marker, drives.guarding(marker, seconds=0):
        drive.unmount()
        (drive.mount / ".lock").touch()
        (drive.mount / "config.yaml").write_text("the other run's")
        with pytest.raises(drives.OutputUnreachable):
            files.write_atomically(drive.mount / "config.yaml", "this run's")


@pytest.mark.slow
def test_the_wait_is_no_hang_to_the_other_ranks_or_the_launcher(drive, photos):
    def lose_the_drive():
        wait_until(lambda: metrics(drive.mount / "run"))
        drive.unmount()
        threading.Timer(12, drive.remount).start()

    threading.Thread(target=lose_the_drive, daemon=True).start()
    settings = ("--steps", 30, "--nproc", 2, "parallel.strategy=fsdp", "parallel.timeout=8", "evaluation.knn_every=0")
    train_on_ranks(photos, "mount/run", *settings)
    assert "is back" in Path("mount/run/logs/log.txt").read_text()
    assert len(metrics("mount/run")) == 30
