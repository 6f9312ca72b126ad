"""Images that go away or change, during a run or between two starts."""

import itertools
import multiprocessing
import os
import shutil
import threading
import types
from pathlib import Path

import pytest
import torch
from data_files import write_scenes
from helpers import (
    assert_identical,
    class_folders,
    command_here,
    command_in_background,
    metrics,
    on_ranks,
    picture,
    request,
    saved_tensors,
    train_arguments,
    train_here,
    wait_until,
)
from run_files import SAME_BATCH, contents, names_in

from dinov2_win.data.images import decoding, formats
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.loading.availability import DataUnreachable, read_patiently
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.errors import RunError
from dinov2_win.evaluation.frozen_model import FeatureKind, FrozenModel
from dinov2_win.storage.reading import read_weights
from dinov2_win.system import drives
from dinov2_win.training import trainer
from dinov2_win.training.train_step import TrainStep


@pytest.fixture
def after_step(monkeypatch):
    """Return a function that arranges for `action` to be called once a run in this process has taken `step`."""

    def arrange(step, action):
        update = TrainStep.update

        def update_then_act(train_step, *arguments):
            logged = update(train_step, *arguments)
            if train_step.steps_done == step:
                action()
            return logged

        monkeypatch.setattr(TrainStep, "update", update_then_act)

    return arrange


@pytest.mark.parametrize("workers", [0, 1])
def test_a_folder_that_is_gone_for_a_moment_changes_nothing(workers, photos, finished_run, after_step, monkeypatch):
    data = Path(shutil.copytree(photos, "data")).resolve()
    after_step(2, lambda: data.rename("away"))

    def return_soon(*_):
        threading.Timer(0.3, Path("away").resolve().rename, [data]).start()

    monkeypatch.setattr(drives.log, "warning", return_soon)  # the run warns once it misses the folder
    output = train_here(data, "run", SAME_BATCH, f"train.num_workers={workers}")
    assert "is back" in output
    assert "Skipping" not in output
    assert_identical(finished_run, "run")


@pytest.fixture
def lose_data(monkeypatch):
    """Return a function that takes the folder `data` away, until the first pause of whoever waits for it."""
    monkeypatch.setattr(drives, "time", types.SimpleNamespace(sleep=lambda _: Path("away").rename("data")))
    return lambda: Path("data").rename("away")


def test_segmenting_waits_at_every_reading(finished_run, lose_data, monkeypatch):
    def evaluate_and_predict(folder):
        options = ("--quick", "--weights", finished_run, "--output-dir", folder)
        output = command_here("evaluate", "segmentation", "--data", "data", *options)
        for size in (0, 32):
            options = ("--output", f"{folder}/{size}", f"data.tile_size={size}")
            output += command_here("predict", "--model", folder, "--data", "data/images/val", *options)
        assert "Skipping" not in output
        return [path.read_bytes() for path in sorted(Path(folder).rglob("*.png"))]

    write_scenes(Path("data"))
    expected = evaluate_and_predict("undisturbed")
    opened = formats.opened
    calls = itertools.count()

    def lose_data_and_open(ref):
        if drives.reading_seconds() and next(calls) % 2:
            lose_data()
        return opened(ref)

    monkeypatch.setattr(formats, "opened", lose_data_and_open)
    assert evaluate_and_predict("disturbed") == expected
    assert next(calls) > 20


def test_an_image_that_is_lost_halfway_is_read_again_with_the_same_random_choices(lose_data, monkeypatch):
    ref = open_dataset(str(class_folders(Path("data"), {"red": 1}))).ref(0)
    expected = decoding.decode(ref, decoding.Decoding())
    sizes = []
    read_file = formats._read_file

    def read_and_fail_once(*arguments):
        read_file(*arguments)
        monkeypatch.setattr(formats, "_read_file", read_file)
        lose_data()
        raise OSError("Input/output error")

    monkeypatch.setattr(formats, "_read_file", read_and_fail_once)
    with drives.waiting_for_data(5):
        pixels = decoding.decode(ref, decoding.Decoding(), lambda *size: sizes.append(size) or 1)
    assert (pixels == expected).all()
    assert len(sizes) == 1


def test_data_that_stays_away_is_waited_for_only_once(monkeypatch):
    warnings = []
    monkeypatch.setattr(drives.log, "warning", lambda *words: warnings.append(words))
    ref = ImageRef("a", "gone/a.png", container="gone")
    with drives.waiting_for_data(0.01), pytest.raises(DataUnreachable):
        read_patiently(lambda: decoding.decode(ref, decoding.Decoding()), 0.01)
    assert len(warnings) == 1


