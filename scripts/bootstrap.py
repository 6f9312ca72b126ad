"""Runs a command in the project's environment, which it sets up first if need be. Standard library only.

    bootstrap.py two-ranks [train's arguments]
    bootstrap.py test [pytest's arguments]
    bootstrap.py COMMAND [its arguments]

DINOV2_WIN_PYTHON names an interpreter to use as it is, instead of .venv.
"""

import hashlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("Error: dinov2_win needs Python 3.11 or newer. Install it from python.org.")
if sys.maxsize < 2**32:
    sys.exit("Error: this Python is 32-bit, and PyTorch needs a 64-bit one. Install it from python.org.")

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from dinov2_win.cli.startup import INTERRUPTED  # noqa: E402
from dinov2_win.errors import UserError  # noqa: E402
from dinov2_win.system import console, gpus, interrupts, processes, windows  # noqa: E402
from dinov2_win.system.versions import TESTED_TORCH  # noqa: E402


def pip_install(python: str, *arguments: str) -> list[str]:
    """Return the command that installs packages for the interpreter `python`."""
    return [python, "-m", "pip", "install", "--disable-pip-version-check", *arguments]


def torch_steps(python: str, index: str | None) -> list[list[str]]:
    """Return the commands that install torch, from `index` or else from wherever pip looks by itself."""
    source = ["--index-url", index] if index else []
    return [
        # Python 3.11 came with pips that reject PyTorch's index: "inconsistent Name: typing-extensions".
        pip_install(python, "pip>=23.2"),
        pip_install(python, *source, TESTED_TORCH, "torchvision"),
    ]


def add_triton(python: str, cards: Sequence[gpus.GPU]) -> None:
    """Try to install what `torch.compile` lacks on Windows. It is optional, so a failure does not stop set-up."""
    if windows.WINDOWS and cards:
        subprocess.run([python, "-m", "dinov2_win.system.triton_windows"], cwd=ROOT)


def environment(for_tests: bool) -> str:
    """Return the interpreter in .venv. A setup that was cut short, or that setup.cfg has outdated, is redone."""
    folder = ROOT / ".venv"
    python = str(folder / ("Scripts/python.exe" if windows.WINDOWS else "bin/python"))
    digest = hashlib.sha256((ROOT / "setup.cfg").read_bytes() + os.fsencode(ROOT)).hexdigest()[:12]
    # A finished setup leaves one of these marker files.
    ready = folder / f"ready-{digest}"
    ready_for_tests = folder / f"ready-{digest}-dev"
    marker = ready_for_tests if for_tests else ready
    if marker.exists() or ready_for_tests.exists():
        return python

    trouble = gpus.driver_trouble()
    if trouble:
        print(f"Warning: {trouble} Then delete {folder}, to get the torch build for your cards.")
    print(f"Setting up {folder}. This downloads PyTorch, once.")
    cards = gpus.find_gpus()
    # On Windows, the package that pip finds by itself cannot use a GPU.
    index = gpus.torch_index(cards) if cards else None
    steps = [] if ready.exists() else [[sys.executable, "-m", "venv", str(folder)]]
    steps += torch_steps(python, index)
    steps.append(pip_install(python, "-e", ".[dev]" if for_tests else "."))
    for step in steps:
        if subprocess.run(step, cwd=ROOT).returncode:
            raise UserError(f"Set-up failed at: {' '.join(step)}\nFix what is reported above, and run this again.")
    add_triton(python, cards)
    marker.touch()
    return python


def two_ranks(arguments: list[str]) -> list[str]:
    """Return the arguments of `train` for two ranks, on the demo unless the user says what to train."""
    flags = {argument.partition("=")[0] for argument in arguments}
    if not flags & {"--config", "--config-file", "--data", "--train-dataset", "--init", "--pretrained-weights"}:
        arguments = ["--config", "demo.yaml", *arguments]
    if flags & {"--nproc", "--gpus"}:
        return arguments
    count = gpus.visible_gpu_count()
    if count == 0:
        print("Fewer than two GPUs: this machine has no NVIDIA card, so two ranks will use the CPU.")
    elif count == 1:
        print("Fewer than two GPUs: this machine has one NVIDIA card, so two ranks will share it.")
    return ["--nproc", "2", *arguments]


def pytest_command(python: str, arguments: list[str]) -> list[str]:
    """Return the command that runs the tests, on several cores if pytest-xdist is installed."""
    command = [python, "-m", "pytest"]
    has_xdist = subprocess.run([python, "-c", "import xdist"], capture_output=True).returncode == 0
    if has_xdist:
        command += ["-n", str(min(4, processes.usable_cores()))]
    return command + arguments


def hand_over(command: list[str]) -> int:
    """Let `command` take this process's place. Windows cannot do that, so there it runs as a child."""
    if not windows.WINDOWS:
        os.execvp(command[0], command)
    processes.own_children()
    for number in interrupts.interrupt_signals():
        signal.signal(number, lambda *_: None)  # The command gets them too, and may want to save first.
    return subprocess.run(command).returncode


def main() -> int:
    """Run the command that the first argument names, and return its exit code."""
    console.tolerate_any_text()
    console.tolerate_lost_output()
    name, *arguments = console.command_line() or ["--help"]
    python = os.environ.get("DINOV2_WIN_PYTHON", "").strip('"') or environment(for_tests=name == "test")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    if name == "test":
        os.chdir(ROOT)
        return hand_over(pytest_command(python, arguments))
    if name == "two-ranks":
        return hand_over([python, "-m", "dinov2_win", "train", *two_ranks(arguments)])
    return hand_over([python, "-m", "dinov2_win", name, *arguments])


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(INTERRUPTED)
