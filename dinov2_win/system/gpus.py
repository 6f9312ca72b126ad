"""The NVIDIA cards as the driver reports them, and the torch build that suits them. Standard library only."""

import functools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

from dinov2_win.errors import UserError
from dinov2_win.system.versions import torch_requirement

_INDEXES = "https://download.pytorch.org/whl"
_TURING = 7.5  # the compute capability of the RTX 20 series, the oldest that CUDA 13 serves
_BLACKWELL = 10  # and of the oldest cards that CUDA 12.6 does not serve, such as the RTX 50 series
_HIDE_THE_REST = ("", "-1")  # the entries of CUDA_VISIBLE_DEVICES that are meant to name no card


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
            query,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=60,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # Under pythonw, a console would flash up.
        )
    except (OSError, subprocess.SubprocessError) as error:
        return "", str(error)
    if done.returncode == 0:
        return done.stdout, ""
    first_line = (done.stdout + done.stderr).strip().partition("\n")[0]
    return "", first_line or f"exit code {done.returncode}"


def _number(text: str) -> float:
    return float(text) if text.replace(".", "").isdigit() else 0  # or "[N/A]"


def visible_gpus() -> dict[int, GPU]:
    """Return the cards that CUDA_VISIBLE_DEVICES leaves to this process, by nvidia-smi's index, in CUDA's order.

    This takes CUDA to count as nvidia-smi does, which `processes.prepare_for_torch` asks of it.
    """
    cards = find_gpus()
    indices, _ = _read_visibility()
    return {index: cards[index] for index in indices}


def visible_gpu_count() -> int:
    """Return how many cards CUDA_VISIBLE_DEVICES leaves to this process."""
    return len(visible_gpus())


def visibility_trouble() -> str:
    """Return a message if a mistake in CUDA_VISIBLE_DEVICES hides cards, and otherwise an empty string."""
    count = len(find_gpus())
    indices, mistake = _read_visibility()
    if not mistake or len(indices) == count:
        return ""
    return (
        f"The variable CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']} {mistake}, so CUDA sees "
        f"{len(indices)} of this machine's cards. There are {count}, counted from 0. Correct the variable or remove it."
    )


def _read_visibility() -> tuple[list[int], str]:
    """Return the visible cards' indices, and any mistake in the variable. CUDA stops at an entry that names no card."""
    count = len(find_gpus())
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return list(range(count)), ""
    indices: list[int] = []
    for entry in map(str.strip, setting.split(",")):
        if entry in _HIDE_THE_REST:
            break
        index = _index_of(entry)
        if index is None or index >= count:
            return indices, f"has the entry {entry}, which is no card"
        if index in indices:
            return [], f"names card {index} twice"
        indices.append(index)
    return indices, ""


def _index_of(entry: str) -> int | None:
    """Return the index that an entry stands for. It is a number, or the start of exactly one card's UUID."""
    if entry.startswith("MIG-"):
        return 0  # The driver's list lacks the parts of a divided card, and a machine's cards of that kind are alike.
    if entry.startswith("GPU-"):
        uuids, _ = _ask_driver("uuid")
        matches = [index for index, uuid in enumerate(uuids.split()) if uuid.startswith(entry)]
        return matches[0] if len(matches) == 1 else None
    number = re.match(r"[0-9]+", entry)  # CUDA ignores what follows the digits.
    return int(number[0]) if number else None


def left_out_by_build(cards: Sequence[GPU]) -> list[GPU]:
    """Return the cards that `torch_index` gives up. No build serves both RTX 50 and GTX 10, and the newer is faster."""
    if any(card.capability >= _BLACKWELL for card in cards):
        return [card for card in cards if card.capability < _TURING]
    return []


def left_out_notice(cards: Sequence[GPU]) -> str:
    """Return a sentence that names the cards that `torch_index` gives up, or an empty string."""
    names = " and the ".join(card.name for card in left_out_by_build(cards))
    return f"This torch build leaves out the {names}: none serves both old cards and the newest." if names else ""


def torch_index(cards: Sequence[GPU]) -> str:
    """Return the address of the PyTorch package index whose build runs on `cards`, but for `left_out_by_build`."""
    if not cards:
        return f"{_INDEXES}/cpu"
    driver = int(cards[0].driver.partition(".")[0])
    capabilities = [card.capability for card in cards if card not in left_out_by_build(cards)]
    if driver >= 580 and min(capabilities) >= _TURING:
        return f"{_INDEXES}/cu130"
    if max(capabilities) >= _BLACKWELL or driver < 528:
        raise UserError(f"NVIDIA driver {cards[0].driver} is too old for PyTorch on these cards. Install 580 or newer.")
    return f"{_INDEXES}/cu126"


def pip_install(arguments: str) -> str:
    """Return a pip command for this very interpreter: the `python` of the user's console may be another."""
    return f"{subprocess.list2cmdline([sys.executable])} -m pip install {arguments}"


def torch_advice(cards: Sequence[GPU] | None = None) -> str:
    """Return how to install a torch build for `cards`, by default those in use, or why there is none.

    All advice on installing torch comes from here: without the index, pip on Windows brings the CPU's build.
    """
    if cards is None:
        if trouble := driver_trouble():
            return f"{trouble} `dinov2-win doctor` then names the torch build for your cards."
        cards = list(visible_gpus().values()) or find_gpus()
    try:
        index = torch_index(cards)
    except UserError as error:
        return str(error)
    command = pip_install(f'--force-reinstall "{torch_requirement()}" torchvision --index-url {index}')
    return f"{left_out_notice(cards)} Run: {command}".lstrip()


def is_simulated(name: str) -> bool:
    """Return whether a card of this name is one of the test suite's simulated ones, whose times are projections."""
    return name.startswith("Simulated ")
