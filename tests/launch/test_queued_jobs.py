"""Slurm jobs without a cluster: what is queued, and what a job does when it is started, or started again."""

import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
from helpers import command_here, metrics, train_here
from run_files import SAME_BATCH

from dinov2_win import train
from dinov2_win.launch import launcher, slurm

# Pickled by the first release, where the class was `dinov2_win.runtime.slurm._Task`.
FIRST_RELEASE_TASK = (
    b"\x80\x05\x95p\x00\x00\x00\x00\x00\x00\x00\x8c\x18dinov2_win.runtime.slurm\x94\x8c\x05_Task\x94\x93\x94)\x81\x94}"
    b"\x94(\x8c\x07command\x94\x8c\x05train\x94\x8c\targuments\x94]\x94(\x8c\x06--data\x94\x8c\x06photos\x94\x8c\x0b"
    b"--no-resume\x94eub."
)


def test_a_job_of_the_first_release_still_loads():
    task = pickle.loads(FIRST_RELEASE_TASK)
    assert task == slurm._Task(command="train", arguments=["--data", "photos", "--no-resume"])


@pytest.fixture
def queue(monkeypatch):
    """List the arguments of the jobs that are submitted."""
    jobs = []
    monkeypatch.setattr(slurm, "submit", lambda name, words, request, folder: jobs.append(words))
    return jobs


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--config distill", "Give --teacher"),
        ("--init missing.pth", "no weights at missing.pth"),
        ("--eval-only", "needs a checkpoint"),
        ("--gpus 1,1", "distinct cards"),
    ],
)
def test_a_job_that_would_fail_is_not_queued(words, message, queue, photos):
    assert message in command_here("train", "--data", photos, "--slurm", *words.split(), status=2)
    assert queue == []


def test_the_cards_of_a_job_need_not_be_in_the_login_node(queue, photos):
    train_here(photos, "run", "--slurm", "--gpus", "0,63")
    assert queue[0][-2:] == ["--gpus", "0,63"]


def test_no_resume_acts_once_however_often_a_job_is_requeued(queue, photos, finished_run, monkeypatch):
    shutil.copytree(finished_run, "run")
    train_here(photos, "run", SAME_BATCH, "evaluation.knn_every=0", "--no-resume", "--slurm")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")  # Its first node failed before anything had been done.
    assert "earlier-1" in command_here("train", *queue[0], "--stop-at", 1)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "2")
    assert "Resuming at step 1" in command_here("train", *queue[0], "--stop-at", 2)
    assert len(metrics("run")) == 2
    assert not Path("run/earlier-2").exists()


@pytest.mark.skipif(os.name == "nt", reason="Slurm's signals do not exist on Windows")
def test_a_job_that_slurm_terminates_exits_without_a_traceback(monkeypatch):
    def save_and_stop(_):
        with launcher._handling_interrupts(graceful=True):
            signal.raise_signal(signal.SIGTERM)
        return train.INTERRUPTED

    monkeypatch.setattr(train, "main", save_and_stop)
    for name, value in {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with pytest.raises(SystemExit, match="130"):
        slurm._Task("train", [])()
    launcher.waiting.stop_requested.clear()
