"""Slurm jobs without a cluster: what is queued, and what a job does when it is started, or started again."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from helpers import command_here, metrics, train_here
from run_files import SAME_BATCH

from dinov2_win import train
from dinov2_win.launch import launcher, slurm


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
    assert "--gpus=0,63" in queue[0]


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
        return 130

    monkeypatch.setattr(train, "main", save_and_stop)
    for name, value in {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "a"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with pytest.raises(SystemExit, match="130"):
        slurm._Task("train", [])()
    launcher.waiting.stop_requested.clear()
