"""The checks of `doctor`. Whatever needs torch runs in a child process, since importing it may be what fails."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dinov2_win.diagnostics.machine import GIB
from dinov2_win.distributed import network
from dinov2_win.distributed.placement import Connection
from dinov2_win.errors import RunError
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.system import explanations, files, gpus, host_memory, processes

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_LEAST_COSINE = 0.99  # Rounding in fp16 costs the demo model less than a tenth of this margin.
_KERNEL_PROBE = """
import sys, torch
torch.cuda.set_device(int(sys.argv[1]))
ones = torch.ones(8, 8, device="cuda")
if (ones @ ones).sum().item() != 512:
    raise ArithmeticError("a matrix product came out wrong")
print(torch.cuda.get_device_name())
"""


class Finding(NamedTuple):
    """The outcome of a check. It is a problem if it has a fix."""

    text: str
    fix: str = ""
    only_slows: bool = False  # training works in spite of this problem
    is_left_out: bool = False  # it is about a card that training goes without


def run_checks(device: str) -> Iterator[Finding]:
    """Yield the findings as they are made, up to the first stage that would make the later ones fail too."""
    yield from _check_resources()
    yield from _check_variables()
    if device != "cpu" and (trouble := gpus.visibility_trouble()):
        yield Finding("Some cards are hidden by mistake.", trouble)
    for findings in _stages(device):
        yield from findings
        if any(finding.fix and not finding.only_slows for finding in findings):
            return


def _stages(device: str) -> Iterator[list[Finding]]:
    yield [_check_torch(device)]
    cards = gpus.visible_gpus() if device != "cpu" else {}
    kernels = [_check_kernel(index) for index in range(len(cards))]
    yield kernels
    usable = [index for index, kernel in zip(cards, kernels, strict=True) if not kernel.is_left_out]
    if len(usable) < len(cards):
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, usable))
    yield [_check_all_reduce(device)]
    if usable:
        yield _check_gradients_and_link(len(usable))
    yield [_check_training(device)]


def _check_resources() -> Iterator[Finding]:
    if trouble := gpus.driver_trouble():
        yield Finding("The NVIDIA driver does not answer.", trouble)
    if shutil.disk_usage(".").free < 5 * GIB:
        yield Finding("This disk is nearly full.", "Free some space: a ViT-S run keeps about 3 GiB, a ViT-L run 25.")

    commit = host_memory.commit_memory()
    video_bytes = sum(gpu.mebibytes for gpu in gpus.find_gpus()) << 20
    if commit and commit.free < video_bytes + 8 * GIB:
        yield Finding(
            f"Only {commit.free / GIB:.0f} GiB of commit memory are free, and video memory counts against it.",
            "Enlarge the page file: System > Advanced system settings > Performance > Advanced > Virtual memory.",
        )


def _check_variables() -> Iterator[Finding]:
    if stale := [name for name in _LAUNCHER_VARIABLES if name in os.environ]:
        yield Finding(
            f"These variables are set, which only a launcher should do: {', '.join(stale)}.",
            "Remove them from the environment. `train` ignores them, but other scripts will wait for absent ranks.",
        )
    adapter = os.environ.get("GLOO_SOCKET_IFNAME", "")
    if _is_ip_address(adapter):
        yield Finding(
            f"GLOO_SOCKET_IFNAME holds the IP address {adapter}, where torch expects an adapter's name.",
            f"Remove it, or set it to one of: {', '.join(network.adapters())}.",
        )


def _check_torch(device: str) -> Finding:
    child = _run_python("-c", "import torch; print(torch.__version__, torch.cuda.device_count())")
    if child.failed:
        fix = explanations.explain_error(child.output) or gpus.torch_advice()
        return Finding(f"torch does not import: {child.last_line}", fix)

    version, gpu_count = child.output.split()[-2:]
    major, minor = re.findall(r"\d+", version)[:2]
    if (int(major), int(minor)) < (2, 11):
        return Finding(
            f"torch {version} is too old. On Windows its Gloo is broken (unsupported gloo device).",
            f"Install torch 2.11 or newer. {gpus.torch_advice()}",
        )
    cards = list(gpus.visible_gpus().values())
    if device != "cpu" and gpu_count == "0" and cards:
        return Finding(f"torch {version} cannot use the {cards[0].name}: it may be CPU-only.", gpus.torch_advice())
    return Finding(f"torch {version} imports, and sees {gpu_count} cards.")


def _check_kernel(index: int) -> Finding:
    """Run a kernel on a card. A build that has no code for that card still imports, and still counts it."""
    processes.prepare_for_torch()  # numbers the cards as the ranks will
    child = _run_python("-c", _KERNEL_PROBE, str(index))
    if not child.failed:
        return Finding(f"Card {index} ({child.last_line}) runs a kernel.")
    if "no kernel image is available" in child.output:
        cards = list(gpus.visible_gpus().values())
        if cards[index] in gpus.left_out_by_build(cards):
            text = f"Card {index} ({cards[index].name}) is left out: no torch build serves it and the others."
            return Finding(text, is_left_out=True)
        return Finding(f"This torch build has no kernels for card {index}.", gpus.torch_advice())
    # torch follows a CUDA error with several lines of general hints.
    errors = re.findall(r"(?m)^[\w.]+Error: .*", child.output) or [child.last_line]
    return Finding(
        f"Card {index} cannot run a kernel: {errors[-1]}",
        "Close other programs that use the card, or update the NVIDIA driver. --gpus trains without that card.",
    )


def _check_all_reduce(device: str) -> Finding:
    options = Launch(ranks=2, connection=Connection(device=device, timeout=120))
    try:
        backend = launch("dinov2_win.distributed.connect:tested_backend", options=options)[0]
    except RunError as error:
        return Finding(f"Two ranks cannot add up a tensor. {error}", "See docs/troubleshooting.md, or use --nproc 1.")

    text = f"Two ranks add up a tensor, over {backend}."
    if "unpinned" in backend:
        fix = "Close other programs to free memory, or update the NVIDIA driver. Training works meanwhile, but slower."
        return Finding(text, fix, only_slows=True)
    return Finding(text)


def _check_gradients_and_link(cards: int) -> list[Finding]:
    options = Launch(ranks=cards, connection=Connection(device="cuda", timeout=120))
    try:
        precision, cosine, forecasts = launch("dinov2_win.diagnostics.cards:examine_cards", options=options)[0]
    except RunError as error:
        return [Finding(f"A step on the cards fails. {error}", "See docs/troubleshooting.md.")]
    return [judge_gradients(precision, cosine), *map(Finding, forecasts)]


def judge_gradients(precision: str, least_cosine: float) -> Finding:
    """Say whether gradients with this likeness to the CPU's are right."""
    likeness = f"the least cosine of a block is {least_cosine:.4f}"
    if least_cosine >= _LEAST_COSINE:
        return Finding(f"A step's gradients in {precision} agree with the CPU's: {likeness}.")
    return Finding(
        f"A step's gradients in {precision} differ from the CPU's: {likeness}.",
        "Undo any overclocking and update the NVIDIA driver. If it stays, report this output, and do not train.",
    )


