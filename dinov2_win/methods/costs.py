"""The terms in which a method tells the planner what a step costs. All sizes are in bytes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from dinov2_win.data.transforms.views import View
from dinov2_win.methods.network import Network

FP32 = 4


class Pass(NamedTuple):
    """What one network's backbone computes for each image."""

    network: Network
    crops: list[tuple[float, int]]  # how many of each size, and their side in pixels
    used_tokens: float | None = None  # of the last block's output, if it is asked only for those
    only_if_split: bool = False  # whether it is needed only where a micro-batch comes in parts

    @classmethod
    def over(cls, network: Network, groups: Sequence[Sequence[View]]) -> "Pass":
        """Return a pass over these groups of views."""
        return cls(network, [(len(views), views[0].size) for views in groups])

    @property
    def tokens(self) -> float:
        """The number of tokens in all crops."""
        return sum(count * self.network.module.backbone.arch.sequence_length(side) for count, side in self.crops)


class Sizes(NamedTuple):
    """A way to take a step that the planner is weighing."""

    step_images: int  # on one rank
    pass_images: int
    device_type: str
    dtype: torch.dtype
    memory_is_short: bool
    casts_heads: bool  # whether each use of a head copies its weights to `dtype`


class Footprint(NamedTuple):
    """What a method holds, at each of a step's high points."""

    targets: float = 0  # from when they are made until the update
    making_targets: float = 0
    loss: float = 0  # on top of all that the student's backbone has saved
    first_blocks: int = 0  # the number of the student's blocks during which it also holds:
    during_first_blocks: float = 0
