"""How a run computes. `planner.py` chooses this to suit the machine."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dinov2_win.config import Config
from dinov2_win.method.cross_entropy import LogitsFormat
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
    workers: int = 0

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of activations. Weights and the optimizer stay in fp32."""
        return hardware.DTYPES[self.precision]


def sharded_weights(network: nn.Module, strategy: str) -> dict[str, Tensor]:
    """Return the weights that the ranks divide under `strategy`, by name.

    Vectors, such as biases, always stay whole. They are a thousandth of the values but most of the tensors, and the
    host's work for FSDP grows with the number of tensors. Adapters stay whole because they are small, and frozen
    weights because they then need no traffic at all.
    """
    if strategy == "ddp":
        return {}
    matrices = {
        name: weight
        for name, weight in network.named_parameters()
        if weight.requires_grad and weight.ndim > 1 and ".adapter." not in name
    }
    if strategy == "fsdp_heads":
        return {name: weight for name, weight in matrices.items() if not name.startswith("backbone.")}
    return dict(matrices)


def logits_format(config: Config, device_type: str, dtype: torch.dtype, recomputed_blocks: int) -> LogitsFormat:
    """Return how a plan multiplies out logits. One that recomputes every block is short of memory."""
    return LogitsFormat.choose(device_type, dtype, memory_is_short=recomputed_blocks == config.architecture.depth)