def test_a_folder_that_stays_away_stops_all_ranks_after_a_save(photos):
    data = Path(shutil.copytree(photos, "data"))
    settings = ("--steps", 100_000, "evaluation.knn_every=0", "data.wait_seconds=0.2", "train.global_batch_size=8")
    arguments = train_arguments(data, "run", *settings, "--nproc", 2, "parallel.strategy=fsdp")
    with command_in_background("train", *arguments) as process:
        wait_until(lambda: metrics("run"))
        data.rename("away")
        assert process.wait(120) == 1

    output = Path("output").read_text()
    assert "data is gone" in output
    assert "cannot be read" not in output
    assert "Traceback" not in output

    steps = len(metrics("run"))
    assert f"Resuming at step {steps}" in train_here("away", "run", *settings, "--stop-at", steps + 1)


@pytest.mark.cuda
def test_a_card_finishes_its_step_when_loading_the_next_one_fails(photos, after_step):
    data = Path(shutil.copytree(photos, "data"))
    settings = ("--device", "cuda", "--nproc", 1, "train.num_workers=0", "data.wait_seconds=0")
    after_step(2, lambda: data.rename("away"))  # Step 3 is on the card by then.
    assert "data is gone" in train_here(data, "run", *settings, status=1)
    assert names_in("run/checkpoints") == ["step_0000003"]


def test_a_failed_evaluation_does_not_end_a_run(photos, other_photos, finished_run, after_step):
    val = Path(shutil.copytree(other_photos, "val"))
    after_step(5, lambda: val.rename("renamed"))
    output = train_here(photos, "run", SAME_BATCH, "--val-data", val, "evaluation.knn_every=4", "data.wait_seconds=0")
    assert "Could not measure the teacher at step 8" in output
    assert "% at step 4. That is" in output
    assert_identical(finished_run, "run")


def test_a_measurement_that_runs_out_of_host_memory_does_not_end_a_run(photos, other_photos, after_step, monkeypatch):
    after_step(8, lambda: monkeypatch.setattr(FeatureKind, "of", lambda *_: torch.empty(1 << 50)))
    assert "Could not measure the teacher at step 8" in train_here(photos, "run", "--val-data", other_photos)
    assert names_in("run/checkpoints") == ["step_0000008"]


def test_measurements_recover_when_missing_images_return(photos, after_step):
    val = class_folders(Path("val"), {"red": 12, "green": 12, "blue": 12}, seed=1)
    after_step(2, lambda: (val / "red").rename("away"))
    after_step(3, lambda: Path("away").rename(val / "red"))
    output = train_here(photos, "run", "--val-data", val, "evaluation.knn_every=2", "--stop-at", 4)
    assert "Could not measure the teacher at step 2" in output
    assert "Step 4: k-NN" in output


def fail_on_the_last_rank(dist_ctx, request):
    """Train. On the last rank, the measurement of step 2 overflows the card, and the workers die after step 4."""
    update = TrainStep.update
    start_encoding = FrozenModel.start
    steps_done = 0

    def update_then_kill(train_step, *arguments):
        nonlocal steps_done
        steps_done += 1
        if steps_done == 4:
            for worker in multiprocessing.active_children():
                worker.kill()
        return update(train_step, *arguments)

    def encode_or_overflow(*arguments):
        if steps_done == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return start_encoding(*arguments)

    if dist_ctx.rank == dist_ctx.size - 1:
        TrainStep.update = update_then_kill
        FrozenModel.start = encode_or_overflow
    trainer.train(dist_ctx, request)


def test_one_ranks_failures_are_handled_by_all():
    data = class_folders(Path("data"), {"red": 40, "green": 40})  # more than one batch, so that both ranks measure
    settings = ("--steps", 1000, "evaluation.knn_every=2", "train.num_workers=1", "parallel.strategy=fsdp")
    asked = request("train", *train_arguments(data, "run", *settings))
    with pytest.raises(RunError, match="worker"):
        on_ranks(fail_on_the_last_rank, 2, asked._for_the_ranks())

    assert "Could not measure the teacher at step 2" in Path("run/logs/log.txt").read_text()
    assert names_in("run/checkpoints") == [f"step_{len(metrics('run')):07d}"]


@pytest.mark.skipif(os.name == "nt", reason="Making links needs a privilege on Windows")
def test_images_behind_a_link_to_a_lost_drive_are_not_blamed(photos, after_step):
    drive = Path(shutil.copytree(photos, "drive")).resolve()
    Path("data").mkdir()
    for folder in drive.iterdir():
        Path("data", folder.name).symlink_to(folder)
    after_step(3, lambda: drive.rename("away"))
    output = train_here("data", "run", "data.wait_seconds=0", status=1)
    assert "is gone" in output
    assert "Skipping" not in output
    assert names_in("run/checkpoints") == ["step_0000003"]


