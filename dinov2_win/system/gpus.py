"""The NVIDIA cards as the driver reports them, and the torch build that suits them. Standard library only."""

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from dinov2_win.errors import UserError


class GPU(NamedTuple):
    name: str
    mebibytes: int
    driver: str
    capability: float


def find_gpus() -> tuple[GPU, ...]:
    rows = [line.rsplit(", ", 3) for line in _inventory()[0].splitlines() if line.count(", ") >= 3]
    return tuple(GPU(name, int(_number(size)), driver, _number(cc)) for name, size, driver, cc in rows)


def driver_trouble() -> str:
    """A message if there is an NVIDIA driver that does not answer."""
    problem = _inventory()[1]
    return problem and f"nvidia-smi fails ({problem}), so no GPU can be used. Update the NVIDIA driver, and restart."


def free_bytes(uuid: str) -> int | None:
    """The video memory that no program holds at this moment, or None if the driver does not say."""
    for line in _ask_driver("uuid,memory.free")[0].splitlines():
        card, _, mebibytes = line.strip().partition(", ")
        if card.removeprefix("GPU-") == uuid and mebibytes.isdigit():  # torch leaves the prefix out
            return int(mebibytes) << 20
    return None


@functools.cache
def _inventory() -> tuple[str, str]:
    return _ask_driver("name,memory.total,driver_version,compute_cap")


def _ask_driver(fields: str) -> tuple[str, str]:
    """Returns nvidia-smi's answer, with a line for each card, or else its complaint."""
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
    complaint = (done.stdout + done.stderr).strip().partition("\n")[0] or f"exit code {done.returncode}"
    return ("", complaint) if done.returncode else (done.stdout, "")


def _number(text: str) -> float:
    return float(text) if text.replace(".", "").isdigit() else 0  # or "[N/A]"


def visible_gpu_count() -> int:
    count, chosen = len(find_gpus()), os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return count
    return min(count, sum(entry.strip() not in ("", "-1") for entry in chosen.split(",")))


def torch_index(cards: Sequence[GPU]) -> str:
    """The address of the PyTorch package index whose build runs on all of `cards`."""
    driver = int(cards[0].driver.partition(".")[0])
    oldest, newest = min(card.capability for card in cards), max(card.capability for card in cards)
    if driver >= 580 and oldest >= 7.5:
        return "https://download.pytorch.org/whl/cu130"
    if newest >= 10 and oldest < 7.5:
        raise UserError("No torch build serves both an RTX 50 and a GTX 10 card. Install torch yourself, for one.")
    if newest >= 10 or driver < 528:
        raise UserError(f"NVIDIA driver {cards[0].driver} is too old for PyTorch on these cards. Install 580 or newer.")
    return "https://download.pytorch.org/whl/cu126"


def pip_install(arguments: str) -> str:
    """The command for this very interpreter: the `python` of the user's console may be another."""
    return f"{subprocess.list2cmdline([sys.executable])} -m pip install {arguments}"


def torch_advice(cards: Sequence[GPU]) -> str:
    try:
        return f"Run: {pip_install(f'--force-reinstall torch torchvision --index-url {torch_index(cards)}')}"
    except UserError as error:
        return str(error)
