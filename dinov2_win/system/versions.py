"""The releases of torch that CI covers, and their Tritons. Standard library only: set-up uses it too."""

from importlib import metadata
from pathlib import Path

# Set-up, environment.yml and our advice install nothing newer. The package's own requirement has no upper bound, since
# pip would meet one by replacing a user's newer CUDA build, and on Windows the replacement could not use a GPU.
# In a shell command this needs double quotes.
TESTED_TORCH = Path(__file__).with_name("tested_torch.txt").read_text(encoding="ascii").strip()

# Not every build of torch names its Triton. For those that do not, this is what PyPI's build of that release names.
TRITON_OF_TORCH = {"2.11": "3.6", "2.12": "3.7", "2.13": "3.7", "2.14": "3.8", "2.15": "3.9", "2.16": "3.9"}


def series(version: str) -> str:
    """Return the first two numbers of a version, such as "2.14" for "2.14.1+cu130"."""
    return ".".join(version.split(".")[:2])


def torch_requirement() -> str:
    """Return the torch to install here: a tested one, which matches triton-windows if that is installed."""
    try:
        triton = series(metadata.version("triton-windows"))
    except metadata.PackageNotFoundError:
        return TESTED_TORCH
    matches = [torch for torch, its_triton in TRITON_OF_TORCH.items() if its_triton == triton]
    return f"torch=={matches[-1]}.*" if matches else TESTED_TORCH
