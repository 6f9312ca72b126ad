"""How a run computes. `planner.py` chooses this to suit the machine."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from dinov2_win.system import hardware


class Candidate(NamedTuple):
    """The choices of a `Plan` that trade speed for memory."""

    strategy: str
    recomputed_blocks: int
    images_per_forward: int


@dataclass(frozen=True)
class Plan:
    """None of these choices changes the result by more than rounding."""

    precision: str = "fp32"
    strategy: str = "ddp"
    recomputed_blocks: int = 0  # by activation checkpointing
    images_per_forward: int | None = None  # at most; by default, one micro-batch
    attention: str = "sdpa"
    compile: bool = False
    workers: int = 0

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of activations. Weights and the optimizer stay in fp32."""
        return hardware.DTYPES[self.precision]
