"""Describes this machine, at the top of the output of `doctor` and `benchmark`."""

import importlib.metadata
import platform
import shutil

import psutil

from dinov2_win import __version__
from dinov2_win.system import gpus, host_memory, processes, windows

GIB = 2**30


def describe_machine() -> dict[str, str]:
    """Return a line about each part of the machine, by its heading."""
    memory = psutil.virtual_memory()
    commit = host_memory.commit_memory()
    page_file_bytes = commit.limit - memory.total if commit else psutil.swap_memory().total
    cards = [f"{gpu.name} ({gpu.mebibytes / 1024:.0f} GiB, driver {gpu.driver})" for gpu in gpus.find_gpus()]
    packages = ", ".join(f"{name} {_version(name)}" for name in ("torch", "torchvision", "numpy", "pillow"))
    return {
        "System": f"{platform.platform()}, {processes.usable_cores()} cores",
        "Versions": f"dinov2_win {__version__}, Python {platform.python_version()}, {packages}",
        "Cards": ", ".join(cards) or "no NVIDIA card or driver",
        "Memory": f"{memory.total / GIB:.1f} GiB, {memory.available / GIB:.1f} free",
        "Page file": f"{max(page_file_bytes, 0) / GIB:.1f} GiB",
        "Disk": f"{shutil.disk_usage('.').free / GIB:.0f} GiB free here",
        "Long paths": "on" if windows.long_paths_enabled() else "off, which only matters to other programs",
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"
