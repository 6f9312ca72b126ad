"""The release of triton-windows that suits this interpreter's torch. Standard library only.

`torch.compile` needs Triton on a GPU, and torch brings it along only on Linux. Set-up runs this module to install it.
"""

import re
import subprocess
import sys
from importlib import metadata

from dinov2_win.system import console, gpus
from dinov2_win.system.versions import TRITON_OF_TORCH, series


def triton_series() -> str | None:
    """Return the Triton that the installed torch was made for, such as "3.8", or None if that is unknown."""
    torch = metadata.distribution("torch")
    for requirement in torch.requires or []:
        if named := re.match(r"triton\s*[=~]=\s*(\d+\.\d+)", requirement):
            return named[1]
    return TRITON_OF_TORCH.get(series(torch.version))


def advice() -> str:
    """Return how to install the matching triton-windows, or why there is none."""
    triton = triton_series()
    if triton is None:
        return f"No triton-windows is known to match torch {metadata.version('torch')}."
    return f"Run: {gpus.pip_install(' '.join(_pip_arguments(triton)))}"


def install() -> None:
    """Install the matching triton-windows. If that fails, say so in one line: training does not need it."""
    triton = triton_series()
    if triton is None:
        print(f"Going without torch.compile, which is optional. {advice()}")
        return
    print("Installing triton-windows, for torch.compile.", flush=True)
    command = [sys.executable, "-m", "pip", "install", *_pip_arguments(triton)]
    if subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode:
        print(
            f"Going without torch.compile, which is optional: pip could not install triton-windows {triton}, which "
            f"torch {metadata.version('torch')} needs. You can try again later. {advice()}"
        )


def _pip_arguments(triton: str) -> list[str]:
    # Without dependencies, pip cannot replace torch. Without source archives, it needs no compiler.
    return ["--no-deps", "--only-binary=:all:", f"triton-windows=={triton}.*"]


if __name__ == "__main__":
    console.tolerate_any_text()
    install()
