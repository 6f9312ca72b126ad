"""The release of triton-windows that suits this interpreter's torch. Standard library only.

`torch.compile` needs Triton on a GPU, and torch brings it along only on Linux. Set-up runs this module to install it.
"""

import re
import subprocess
import sys
from importlib import metadata

from dinov2_win.system import console, gpus

# Not every build of torch names its Triton. For those that do not, this is what PyPI's build of that release names.
TRITON_OF_TORCH = {"2.11": "3.6", "2.12": "3.7", "2.13": "3.7", "2.14": "3.8", "2.15": "3.9", "2.16": "3.9"}


def triton_series() -> str | None:
    """Return the Triton that the installed torch was made for, such as "3.8", or None if that is unknown."""
    torch = metadata.distribution("torch")
    for requirement in torch.requires or []:
        if named := re.match(r"triton\s*[=~]=\s*(\d+\.\d+)", requirement):
            return named[1]
    release = ".".join(torch.version.split(".")[:2])
    return TRITON_OF_TORCH.get(release)


def advice() -> str:
    """Return how to install the matching triton-windows, or why there is none."""
    series = triton_series()
    if series is None:
        return f"No triton-windows is known to match torch {metadata.version('torch')}."
    return f"Run: {gpus.pip_install(' '.join(_pip_arguments(series)))}"


def install() -> None:
    """Install the matching triton-windows. If that fails, say so in one line: training does not need it."""
    series = triton_series()
    if series is None:
        print(f"Going without torch.compile, which is optional. {advice()}")
        return
    print("Installing triton-windows, for torch.compile.", flush=True)
    command = [sys.executable, "-m", "pip", "install", *_pip_arguments(series)]
    if subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode:
        print(
            f"Going without torch.compile, which is optional: pip could not install triton-windows {series}, which "
            f"torch {metadata.version('torch')} needs. You can try again later. {advice()}"
        )


def _pip_arguments(series: str) -> list[str]:
    # Without dependencies, pip cannot replace torch. Without source archives, it needs no compiler.
    return ["--no-deps", "--only-binary=:all:", f"triton-windows=={series}.*"]


if __name__ == "__main__":
    console.tolerate_any_text()
    install()
