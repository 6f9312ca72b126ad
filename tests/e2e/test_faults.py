"""Real runs, killed, interrupted and left running."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import (
    OWN_CONSOLE,
    ROOT,
    all_ended,
    assert_identical,
    background,
    command_line,
    metrics,
    press_ctrl_c,
    run,
    train_arguments,
    train_here,
    wait_until,
)

ENDLESS = ("--steps", 100_000, "evaluation.knn_every=0")
TWO_RANKS_WITH_WORKERS = ("--nproc", 2, "train.num_workers=1")


def train_command(photos, *arguments):
    return command_line("train", *train_arguments(photos, "run", *arguments))


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def wait_for_steps(process, count):
    """Wait until the run has logged `count` steps, or has ended."""
    wait_until(lambda: len(metrics("run")) >= count or process.poll() is not None)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_random_kills_end_with_the_weights_of_an_undisturbed_run(strategy):
    output = run([sys.executable, ROOT / "scripts" / "soak.py", "--kills", "2", "--strategy", strategy])
    assert "2 kills" in output
    assert "identical" in output


def test_a_killed_rank_is_restarted_and_a_first_interrupt_saves(photos):
    command = train_command(photos, *ENDLESS, "--max-restarts", 1, "train.checkpoint_every=2")
    with background(command, "output", **OWN_CONSOLE) as process:
        wait_until(lambda: len(metrics("run")) > 3)
        [rank] = [child for child in descendants(process) if "spawn_main" in str(child.cmdline())]
        rank.kill()
        wait_until(lambda: "Resuming at step" in Path("output").read_text())
        press_ctrl_c(process)
        assert process.wait(120) == 130

    steps = len(metrics("run"))
    assert f"Paused at step {steps}" in Path("output").read_text()
    train_here(photos, "undisturbed", *ENDLESS, "--stop-at", steps)
    assert_identical("run", "undisturbed")


@pytest.mark.windows
def test_ctrl_c_saves_and_the_same_command_resumes(photos):
    command = train_command(photos, *ENDLESS, *TWO_RANKS_WITH_WORKERS)
    with background(command, "output", **OWN_CONSOLE) as process:
        wait_for_steps(process, 3)
        press_ctrl_c(process)
        assert process.wait(120) == 130, Path("output").read_text()
    paused_at = len(metrics("run"))
    assert f"Paused at step {paused_at}" in Path("output").read_text()
    assert "Traceback" not in Path("output").read_text()

    # The second time it is as under `| tee`, where Ctrl+C ends the reader of the output too.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=environment, **streams, **OWN_CONSOLE) as process:
        try:
            assert any(f"Resuming at step {paused_at}".encode() in line for line in process.stdout)
            process.stdout.close()
            wait_for_steps(process, paused_at + 1)
            press_ctrl_c(process)
            assert process.wait(120) == 130
        finally:
            process.kill()
    steps = len(metrics("run"))
    assert steps > paused_at
    assert Path(f"run/checkpoints/step_{steps:07d}").is_dir()


@pytest.mark.windows
def test_nothing_outlives_a_killed_launcher_and_all_listen_on_loopback(photos):
    command = train_command(photos, *ENDLESS, *TWO_RANKS_WITH_WORKERS)
    with background(command, "output") as process:
        wait_for_steps(process, 1)
        family = descendants(process)
        assert len(family) >= 4, Path("output").read_text()
        if os.name != "nt":  # Wine does not list sockets by process
            addresses = {socket.laddr.ip for member in family for socket in member.net_connections()}
            assert addresses == {"127.0.0.1"}
    wait_until(lambda: all_ended(family), 30)


def usage_at(process, step):
    """Wait until the run reaches `step`. Return the bytes and the handles that all its processes hold."""
    wait_until(lambda: any(row["iteration"] >= step for row in metrics("run")), 900)
    family = [psutil.Process(process.pid), *descendants(process)]
    memory = sum(member.memory_info().rss for member in family)
    handles = sum(member.num_handles() if os.name == "nt" else member.num_fds() for member in family)
    return memory, handles


@pytest.mark.slow
def test_memory_and_handles_stay_flat_over_2000_steps(photos, other_photos):
    settings = ("--steps", 2400, "--val-data", other_photos, "parallel.strategy=fsdp", "parallel.balance=false")
    periods = ("evaluation.knn_every=50", "train.checkpoint_every=50", "train.log_every=10")
    with background(train_command(photos, *TWO_RANKS_WITH_WORKERS, *settings, *periods), "output") as process:
        early_bytes, early_handles = usage_at(process, step=310)
        late_bytes, late_handles = usage_at(process, step=2310)
    assert late_bytes - early_bytes < 25 << 20
    assert late_handles - early_handles <= 2
