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
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("Error: dinov2_win needs Python 3.11 or newer. Install it from python.org.")
if sys.maxsize < 2**32:
    sys.exit("Error: this Python is 32-bit, and PyTorch needs a 64-bit one. Install it from python.org.")

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from dinov2_win.cli.startup import INTERRUPTED  # noqa: E402
from dinov2_win.errors import UserError  # noqa: E402
from dinov2_win.system import gpus, os_support  # noqa: E402
from dinov2_win.system.versions import TESTED_TORCH  # noqa: E402


def pip_install(python: str, *arguments: str) -> list[str]:
    return [python, "-m", "pip", "install", "--disable-pip-version-check", *arguments]


def torch_steps(python: str, index: str | None) -> list[list[str]]:
    """The commands that install torch, from `index` or else from wherever pip looks by itself."""
    source = ["--index-url", index] if index else []
    return [
        # Python 3.11 came with pips that reject PyTorch's index: "inconsistent Name: typing-extensions".
        pip_install(python, "pip>=23.2"),
        pip_install(python, *source, TESTED_TORCH, "torchvision"),
    ]


def environment(for_tests: bool) -> str:
    """The interpreter in .venv. A set-up that was cut short, or that setup.cfg has outdated, is done again."""
    folder = ROOT / ".venv"
    python = str(folder / ("Scripts/python.exe" if os_support.WINDOWS else "bin/python"))
    digest = hashlib.sha256((ROOT / "setup.cfg").read_bytes() + os.fsencode(ROOT)).hexdigest()[:12]
    plain, full = (folder / f"ready-{digest}{suffix}" for suffix in ("", "-dev"))
    if full.exists() or (plain.exists() and not for_tests):
        return python
    if trouble := gpus.driver_trouble():
        print(f"Warning: {trouble} Then delete {folder}, to get the torch build for your cards.")
    print(f"Setting up {folder}. This downloads PyTorch, once.")
    found = gpus.find_gpus()
    # On Windows, the package that pip finds by itself cannot use a GPU.
    index = gpus.torch_index(found) if found else None
    steps = [] if plain.exists() else [[sys.executable, "-m", "venv", str(folder)]]
    steps += torch_steps(python, index)
    steps.append(pip_install(python, "-e", ".[dev]" if for_tests else "."))
    for step in steps:
        if subprocess.run(step, cwd=ROOT).returncode:
            raise UserError(f"Set-up failed at: {' '.join(step)}\nFix what is reported above, and run this again.")
    (full if for_tests else plain).touch()
    return python


def two_ranks(arguments: list[str]) -> list[str]:
    flags = {argument.partition("=")[0] for argument in arguments}
    if not flags & {"--config", "--config-file", "--data", "--train-dataset", "--init", "--pretrained-weights"}:
        arguments = ["--config", "demo.yaml", *arguments]
    if flags & {"--nproc", "--gpus"}:
        return arguments
    if (count := gpus.visible_gpu_count()) < 2:
        where = (
            "one NVIDIA card, so two ranks will share it" if count else "no NVIDIA card, so two ranks will use the CPU"
        )
        print(f"Fewer than two GPUs: this machine has {where}.")
    return ["--nproc", "2", *arguments]


def main() -> int:
    os_support.tolerate_any_text()
    os_support.tolerate_lost_output()
    name, *arguments = os_support.command_line() or ["--help"]
    python = os.environ.get("DINOV2_WIN_PYTHON", "").strip('"') or environment(for_tests=name == "test")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    if name == "test":
        os.chdir(ROOT)
        serial = subprocess.run([python, "-c", "import xdist"], capture_output=True).returncode
        words = [
            python,
            "-m",
            "pytest",
            *([] if serial else ["-n", str(min(4, os_support.usable_cores()))]),
            *arguments,
        ]
    else:
        words = [
            python,
            "-m",
            "dinov2_win",
            *(["train", *two_ranks(arguments)] if name == "two-ranks" else [name, *arguments]),
        ]
    if not os_support.WINDOWS:
        os.execvp(python, words)
    os_support.own_children()
    for number in os_support.interrupt_signals():
        signal.signal(number, lambda *_: None)  # the command gets them too, and may want to save first
    return subprocess.run(words).returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(INTERRUPTED)
