"""For each command a typed request, which `run` carries out. None imports torch, so mistakes are reported at once."""

import importlib
from typing import TYPE_CHECKING

from dinov2_win.commands import startup  # noqa: F401 (It must come before any slow import.)

if TYPE_CHECKING:
    from dinov2_win.commands.base import Request

COMMANDS = (
    "app",
    "describe",
    "audit",
    "search",
    "train",
    "compare",
    "fit",
    "evaluate",
    "predict",
    "export",
    "embed",
    "visualize",
    "doctor",
    "benchmark",
)


def request_class(name: str) -> "type[Request]":
    """Return the class of a command's requests, such as `TrainRequest`."""
    return getattr(importlib.import_module(f"dinov2_win.commands.{name}"), f"{name.capitalize()}Request")
