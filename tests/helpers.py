"""What many tests share: starting ranks and commands, and making images."""

import contextlib
import importlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
from forking import CAN_FORK, forked_ranks, start_command
from PIL import Image

from dinov2_win.commands import request_class
from dinov2_win.commands.spelling import from_words
from dinov2_win.config import build_config, parse_overrides, read_settings, resolve
from dinov2_win.distributed.placement import Connection, Placement
from dinov2_win.errors import UserError
from dinov2_win.launch import launcher, rank
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.system import logs

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "fixtures" / "tiny.yaml"
LOSSES = ("dino_global_crops_loss", "dino_local_crops_loss", "koleo_loss", "ibot_loss")


def on_ranks(function, ranks, *arguments, device="cpu", timeout=120, spawn=False, **connection):
    """Call `function(dist_ctx, *arguments)` in new processes, and return each rank's result.

    Ranks on the CPU are forked, which is much faster. With `spawn`, they start as the product's own do.
    """
    options = Launch(ranks, connection=Connection(device=device, timeout=timeout, **connection))
    with contextlib.nullcontext() if spawn or device != "cpu" else forked_ranks():
        return launch(function, *arguments, options=options)


def free_port():
    """Return a port on loopback that nothing listens on."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def tiny_config(*overrides, ranks=1):
    """Return the resolved config of a model that takes milliseconds for a step, with `key=value` overrides."""
    config = build_config(read_settings(TINY), parse_overrides(overrides))
    return resolve(config, ranks=ranks)


def request(name, *arguments):
    """Return what these words ask of the command `name`."""
    return from_words(request_class(name), list(map(str, arguments)))


def command_line(name, *arguments):
    """Return the words that start the command `name`."""
    return [sys.executable, "-m", f"dinov2_win.{name}", *map(str, arguments)]


def command(name, *arguments, status=0, **options):
    """Run a command as a user would, and return all that it printed."""
    return run(command_line(name, *arguments), status, **options)


def run(words, status=0, **options):
    """Run a program, check its exit code, and return all that it printed."""
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=1200, **options
    )
    output = done.stdout.decode(errors="replace")
    assert done.returncode == status, output
    if status == UserError.exit_code:
        assert "Traceback" not in output, output
    return output


def command_here(name, *arguments, status=0):
    """Run a command on one rank in this process, which saves importing torch again. Return what it printed."""

    def only_rank(entry, given, options):
        return [rank.run(entry, given, Placement(None), options.connection)]

    with mock.patch.object(launcher, "_attempt", only_rank):
        return _call_main(name, arguments, status)


def command_on_ranks(name, *arguments, status=0):
    """Run a command whose launcher is this process, on forked CPU ranks. Return what the launcher printed."""
    with forked_ranks():
        return _call_main(name, arguments, status)


def _call_main(name, arguments, status):
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        exit_code = importlib.import_module(f"dinov2_win.{name}").main(list(map(str, arguments)))
    logs.start_logging()  # closes the log file
    assert exit_code == status, output.getvalue()
    return output.getvalue()


def train_here(data, output, *arguments, status=0):
    """Train the tiny model in this process, and return what was printed."""
    return command_here("train", *train_arguments(data, output, *arguments), status=status)


def train_on_ranks(data, output, *arguments, status=0):
    """Train the tiny model on forked ranks, as many as `--nproc` says. Return what the launcher printed."""
    return command_on_ranks("train", *train_arguments(data, output, *arguments), status=status)


def saved_tensors(run_folder):
    """Return the tensors of a run's newest checkpoint, by name."""
    from dinov2_win.storage import checkpoints

    return dict(checkpoints.newest(Path(run_folder) / "checkpoints").tensors())


def assert_identical(first_run, second_run):
    """Check that two runs logged the same losses and saved the same bits."""
    first = saved_tensors(first_run)
    second = saved_tensors(second_run)
    assert first.keys() == second.keys()
    assert [name for name in first if not first[name].equal(second[name])] == []
    np.testing.assert_array_equal(losses(first_run), losses(second_run))


def train_arguments(data, output, *arguments):
    """Return the arguments that train the tiny model on the CPU."""
    return ["--config", TINY, "--data", data, "--output-dir", output, "--device", "cpu", *arguments]


def train(data, output, *arguments, **options):
    """Train the tiny model in a new process, and return what it printed."""
    return command("train", *train_arguments(data, output, *arguments), **options)


@contextlib.contextmanager
def background(words, log, **options):
    """Start a process whose output goes to the file `log`, and end it after the block."""
    with open(log, "wb") as file:
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def command_in_background(name, *arguments, log="output"):
    """Do the same for a command, which is forked where that is possible."""
    if not CAN_FORK:
        with background(command_line(name, *arguments), log) as process:
            yield process
        return
    Path(log).write_bytes(b"")
    process = start_command(name, arguments, log)
    try:
        yield SimpleNamespace(pid=process.pid, wait=lambda seconds: process.join(seconds) or process.exitcode)
    finally:
        process.kill()
        process.join()


def wait_until(condition, seconds=180):
    """Poll `condition` until it returns something true, and return that."""
    limit = time.monotonic() + seconds
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < limit, "the condition never came true"
        time.sleep(0.02)


def all_ended(processes):
    """Return whether all of these psutil processes have ended."""

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def metrics(run_folder):
    """Return the complete lines of a run's metrics so far."""
    path = Path(run_folder) / "training_metrics.json"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def losses(run_folder):
    """Return a run's logged losses as an array [steps, len(LOSSES)]."""
    rows = [row for row in metrics(run_folder) if "total_loss" in row]
    return np.array([[row[name] for name in LOSSES] for row in rows])


def picture(seed, size=(48, 40), tint=(0, 0, 0)):
    """Return a smooth random image."""
    coarse = np.random.default_rng(seed).integers(0, 128, (5, 6, 3)) + tint
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def class_folders(root, counts, seed=0):
    """Write JPEGs in one folder for each class, and return `root`. The classes differ in color."""
    tints = {"red": (127, 0, 0), "green": (0, 127, 0), "blue": (0, 0, 127)}
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for index in range(count):
            picture([seed, index, len(name)], tint=tints[name]).save(root / name / f"{index}.jpg")
    return root


# For `background`: a console or process group that the test is not in, so that `press_ctrl_c` spares the test.
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if sys.platform == "win32" else {"process_group": 0}

_PRESS_ON_WINDOWS = """
import ctypes, sys
kernel = ctypes.WinDLL("kernel32")
kernel.FreeConsole()
assert kernel.AttachConsole(int(sys.argv[1]))
assert kernel.SetConsoleCtrlHandler(None, True)
assert kernel.GenerateConsoleCtrlEvent(0, 0)
"""


def press_ctrl_c(process):
    """Interrupt a process that was started with `OWN_CONSOLE` and all its descendants, as the keys would."""
    if sys.platform == "win32":
        run([sys.executable, "-c", _PRESS_ON_WINDOWS, str(process.pid)])
    else:
        os.killpg(process.pid, signal.SIGINT)
