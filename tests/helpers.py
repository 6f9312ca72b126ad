"""What many tests share: starting ranks and commands, and making images."""

import contextlib
import importlib
import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
from PIL import Image

from dinov2_win.config import build_config, parse_overrides, read_settings, resolve
from dinov2_win.distributed.placement import Connection, Placement
from dinov2_win.launch import launcher, rank
from dinov2_win.launch.launcher import Launch, launch
from dinov2_win.system import logs

ROOT = Path(__file__).parent.parent
TINY = ROOT / "tests" / "fixtures" / "tiny.yaml"
LOSSES = ("dino_global_crops_loss", "dino_local_crops_loss", "koleo_loss", "ibot_loss")


def on_ranks(function, ranks, *arguments, device="cpu", **connection):
    """Each rank's result of `function(world, *arguments)`."""
    options = Launch(ranks, connection=Connection(device=device, **{"timeout": 120} | connection))
    return launch(function, *arguments, options=options)


def tiny_config(*overrides, ranks=1):
    """Return the resolved config of a model that takes milliseconds for a step, with `key=value` overrides."""
    config = build_config(read_settings(TINY), parse_overrides(overrides))
    return resolve(config, ranks=ranks)


def command_line(name, *arguments):
    return [sys.executable, "-m", f"dinov2_win.{name}", *map(str, arguments)]


def command(name, *arguments, status=0, **options):
    """Run a command as a user would, and return all that it printed."""
    return run(command_line(name, *arguments), status, **options)


def run(words, status=0, **options):
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=1200, **options
    )
    output = done.stdout.decode(errors="replace")
    assert done.returncode == status, output
    assert status != 2 or "Traceback" not in output, output
    return output


def here(name, *arguments, status=0):
    """Like `command` on one rank, but in this process, which saves importing torch again."""

    def only_rank(entry, given, options):
        return [rank.run(entry, given, Placement(None), options.connection)]

    output = io.StringIO()
    with (
        mock.patch.object(launcher, "_attempt", only_rank),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        found = importlib.import_module(f"dinov2_win.{name}").main(list(map(str, arguments)))
    logs.start_logging()  # closes the log file
    assert found == status, output.getvalue()
    return output.getvalue()


def train_here(data, output, *arguments, status=0):
    return here("train", *train_arguments(data, output, *arguments), status=status)


def saved_tensors(run_folder):
    from dinov2_win.weights import checkpoints

    return dict(checkpoints.newest(Path(run_folder) / "checkpoints").tensors())


def assert_identical(first_run, second_run):
    first, second = saved_tensors(first_run), saved_tensors(second_run)
    assert first.keys() == second.keys()
    assert [name for name in first if not first[name].equal(second[name])] == []
    np.testing.assert_array_equal(losses(first_run), losses(second_run))


def train_arguments(data, output, *arguments):
    return ["--config", TINY, "--data", data, "--output-dir", output, "--device", "cpu", *arguments]


def train(data, output, *arguments, **options):
    return command("train", *train_arguments(data, output, *arguments), **options)


@contextlib.contextmanager
def background(words, log, **options):
    """A process whose output goes to the file `log`, and which is ended afterwards."""
    with open(log, "wb") as file:
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_until(condition, seconds=300):
    limit = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < limit, "the condition never came true"
        time.sleep(0.02)
    return result


def gone(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


def metrics(run_folder):
    path = Path(run_folder) / "training_metrics.json"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def losses(run_folder):
    return np.array([[row[name] for name in LOSSES] for row in metrics(run_folder) if "total_loss" in row])


def picture(seed, size=(48, 40), tint=(0, 0, 0)):
    coarse = np.random.default_rng(seed).integers(0, 128, (5, 6, 3)) + tint
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def class_folders(root, counts, seed=0):
    """JPEGs in one folder for each class. The classes differ in colour."""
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
