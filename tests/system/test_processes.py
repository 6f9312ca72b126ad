"""What ranks and workers start with: their threads, their speed and their standard streams."""

import ctypes
import os
import struct
import sys
from pathlib import Path

import psutil
import pytest
from helpers import command_line, metrics, run, train_arguments

from dinov2_win.data.loading.worker_pool import WorkerPool
from dinov2_win.system import processes


def in_a_worker(function):
    with WorkerPool(1, 16) as pool:
        [(_, result, _)] = pool.map(function, [None])
    return result


def count_threads(*_):
    return psutil.Process().num_threads()


@pytest.mark.skipif(sys.platform != "linux" or psutil.cpu_count() < 2, reason="counts the threads of Linux's OpenBLAS")
def test_a_worker_starts_no_thread_for_each_core(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    earlier = dict(os.environ)
    assert in_a_worker(count_threads) == 2  # One works, and one listens.
    assert dict(os.environ) == earlier


def power_throttling(*_):
    """Return which kinds of throttling this process decides on and which are on, or None if Windows does not say."""
    state = ctypes.create_string_buffer(struct.pack("III", 1, 0, 0), 12)
    ask = getattr(ctypes.WinDLL("kernel32"), "GetProcessInformation", None)
    return struct.unpack("4xII", state) if ask and ask(ctypes.c_void_p(-1), 4, state, len(state)) else None


@pytest.mark.windows
@pytest.mark.skipif(os.name != "nt", reason="Windows' own calls")
def test_ranks_and_workers_opt_out_of_power_throttling():
    processes.prepare_for_torch()  # as each rank does
    if power_throttling() is None:
        pytest.skip("only Windows 11 reports a process's throttling")
    assert power_throttling() == in_a_worker(power_throttling) == (1, 0)


@pytest.mark.windows
def test_a_run_trains_without_standard_streams(photos):
    settings = ("--stop-at", 2, "train.num_workers=1", "evaluation.knn_every=0")
    words = command_line("train", *train_arguments(photos, "run", *settings))
    if os.name == "nt":
        # Without handles to inherit, pythonw has no streams.
        start = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:], creationflags=8))"  # DETACHED_PROCESS
        run([sys.executable, "-c", start, Path(sys.executable).with_name("pythonw.exe"), *words[1:]])
    else:
        run(["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh", *words])
    assert len(metrics("run")) == 2
