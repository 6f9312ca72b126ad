"""How a run computes. `planner.py` chooses this to suit the machine."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dinov2_win.methods.base import Method
from dinov2_win.system import hardware

STRATEGIES = ("ddp", "fsdp_heads", "fsdp", "fsdp_full")  # from the least sharding to the most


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
    fp16_accumulation: bool = False
    workers: int = 0

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of activations. Weights and the optimizer stay in fp32."""
        return hardware.DTYPES[self.precision]


def sharded_weights(method: Method, strategy: str) -> dict[str, Tensor]:
    """Return the student's weights that the ranks divide under `strategy`, by name.

    Vectors, such as biases, always stay whole. They are a thousandth of the values but most of the tensors, and the
    host's work for FSDP grows with the number of tensors. Weights that were added to the backbone stay whole because
    they are small, and frozen ones because they then need no traffic at all.
    """
    if strategy == "ddp":
        return {}
    matrices = {
        name: weight
        for name, weight in method.student.module.named_parameters()
        if weight.requires_grad and weight.ndim > 1 and name not in method.added_weights
    }
    if strategy == "fsdp_heads":
        return {name: weight for name, weight in matrices.items() if not name.startswith("backbone.")}
    return dict(matrices)