def _check_training(device: str) -> Finding:
    with files.scratch_folder() as scratch:
        train = ["-m", "dinov2_win.train", "--config", "demo", "--steps", "2", "evaluation.knn_every=0"]
        train += ["--nproc", "2", "--device", device, "--output-dir", scratch]
        child = _run_python(*train, "--stop-at", "1")
        if not child.failed:
            child = _run_python(*train)
        if child.failed:
            fix = explanations.explain_error(child.output) or "See docs/troubleshooting.md."
            return Finding(f"A short run fails: {child.last_line}", fix)
        if "Resuming at step 1" not in child.output or not Path(scratch, "checkpoints", "step_0000002").is_dir():
            return Finding("A short run did not resume from its checkpoint.", "Exempt run folders from virus scans.")
    return Finding("Two ranks take a training step, save a checkpoint, and resume from it.")


class _ChildResult(NamedTuple):
    exit_code: int
    output: str

    @property
    def failed(self) -> bool:
        return self.exit_code != 0

    @property
    def last_line(self) -> str:
        lines = self.output.strip().splitlines()
        return lines[-1] if lines else explanations.explain_exit(self.exit_code)


def _run_python(*arguments: str) -> _ChildResult:
    """Run this interpreter. Its stderr counts only if it fails, since warnings would hide what it prints."""
    process = subprocess.run(
        [sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    output = process.stdout + process.stderr if process.returncode else process.stdout
    return _ChildResult(process.returncode, output)


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
