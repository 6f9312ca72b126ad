"""Against a real one-node Slurm, which these tests start in a network namespace of their own."""

import contextlib
import json
import os
import shutil
import socket
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    assert_identical,
    background,
    command_line,
    losses,
    metrics,
    run,
    train_arguments,
    train_here,
    wait_until,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("slurmctld") and os.geteuid() == 0), reason="needs root and Debian's slurm-wlm"
    ),
]

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SchedulerParameters=requeue_delay=1,sched_interval=1
DefMemPerNode=100
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    """Start a cluster, and yield a function that runs a command on its login node."""
    folder = tmp_path_factory.mktemp("slurm")
    namespace = f"dinov2-slurm-{os.getpid()}"
    (folder / "slurm.conf").write_text(SETTINGS.format(folder=folder, host=socket.gethostname().partition(".")[0]))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unlike v2, it leaves the system's groups alone
    (folder / "key").write_bytes(os.urandom(64))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    inside = ["ip", "netns", "exec", namespace]
    with contextlib.ExitStack() as stack:
        run(["ip", "netns", "add", namespace])
        stack.callback(run, ["ip", "netns", "delete", namespace])
        for words in ("link set lo up", "address add 10.77.0.1/32 dev lo"):  # Slurm resolves nothing without the second
            run(["ip", "-n", namespace, *words.split()])
        places = [f"--{kind}-file={folder / kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(background(["munged", "-Ff", f"--socket={folder}/munge", *places], folder / "munged.log"))
        wait_until((folder / "munge").exists, 30)
        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(background([*inside, daemon, "-D"], folder / f"{daemon}.log"))
        wait_until(lambda: "idle" in run([*inside, "sinfo"]), 60)
        yield lambda *words: run([*inside, *map(str, words)])
        run([*inside, "scancel", "--user=root"])


def test_a_submitted_run_saves_requeues_and_finishes(slurm, photos, other_photos):
    job = ("--slurm", "--ngpus", 0, "--timeout", 20)
    settings = ("--steps", 300)

    def is_requeued():
        state = slurm("scontrol", "show", "job", 1)
        return "Restarts=1" in state and "PENDING" in state

    words = command_line("train", *train_arguments(photos, "run", *settings, *job, "--no-resume"))
    assert "Submitted job 1" in slurm(*words)
    assert "MinMemoryNode=0 " in slurm("scontrol", "show", "job", 1)  # all of it, and not the cluster's default
    wait_until(lambda: len(metrics("run")) > 10)
    slurm("scancel", "--signal=USR2", 1)  # the warning that comes before pre-emption or the time limit
    wait_until(is_requeued, 120)

    slurm("scontrol", "update", "JobId=1", "StartTime=now")
    wait_until(lambda: "COMPLETED" in slurm("scontrol", "show", "job", 1))
    log = Path("run/logs/log.txt").read_text()
    assert "Paused at step" in log
    assert "Resuming at step" in log
    train_here(photos, "uninterrupted", *settings)
    assert_identical("run", "uninterrupted")

    data = ("--train-data", photos, "--val-data", other_photos, "--output-dir", "out")
    slurm(*command_line("evaluate", "knn", "--weights", "run", *data, *job, "--mem", "4G"))
    assert "MinMemoryNode=4G" in slurm("scontrol", "show", "job", 2)
    wait_until(lambda: "COMPLETED" in slurm("scontrol", "show", "job", 2))
    assert json.loads(Path("out/results.json").read_text())["images"] == 12


def test_a_job_that_slurm_terminates_and_requeues_resumes(slurm, photos):
    job = ("--slurm", "--ngpus", 0, "--timeout", 20, "--no-resume")
    slurm(*command_line("train", *train_arguments(photos, "run", "--steps", 100_000, *job)))
    wait_until(lambda: len(metrics("run")) > 3)
    slurm("scontrol", "requeue", 1)  # which sends SIGTERM, as preemption does
    wait_until(lambda: "PENDING" in slurm("scontrol", "show", "job", 1), 120)

    slurm("scontrol", "update", "JobId=1", "StartTime=now")
    wait_until(lambda: "Resuming at step" in Path("run/logs/log.txt").read_text(), 120)
    assert not Path("run/earlier-1").exists()
    assert "Traceback" not in Path("run/slurm/1/1_0_log.out").read_text()


def test_under_srun(slurm, photos, finished_run):
    words = command_line("train", *train_arguments(photos, "run", "train.global_batch_size=12"))
    assert "CPU, CPU" in slurm("srun", "--ntasks=2", *words)
    np.testing.assert_allclose(losses("run"), losses(finished_run), atol=2e-5)
