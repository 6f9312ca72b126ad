"""Ctrl+C and closed pipes, at every stage of a command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import OWN_CONSOLE, background, command_line, metrics, press_ctrl_c, run, train_arguments, wait_until

from dinov2_win.__main__ import COMMANDS

# Python imports `sitecustomize` by itself. This one holds a command in the first import that takes any time.
SLOW_IMPORT = """
import pathlib, sys, time

class Slow:
    def find_spec(self, name, *_):
        if name.partition(".")[0] in ("omegaconf", "yaml", "numpy", "PIL", "psutil", "torch"):
            pathlib.Path("waiting").touch()
            while True:
                time.sleep(0.02)

sys.meta_path.insert(0, Slow())
"""

# A spawned process imports its parent's script before it runs any code of ours. This one waits there for the test.
SLOW_CHILDREN = """
import os, pathlib, sys, time

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.02)

def add(job, buffer):
    return job + 1

def use_a_worker(*_):
    from dinov2_win.data.loading.worker_pool import WorkerPool
    os.environ["ROLE"] = "worker"
    with WorkerPool(1, 16) as workers:
        return [result for _, result, _ in workers.map(add, [41])]

if __name__ == "__main__":
    from dinov2_win.launch import launcher
    from dinov2_win.distributed.placement import Connection
    os.environ["ROLE"] = "rank"
    if sys.argv[1] == "launcher":
        options = launcher.Launch(connection=Connection(device="cpu"))
        print(launcher.launch(use_a_worker, bytes(1 << 20), options=options, saves_on_interrupt=True))
    else:  # as under torchrun, where the process that handles Ctrl+C has workers of its own
        import signal
        signal.signal(signal.SIGINT, lambda *_: None)
        print([use_a_worker()])
else:
    pathlib.Path(os.environ["ROLE"] + " is starting").touch()
    wait_for(os.environ["ROLE"] + " may go on")
"""


def buffered(**variables):
    """Return our environment with `variables` added, and with Python's output buffered as usual."""
    return {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"} | variables


@pytest.mark.parametrize(
    "start",
    [
        *(["-m", f"dinov2_win.{name}"] for name in COMMANDS),
        pytest.param(["-m", "dinov2_win", "train"], marks=pytest.mark.windows),
        ["-c", "from dinov2_win.__main__ import main; main()", "train"],  # as pip's `dinov2-win` does
    ],
    ids=" ".join,
)
def test_ctrl_c_while_a_command_is_imported(start, tmp_path):
    Path("sitecustomize.py").write_text(SLOW_IMPORT)
    environment = buffered(PYTHONPATH=f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    with background([sys.executable, *start], "output", env=environment, **OWN_CONSOLE) as process:
        wait_until(lambda: Path("waiting").exists() or process.poll() is not None)
        press_ctrl_c(process)
        assert process.wait(60) == 130, Path("output").read_text()
    assert Path("output").read_text().endswith("Stopped.\n")
    assert "Traceback" not in Path("output").read_text()


def test_importing_a_command_leaves_the_callers_ctrl_c_and_output_alone():
    check = "print(signal.getsignal(signal.SIGINT) is signal.default_int_handler, sys.stdout is sys.__stdout__)"
    assert run([sys.executable, "-c", f"import signal, sys, dinov2_win.train; {check}"]).strip() == "True True"


def test_ctrl_c_that_a_library_turns_into_another_error():
    program = """
import signal, sys
from dinov2_win.commands.base import run_guarded

def work():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise ImportError("the extension failed to load") from None

sys.exit(run_guarded(work).exit_code)
"""
    assert run([sys.executable, "-c", program], status=130) == ""


@pytest.mark.windows
@pytest.mark.parametrize(("parent", "starting"), [("launcher", "rank"), ("launcher", "worker"), ("rank", "worker")])
def test_ranks_and_workers_ignore_ctrl_c_while_they_start(parent, starting):
    Path("program.py").write_text(SLOW_CHILDREN)
    other_role = "worker" if starting == "rank" else "rank"
    Path(f"{other_role} may go on").touch()
    with background([sys.executable, "program.py", parent], "output", **OWN_CONSOLE) as process:
        wait_until(lambda: Path(f"{starting} is starting").exists() or process.poll() is not None)
        press_ctrl_c(process)
        Path(f"{starting} may go on").touch()
        assert process.wait(300) == 0, Path("output").read_text()
    assert Path("output").read_text().endswith("[[42]]\n")
    assert "Traceback" not in Path("output").read_text()


@pytest.mark.windows
def test_a_worker_that_dies_while_it_starts_is_reported():
    Path("program.py").write_text(SLOW_CHILDREN.partition("else:\n    pathlib")[0] + "else:\n    os._exit(7)")
    assert "A loader worker ended with exit code 7" in run([sys.executable, "program.py", "rank"], status=1)


def without_a_reader(words, stream):
    """Return the exit code when nobody reads `stream`, and what went to the other stream."""
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, stream: writer}
    done = subprocess.run(words, stdin=subprocess.DEVNULL, env=buffered(), timeout=600, **streams)
    os.close(writer)
    return done.returncode, (done.stdout or done.stderr or b"").decode()


@pytest.mark.parametrize(
    ("words", "stream", "status"),
    [
        pytest.param(["dinov2_win", "--help"], "stdout", 0, marks=pytest.mark.windows),
        (["dinov2_win", "nonsense"], "stderr", 2),
        (["dinov2_win.export", "--help"], "stdout", 0),
        (["dinov2_win.embed", "--nonsense"], "stderr", 2),
    ],
)
def test_a_closed_pipe_changes_no_exit_code(words, stream, status):
    assert without_a_reader([sys.executable, "-m", *words], stream) == (status, "")


def test_a_run_outlives_the_reader_of_its_output(photos):
    words = command_line("train", *train_arguments(photos, "run", "train.num_workers=1", "evaluation.knn_every=0"))
    assert without_a_reader(words, "stdout") == (0, "")
    assert len(metrics("run")) == 8
    assert "Saved" in Path("run/logs/log.txt").read_text()
