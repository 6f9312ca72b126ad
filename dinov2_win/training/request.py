"""What the `train` command hands to its ranks. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from dinov2_win.config import Config


@dataclass(frozen=True)
class TrainRequest:
    """A run as the user asked for it."""

    config: Config
    cli_keys: frozenset[str] = frozenset()  # the keys that were set on the command line
    given: frozenset[str] = frozenset()  # those, and the config file's; others may come from `--init`
    preset: str = ""  # the name of the shipped preset, if `--config` named one
    stop_at: int | None = None
    eval_only: bool = False
    accept_changed_data: bool = False
    inherits_config: bool = False  # from the main rank, since only its machine has the run that is being extended
    marker: Path | None = None  # the file by which the run's folder is known, on the machine that holds it
