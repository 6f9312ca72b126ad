"""Runs a command in the project's environment, which it sets up first if need be. Standard library only.

    bootstrap.py two-ranks [train's arguments]
    bootstrap.py test [pytest's arguments]
    bootstrap.py COMMAND [its arguments]

DINOV2_WIN_PYTHON names an interpreter to use as it is, instead of .venv.
"""

import hashlib
import os
import re
import signal
import ssl
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("Error: dinov2_win needs Python 3.11 or newer. Install it from python.org.")
if sys.maxsize < 2**32:
    sys.exit("Error: this Python is 32-bit, and PyTorch needs a 64-bit one. Install it from python.org.")

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from dinov2_win.commands.startup import INTERRUPTED  # noqa: E402
from dinov2_win.errors import UserError  # noqa: E402
from dinov2_win.system import console, gpus, interrupts, processes, windows  # noqa: E402
from dinov2_win.system.versions import TESTED_TORCH, TRITON_OF_TORCH, series  # noqa: E402

# Before 23.2, pip rejects PyTorch's index. From 24.2 it trusts the system's certificates, among them those of a
# company's proxy, and from 25.2 it resumes a download that was cut.
PIP = "pip>=25.2"


def pip_install(python: str, *arguments: str) -> list[str]:
    """Return the command that installs packages for the interpreter `python`."""
    return [python, "-m", "pip", "install", "--disable-pip-version-check", *arguments]


def run_step(command: list[str]) -> None:
    """Run one step of set-up, whose failure ends it."""
    if subprocess.run(command, cwd=ROOT).returncode:
        raise UserError(f"Set-up failed at: {' '.join(command)}\nFix what is reported above, and run this again.")


def answer_of(*command: str) -> str:
    """Return what a command prints, or an empty string if it fails or does not exist."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        return ""
    return "" if done.returncode else done.stdout.decode(errors="replace")


def upgrade_pip(python: str) -> None:
    """Install a recent pip. Behind a company's proxy, the old one can fetch it only with the system's certificates."""
    try:
        run_step(pip_install(python, PIP))
    except UserError:
        certificates = ssl.create_default_context().get_ca_certs(binary_form=True)
        if not certificates:
            raise
        print("Trying again with this computer's own certificates.")
        with tempfile.TemporaryDirectory() as folder:
            bundle = Path(folder, "certificates.pem")
            bundle.write_text("".join(map(ssl.DER_cert_to_PEM_cert, certificates)), encoding="ascii")
            run_step(pip_install(python, "--cert", str(bundle), PIP))


def index_options(index: str | None) -> list[str]:
    """Return pip's options for taking packages from `index`, or else from wherever it looks by itself."""
    return ["--index-url", index] if index else []


def torch_step(python: str, index: str | None, requirement: str = TESTED_TORCH) -> list[str]:
    """Return the command that installs torch."""
    return pip_install(python, *index_options(index), requirement, "torchvision")


def published_series(python: str, package: str, index: str | None = None) -> set[str]:
    """Return the releases of `package`, such as "2.14", that have a wheel for the interpreter `python`."""
    answer = answer_of(python, "-m", "pip", "index", "versions", "--only-binary=:all:", *index_options(index), package)
    listed = re.search(r"Available versions: (.*)", answer)
    return {series(version.strip()) for version in listed[1].split(",")} if listed else set()


def choose_torch(python: str, index: str | None, cards: Sequence[gpus.GPU]) -> str:
    """Return the requirement for torch. Cards on Windows get the newest that triton-windows has caught up with."""
    needs_triton = windows.WINDOWS and cards
    if not needs_triton or answer_of(python, "-m", "pip", "show", "torch"):  # An installed torch stays.
        return TESTED_TORCH
    torches = published_series(python, "torch", index)
    tritons = published_series(python, "triton-windows")
    paired = [torch for torch, triton in TRITON_OF_TORCH.items() if torch in torches and triton in tritons]
    return f"torch=={paired[-1]}.*" if paired else TESTED_TORCH


def add_triton(python: str, cards: Sequence[gpus.GPU]) -> None:
    """Try to install what `torch.compile` lacks on Windows. It is optional, so a failure does not stop set-up."""
    if windows.WINDOWS and cards:
        subprocess.run([python, "-m", "dinov2_win.system.triton_windows"], cwd=ROOT)


