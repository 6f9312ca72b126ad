"""What the `train` command hands to its ranks. Does not import torch."""

from dataclasses import dataclass

from dinov2_win.config import Config


@dataclass
class TrainRequest:
    config: Config  # as the user gave it, with `auto` still open
    cli_keys: frozenset[str] = frozenset()  # the keys that were set on the command line
    stop_at: int | None = None
    eval_only: bool = False
    preset: str = ""  # the name of the shipped preset, if `--config` named one
    accept_changed_data: bool = False
