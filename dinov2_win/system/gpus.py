"""The NVIDIA cards as the driver reports them, and the torch build that suits them. Standard library only."""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from dinov2_win.errors import UserError
from dinov2_win.system.versions import TESTED_TORCH


class GPU(NamedTuple):
    """One card, as nvidia-smi reports it."""

    name: str
    mebibytes: int  # of video memory
    driver: str  # the driver's version
    capability: float  # CUDA's compute capability, such as 8.9


def find_gpus() -> tuple[GPU, ...]:
    """Return all of this machine's NVIDIA cards, whether or not CUDA_VISIBLE_DEVICES hides them."""
    answer, _ = _inventory()
    gpus = []
    for line in answer.splitlines():
        if line.count(", ") >= 3:
            name, mebibytes, driver, capability = line.rsplit(", ", 3)
            gpus.append(GPU(name, int(_number(mebibytes)), driver, _number(capability)))
    return tuple(gpus)


def driver_trouble() -> str:
    """Return a message if there is an NVIDIA driver that does not answer, and otherwise an empty string."""
    _, complaint = _inventory()
    if not complaint:
        return ""
    return f"nvidia-smi fails ({complaint}), so no GPU can be used. Update the NVIDIA driver, and restart."


def free_bytes(uuid: str) -> int | None:
    """Return the video memory that no program holds at this moment, or None if the driver does not say."""
    answer, _ = _ask_driver("uuid,memory.free")
    for line in answer.splitlines():
        card, _, mebibytes = line.strip().partition(", ")
        if card.removeprefix("GPU-") == uuid and mebibytes.isdigit():  # torch leaves the prefix out
            return int(mebibytes) << 20
    return None


@functools.cache
def _inventory() -> tuple[str, str]:
    return _ask_driver("name,memory.total,driver_version,compute_cap")


def _ask_driver(fields: str) -> tuple[str, str]:
    """Return nvidia-smi's answer, with a line for each card, and its complaint. At least one is empty."""
    program = shutil.which("nvidia-smi")
    if program is None:
        return "", ""
    query = [program, f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(
            query, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.SubprocessError) as error:
        return "", str(error)
    if done.returncode == 0:
        return done.stdout, ""
    first_line = (done.stdout + done.stderr).strip().partition("\n")[0]
    return "", first_line or f"exit code {done.returncode}"


def _number(text: str) -> float:
    return float(text) if text.replace(".", "").isdigit() else 0  # or "[N/A]"


def visible_gpu_count() -> int:
    """Return how many cards CUDA_VISIBLE_DEVICES leaves to this process."""
    count = len(find_gpus())
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return count
    chosen = [entry for entry in setting.split(",") if entry.strip() not in ("", "-1")]
    return min(count, len(chosen))


def torch_index(cards: Sequence[GPU]) -> str:
    """Return the address of the PyTorch package index whose build runs on all of `cards`."""
    driver = int(cards[0].driver.partition(".")[0])
    # Compute capability 7.5 is the RTX 20 series, and 10 or more is Blackwell, which includes the RTX 50 series.
    oldest = min(card.capability for card in cards)
    newest = max(card.capability for card in cards)
    if driver >= 580 and oldest >= 7.5:
        return "https://download.pytorch.org/whl/cu130"
    if newest >= 10 and oldest < 7.5:
        raise UserError("No torch build serves both an RTX 50 and a GTX 10 card. Install torch yourself, for one.")
    if newest >= 10 or driver < 528:
        raise UserError(f"NVIDIA driver {cards[0].driver} is too old for PyTorch on these cards. Install 580 or newer.")
    return "https://download.pytorch.org/whl/cu126"


def pip_install(arguments: str) -> str:
    """Return a pip command for this very interpreter: the `python` of the user's console may be another."""
    return f"{subprocess.list2cmdline([sys.executable])} -m pip install {arguments}"


def torch_advice(cards: Sequence[GPU]) -> str:
    """Return how to install a torch build for `cards`, or why there is none."""
    try:
        index = torch_index(cards)
    except UserError as error:
        return str(error)
    command = pip_install(f'--force-reinstall "{TESTED_TORCH}" torchvision --index-url {index}')
    return f"Run: {command}"


def is_simulated(name: str) -> bool:
    """Return whether a card of this name is one of the test suite's simulated ones, whose times are projections."""
    return name.startswith("Simulated ")
