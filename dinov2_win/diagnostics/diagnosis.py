"""The checks of `doctor`. Whatever needs torch runs in a child process, since importing it may be what fails."""

import importlib.metadata
import ipaddress
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from dinov2_win import __version__
from dinov2_win.distributed import network
from dinov2_win.distributed.placement import Connection
from dinov2_win.errors import RunError
from dinov2_win.launch.launcher import Launch, launch
from dinov2_win.system import explanations, files, gpus, host_memory, processes, windows

_GIB = 2**30
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_KERNEL_PROBE = """
import sys, torch
torch.cuda.set_device(int(sys.argv[1]))
ones = torch.ones(8, 8, device="cuda")
if (ones @ ones).sum().item() != 512:
    raise ArithmeticError("a matrix product came out wrong")
print(torch.cuda.get_device_name())
"""


class Finding(NamedTuple):
    text: str
    fix: str = ""  # none is needed if all is well


def machine() -> dict[str, str]:
    memory, commit = psutil.virtual_memory(), host_memory.commit_memory()
    paging = commit.limit - memory.total if commit else psutil.swap_memory().total
    found = [f"{card.name} ({card.mebibytes / 1024:.0f} GiB, driver {card.driver})" for card in gpus.find_gpus()]
    packages = ", ".join(f"{name} {_version(name)}" for name in ("torch", "torchvision", "numpy", "pillow"))
    return {
        "System": f"{platform.platform()}, {processes.usable_cores()} cores",
        "Versions": f"dinov2_win {__version__}, Python {platform.python_version()}, {packages}",
        "Cards": ", ".join(found) or "no NVIDIA card or driver",
        "Memory": f"{memory.total / _GIB:.1f} GiB, {memory.available / _GIB:.1f} free",
        "Page file": f"{max(paging, 0) / _GIB:.1f} GiB",
        "Disk": f"{shutil.disk_usage('.').free / _GIB:.0f} GiB free here",
        "Long paths": "on" if windows.long_paths_enabled() else "off, which only matters to other programs",
    }


def findings(device: str) -> Iterator[Finding]:
    yield from _resources()
    yield from _variables()
    for stage in _stages(device):
        yield from stage
        if any(finding.fix for finding in stage):  # the later checks would fail for the same reason
            return


def _stages(device: str) -> Iterator[list[Finding]]:
    yield [_torch(device)]
    if device != "cpu":
        yield [_kernel(index) for index in range(gpus.visible_gpu_count())]
    yield [_all_reduce(device)]
    yield [_training(device)]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def _resources() -> Iterator[Finding]:
    if trouble := gpus.driver_trouble():
        yield Finding("The NVIDIA driver does not answer.", trouble)
    if shutil.disk_usage(".").free < 5 * _GIB:
        yield Finding("This disk is nearly full.", "Free some space: a ViT-S run keeps about 3 GiB, a ViT-L run 25.")
    commit, video = host_memory.commit_memory(), sum(card.mebibytes for card in gpus.find_gpus()) << 20
    if commit and commit.free < video + 8 * _GIB:
        yield Finding(
            f"Only {commit.free / _GIB:.0f} GiB of commit memory are free, and video memory counts against it.",
            "Enlarge the page file: System > Advanced system settings > Performance > Advanced > Virtual memory.",
        )


def _variables() -> Iterator[Finding]:
    if stale := [name for name in _LAUNCHER_VARIABLES if name in os.environ]:
        yield Finding(
            f"These variables are set, which only a launcher should do: {', '.join(stale)}.",
            "Remove them from the environment. `train` ignores them, but other scripts will wait for absent ranks.",
        )
    wanted = os.environ.get("GLOO_SOCKET_IFNAME", "")
    try:
        ipaddress.ip_address(wanted)
    except ValueError:
        return
    yield Finding(
        f"GLOO_SOCKET_IFNAME holds the IP address {wanted}, where torch expects an adapter's name.",
        f"Remove it, or set it to one of: {', '.join(network.adapters())}.",
    )


def _torch(device: str) -> Finding:
    status, output = _python("-c", "import torch; print(torch.__version__, torch.cuda.device_count())")
    if status:
        fix = explanations.explain_error(output) or f"Run: {gpus.pip_install('--force-reinstall torch torchvision')}"
        return Finding(f"torch does not import: {_last_line(status, output)}", fix)
    version, count = output.split()[-2:]
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 11):
        return Finding(
            f"torch {version} is too old. On Windows its Gloo is broken (unsupported gloo device).",
            f"Install torch 2.11 or newer: {gpus.pip_install('--upgrade torch torchvision')}",
        )
    if device != "cpu" and count == "0" and gpus.visible_gpu_count():
        found = gpus.find_gpus()
        return Finding(f"torch {version} cannot use the {found[0].name}: it may be CPU-only.", gpus.torch_advice(found))
    return Finding(f"torch {version} imports, and sees {count} cards.")


def _kernel(index: int) -> Finding:
    """A build that has no code for a card still imports and counts that card. Only a kernel shows the lack."""
    processes.prepare_for_torch()  # numbers the cards as the ranks will
    status, output = _python("-c", _KERNEL_PROBE, str(index))
    if not status:
        return Finding(f"Card {index} ({_last_line(status, output)}) runs a kernel.")
    if "no kernel image is available" in output:
        return Finding(f"This torch build has no kernels for card {index}.", gpus.torch_advice(gpus.find_gpus()))
    # torch follows a CUDA error with several lines of general hints.
    errors = re.findall(r"(?m)^[\w.]+Error: .*", output) or [_last_line(status, output)]
    return Finding(
        f"Card {index} cannot run a kernel: {errors[-1]}",
        "Close other programs that use the card, or update the NVIDIA driver. --gpus trains without that card.",
    )


def _all_reduce(device: str) -> Finding:
    try:
        options = Launch(2, connection=Connection(device, timeout=120))
        backend = launch(_tested_backend_on_rank, options=options)[0]
    except RunError as error:
        return Finding(f"Two ranks cannot add up a tensor. {error}", "See docs/troubleshooting.md, or use --nproc 1.")
    return Finding(f"Two ranks add up a tensor, over {backend}.")


def _training(device: str) -> Finding:
    with files.scratch_folder() as scratch:
        arguments = ["--config", "demo", "--steps", "2", "--nproc", "2", "--device", device, "--output-dir", scratch]
        for more in (["--stop-at", "1"], []):
            status, output = _python("-m", "dinov2_win.train", *arguments, *more, "evaluation.knn_every=0")
            if status:
                fix = explanations.explain_error(output) or "See docs/troubleshooting.md."
                return Finding(f"A short run fails: {_last_line(status, output)}", fix)
        if "Resuming at step 1" not in output or not Path(scratch, "checkpoints", "step_0000002").is_dir():
            return Finding("A short run did not resume from its checkpoint.", "Exempt run folders from virus scans.")
    return Finding("Two ranks take a training step, save a checkpoint, and resume from it.")


def _python(*arguments: str) -> tuple[int, str]:
    done = subprocess.run(
        [sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    return done.returncode, done.stdout + done.stderr * bool(done.returncode)


def _last_line(status: int, output: str) -> str:
    return (output.strip().splitlines() or [explanations.explain_exit(status)])[-1]


def _tested_backend_on_rank(*arguments: Any) -> Any:
    from dinov2_win.distributed.connect import tested_backend

    return tested_backend(*arguments)
