"""A full disk, or a virus scanner that holds a file, costs a run as little as possible."""

import contextlib
import dataclasses
import errno
import os
import shutil
import types
from pathlib import Path

import pytest
import torch
from helpers import assert_identical, metrics, tiny_config, train_here
from run_files import SAME_BATCH, names_in, tensorboard_events

from dinov2_win.errors import UserError
from dinov2_win.storage import checkpoints
from dinov2_win.storage.reading import read_weights
from dinov2_win.storage.run_status import read_rows
from dinov2_win.system import files
from dinov2_win.training.metrics import MetricsLogger, build_sinks
from dinov2_win.training.validation import history as best_teacher
from dinov2_win.training.validation import validator

TENSORS = [("a.b", torch.ones(3000))]
needs_size_limits = pytest.mark.skipif(os.name == "nt", reason="Windows cannot limit the size of a process's files")


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """List the pauses between retries instead of taking them."""
    taken = []
    monkeypatch.setattr(files, "time", types.SimpleNamespace(sleep=taken.append))
    return taken


@contextlib.contextmanager
def disk_full_at(size):
    """Have the system refuse to let any file grow beyond `size` bytes."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


@needs_size_limits
def test_a_full_disk_spoils_no_checkpoint(tmp_path):
    for step in (1, 2):
        checkpoints.write(tmp_path, step, {}, TENSORS, keep=2)
    with pytest.raises(UserError, match="Could not save step 3"), disk_full_at(1000):
        checkpoints.write(tmp_path, 3, {}, TENSORS, keep=2)
    assert names_in(tmp_path) == ["step_0000001", "step_0000002"]
    assert checkpoints.newest(tmp_path).folder.name == "step_0000002"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_torch_does_not_hide_a_full_disk(tmp_path):
    def save_to_full_disk(_):
        with open("/dev/full", "wb", buffering=0) as full:
            torch.save(torch.ones(10**6), full)

    with pytest.raises(UserError, match="Free some disk space"):
        files.write_atomically(tmp_path / "teacher", save_to_full_disk)
    assert names_in(tmp_path) == []


@needs_size_limits
def test_logging_recovers_from_a_full_disk(tmp_path, printed):
    logger = MetricsLogger(build_sinks(tiny_config(), tmp_path, steps_done=0, run_id="a"))
    for iteration in range(5):
        disk = disk_full_at(150) if iteration in (1, 2) else contextlib.nullcontext()
        with disk:
            logger.log(iteration, {"iter_time": 1.0, "a long name, so that the second line is cut off": 2.0})

    assert printed().count("Could not log") == 2  # once for each sink
    assert [row["iteration"] for row in metrics(tmp_path)] == [0, 3, 4]
    assert [event.step for event in tensorboard_events(tmp_path, "iter_time")] == [0, 3, 4]


def test_a_failing_sink_is_reported_once(printed):
    @dataclasses.dataclass  # This makes it unhashable.
    class FullSink:
        calls: int = 0

        def log(self, iteration, values):
            self.calls += 1
            raise OSError(errno.ENOSPC, "No space left on device")

    sink = FullSink()
    logger = MetricsLogger([sink])
    for iteration in range(3):
        logger.log(iteration, {})
    assert sink.calls == 3
    assert printed().count("Could not log") == 1


def test_foreign_lines_among_the_metrics_stay_and_do_no_harm(photos):
    train_here(photos, "run", "--stop-at", 2)
    foreign = '{"note": "lowered the rate"}\n[1, 2]\n7\n{"iteration": "x"}\n{"iteration": 1}\nplain text\n'
    with open("run/training_metrics.json", "a", newline="") as file:
        file.write(foreign + '{"iteration": 2, "torn')

    assert "Could not" not in train_here(photos, "run")
    assert foreign in Path("run/training_metrics.json").read_text()
    assert [row["iteration"] for row in read_rows(Path("run/training_metrics.json"))] == list(range(8))


@pytest.fixture
def rising_scores(monkeypatch):
    """Make each evaluation beat the one before, by giving it its step as its k-NN score."""
    announce = validator.Validator._announce

    def with_rising_score(evaluator, step, scores, outcomes):
        scores["knn_top1"] = float(step)
        announce(evaluator, step, scores, outcomes)

    monkeypatch.setattr(validator.Validator, "_announce", with_rising_score)


@needs_size_limits
def test_the_verdict_names_the_best_teacher_that_was_written(photos, other_photos, rising_scores, monkeypatch):
    settings = ("--val-data", other_photos, "evaluation.knn_every=4")
    train_here(photos, "run", *settings, "--stop-at", 4)
    best = read_weights("run").digest()
    write_teacher = best_teacher.write_teacher

    def on_a_full_disk(*arguments):
        with disk_full_at(1000):
            write_teacher(*arguments)

    monkeypatch.setattr(best_teacher, "write_teacher", on_a_full_disk)
    assert "4.00%, at step 4: best_teacher_checkpoint.pth" in train_here(photos, "run", *settings)
    assert read_weights("run/best_teacher_checkpoint.pth").digest() == best


def test_a_best_teacher_that_is_newer_than_the_checkpoint_counts(photos, other_photos, rising_scores):
    settings = ("--val-data", other_photos, "evaluation.knn_every=2")
    for step in (2, 6):
        train_here(photos, "run", *settings, "--stop-at", step)
    shutil.rmtree("run/checkpoints/step_0000006")  # as if it had been killed before that save
    output = train_here(photos, "run", "--val-data", other_photos, "evaluation.knn_every=0")
    assert "6.00%, at step 6: best_teacher_checkpoint.pth" in output


def test_a_best_teacher_that_a_scanner_holds_is_not_taken_for_damaged(photos, other_photos, monkeypatch):
    settings = ("--val-data", other_photos, "evaluation.knn_every=2")
    train_here(photos, "run", *settings, "--stop-at", 2)
    best = Path("run/best_teacher_checkpoint.pth").read_bytes()
    path_open = Path.open

    def open_unless_held(path, *arguments, **options):
        if path.name == "best_teacher_checkpoint.pth":
            raise PermissionError(errno.EACCES, "Access is denied")
        return path_open(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_unless_held)
        assert "Another program may hold it open" in train_here(photos, "run", *settings, status=2)
    assert Path("run/best_teacher_checkpoint.pth").read_bytes() == best


def test_checkpoints_that_keep_their_temporary_names_do_not_pile_up(tmp_path, monkeypatch):
    rename = Path.rename

    def rename_unless_new(path, target):
        if not target.suffix:
            raise PermissionError(errno.EACCES, "Access is denied")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_unless_new)
    for step in range(1, 5):
        checkpoints.write(tmp_path, step, {}, TENSORS, keep=2)
    assert names_in(tmp_path) == ["step_0000003.partial", "step_0000004.partial"]


def test_a_new_run_keeps_a_lone_best_teacher(photos, other_photos, finished_run):
    Path("run").mkdir()
    best = finished_run / "best_teacher_checkpoint.pth"
    shutil.copy(best, "run")
    train_here(photos, "run", "--val-data", other_photos, "--steps", 1, "train.seed=1")
    assert Path("run/earlier-1/best_teacher_checkpoint.pth").read_bytes() == best.read_bytes()


@pytest.mark.parametrize(("seconds", "name"), [(30, "step_0000003"), (1000, "step_0000003.partial")])
def test_a_checkpoint_that_a_scanner_holds_is_never_lost(seconds, name, photos, finished_run, pauses, monkeypatch):
    rename = Path.rename

    def rename_unless_held(path, target):
        if path.name == "step_0000003.partial" and sum(pauses) < seconds:
            raise PermissionError(errno.EACCES, "Access is denied")
        return rename(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", rename_unless_held)
        train_here(photos, "run", SAME_BATCH, "--stop-at", 3)
    assert min(seconds, 60) <= sum(pauses) < 62
    assert names_in("run/checkpoints") == [name]

    assert "Resuming at step 3" in train_here(photos, "run", SAME_BATCH, "train.checkpoint_every=1")
    assert names_in("run/checkpoints") == ["step_0000006", "step_0000007", "step_0000008"]
    assert_identical(finished_run, "run")


@pytest.mark.windows
def test_files_held_open_do_not_end_a_run(photos, finished_run):
    settings = (SAME_BATCH, "train.checkpoint_every=1", "train.keep_checkpoints=2")
    train_here(photos, "run", *settings, "--stop-at", 2)
    [old] = Path("run/checkpoints/step_0000001").glob("student*")
    with old.open("rb"), open("run/report.html", "rb"), open("run/config.yaml", "rb"):
        output = train_here(photos, "run", *settings, "--stop-at", 6)
    assert ("carrying on" in output) == (os.name == "nt")

    train_here(photos, "run", *settings)
    assert names_in("run/checkpoints") == ["step_0000007", "step_0000008"]
    assert_identical(finished_run, "run")


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    def slow_writer(file):
        file.write(b"first ")
        file.flush()
        files.write_atomically(tmp_path / "features", b"the other writer's")
        file.write(b"writer's")

    files.write_atomically(tmp_path / "features", slow_writer)
    assert names_in(tmp_path) == ["features"]
    assert (tmp_path / "features").read_bytes() == b"first writer's"