def add_onnx(python: str) -> None:
    """Try to install what the page's export needs, whose users have no terminal. The rest works without it."""
    packages = ("onnx", "onnxruntime", "onnxscript")
    if not answer_of(
        python, "-c", f"from importlib.util import find_spec; print(all(map(find_spec, {packages})) or '')"
    ).strip():
        subprocess.run(pip_install(python, "--retries=0", *packages), cwd=ROOT)


def base_interpreter(folder: Path, python: str) -> str | None:
    """Return the Python that the environment in `folder` was made from, or None if that is gone or replaced."""
    question = "import sys; print(sys.version.split()[0], sys._base_executable, sep='\\n')"
    answer = answer_of(python, "-I", "-S", "-X", "utf8", "-c", question).splitlines()
    settings = folder / "pyvenv.cfg"
    if len(answer) != 2 or not settings.exists():
        return None
    version, base = answer
    made_with = re.search(r"(?m)^version\w* *= *(\d+\.\d+)", settings.read_text("utf-8", errors="replace"))
    return None if made_with and made_with[1] != series(version) else base


def environment(for_tests: bool) -> str:
    """Return the interpreter in .venv. A setup that was cut short, is outdated or has lost its Python is redone."""
    folder = ROOT / ".venv"
    python = str(folder / ("Scripts/python.exe" if windows.WINDOWS else "bin/python"))
    base = base_interpreter(folder, python)
    if base is None and (folder / "pyvenv.cfg").exists():
        print(f"The Python that {folder} was made from is gone or replaced, so it is made again.")
        run_step([sys.executable, "-m", "venv", "--clear", "--without-pip", str(folder)])

    digest = hashlib.sha256((ROOT / "setup.cfg").read_bytes() + os.fsencode(ROOT)).hexdigest()[:12]
    # A finished setup leaves one of these marker files.
    ready = folder / f"ready-{digest}"
    ready_for_tests = folder / f"ready-{digest}-dev"
    marker = ready_for_tests if for_tests else ready
    if base and (marker.exists() or ready_for_tests.exists()):
        return python

    trouble = gpus.driver_trouble()
    if trouble:
        print(f"Warning: {trouble} Then delete {folder}, to get the torch build for your cards.")
    print(f"Setting up {folder}. This downloads PyTorch, once.")
    cards = gpus.find_gpus()
    # On Windows, the package that pip finds by itself cannot use a GPU.
    index = gpus.torch_index(cards) if cards else None
    if notice := gpus.left_out_notice(cards):
        print(notice)
    if not (base and ready.exists()):
        # The packages that are there suit only the Python that installed them, which need not be this one.
        run_step([base or sys.executable, "-m", "venv", str(folder)])
    upgrade_pip(python)
    run_step(torch_step(python, index, choose_torch(python, index, cards)))
    run_step(pip_install(python, "-e", ".[dev]" if for_tests else "."))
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
        command += ["-n", str(min(4, processes.usable_cores())), "--dist", "worksteal"]
    return command + arguments


def hand_over(command: list[str], children_may_stay: bool = False) -> int:
    """Let `command` take this process's place. Windows cannot do that, so there it runs as a child."""
    if not windows.WINDOWS:
        os.execvp(command[0], command)
    if not children_may_stay:
        processes.own_children()
    for number in interrupts.interrupt_signals():
        signal.signal(number, lambda *_: None)  # The command gets them too, and may want to save first.
    return subprocess.run(command).returncode


def main() -> int:
    """Run the command that the first argument names, and return its exit code."""
    console.tolerate_any_text()
    console.tolerate_lost_output()
    name, *arguments = console.command_line() or ["--help"]
    given_python = os.environ.get("DINOV2_WIN_PYTHON", "").strip('"')
    python = given_python or environment(for_tests=name == "test")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    if name == "test":
        os.chdir(ROOT)
        return hand_over(pytest_command(python, arguments))
    if name == "two-ranks":
        return hand_over([python, "-m", "dinov2_win", "train", *two_ranks(arguments)])
    if name == "app" and not given_python:
        add_onnx(python)
    return hand_over([python, "-m", "dinov2_win", name, *arguments], children_may_stay=name == "app")


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        sys.exit(INTERRUPTED)