def test_scores_against_a_changed_bank_are_kept_apart(photos, other_photos):
    data = Path(shutil.copytree(photos, "data"))
    settings = ("--val-data", other_photos, "evaluation.knn_every=2")
    train_here(data, "run", *settings, "--stop-at", 2)
    picture(0).save(data / "blue" / "new.jpg")
    train_here(data, "run", *settings, "--accept-changed-data", "--stop-at", 4)
    assert read_weights("run/best_teacher_checkpoint.2.pth").notes["step"] == 4


def test_too_many_corrupt_images_stop_a_run_after_a_save(photos, after_step):
    data = Path(shutil.copytree(photos, "data"))

    def empty_all_files():
        for path in data.glob("*/*"):
            path.write_bytes(b"")

    after_step(3, empty_all_files)
    assert "Too many images" in train_here(data, "run", status=2)
    assert names_in("run/checkpoints") == ["step_0000003"]


def test_running_out_of_memory_saves_and_tries_smaller_plans(photos, finished_run, after_step, monkeypatch):
    def overflow(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB.")

    with monkeypatch.context() as patch:
        after_step(3, lambda: patch.setattr(torch.Tensor, "backward", overflow))
        output = train_here(photos, "run", SAME_BATCH, status=1)
    assert output.count("Resuming at step 3") == 2
    assert "2 of 2 blocks recomputed" in output
    assert "train.activation_checkpointing" in output

    assert "Resuming at step 3" in train_here(photos, "run", SAME_BATCH)
    assert_identical(finished_run, "run")


def test_added_and_removed_images_are_named_and_can_be_accepted(photos):
    data = Path(shutil.copytree(photos, "data"))
    train_here(data, "run", "--stop-at", 2)
    (data / "red" / "3.jpg").unlink()
    for name in ("new.jpg", "newer.jpg"):
        picture(0).save(data / "blue" / name)

    refusal = train_here(data, "run", status=2)
    assert "2 added (blue/new.jpg, blue/newer.jpg)" in refusal
    assert "1 removed (red/3.jpg)" in refusal
    assert "--accept-changed-data" in refusal

    assert "Resuming at step 2" in train_here(data, "run", "--accept-changed-data", "--stop-at", 4)
    assert "Resuming at step 4" in train_here(data, "run")  # the new set is the run's own from then on
    assert all(tensor.isfinite().all() for tensor in saved_tensors("run").values())


def test_a_finished_run_is_left_alone_when_its_data_has_changed(photos, other_photos, finished_run):
    def work():
        return {path: content for path, content in contents("run").items() if "logs" not in path.parts}

    shutil.copytree(finished_run, "run")
    data = Path(shutil.copytree(photos, "data"))
    picture(0).save(data / "blue" / "new.jpg")
    settings = (SAME_BATCH, "--val-data", other_photos)
    before = work()

    refusal = train_here(data, "run", *settings, status=2)
    assert "--extend" in refusal
    assert "--accept-changed-data" not in refusal
    assert "use --extend" in train_here(data, "run", *settings, "--accept-changed-data")
    assert work() == before

    train_here(data, "run", *settings, "--accept-changed-data", "--eval-only")
    assert Path("run/eval/manual_8/teacher_checkpoint.pth").exists()
    train_here(photos, "run", SAME_BATCH)  # without the images that the verdict is about
    assert Path("run/report.html").read_bytes() == (finished_run / "report.html").read_bytes()


def test_other_pixels_under_the_same_names_and_sizes_are_noticed():
    Path("data").mkdir()
    for seed in range(6):
        picture(seed).save(f"data/{seed}.bmp")
    train_here("data", "run", "--stop-at", 1)
    picture(9).save("data/4.bmp")
    assert "1 altered (4.bmp)" in train_here("data", "run", status=2)


def test_the_fingerprint_covers_labels(photos):
    def fingerprint(labels):
        Path("shard").mkdir(exist_ok=True)
        for number, label in enumerate(labels):
            shutil.copy(photos / "red" / f"{number}.jpg", "shard")
            Path(f"shard/{number}.cls").write_text(label)
        return open_dataset(shutil.make_archive(f"{labels}/0", "tar", "shard")).fingerprint

    first = fingerprint("aab")
    second = fingerprint("abb")
    assert first.listing == second.listing
    assert first.contents == second.contents
    assert first.labels != second.labels
