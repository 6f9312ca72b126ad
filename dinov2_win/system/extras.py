"""The optional packages that few people need."""

import importlib.util

from dinov2_win.errors import UserError
from dinov2_win.system import gpus


def require(purpose: str, *packages: str) -> None:
    """Refuse at once, with the command that installs them, if any of `packages` is missing."""
    if not all(importlib.util.find_spec(package) for package in packages):
        command = gpus.pip_install(" ".join(packages))
        raise UserError(f"{purpose} needs packages that are not installed. Run: {command}")
