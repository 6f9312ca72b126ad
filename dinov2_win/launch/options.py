"""What a launch is asked to do."""

import sys
from dataclasses import dataclass, field

from dinov2_win.distributed.placement import Address, Connection, Placement


@dataclass
class Launch:
    """The options of `launch`: how many ranks to start here, and how they join those of other machines."""

    ranks: int = 1  # on this machine
    nodes: int = 1  # the number of machines
    node: int = 0  # this machine's number
    address: Address | None = None  # where several machines meet
    max_restarts: int = 0  # after a crash or a hang
    connection: Connection = field(default_factory=Connection)
    inherited: Placement | None = None  # set when torchrun or srun started this process as a rank
    chooses_cards: bool = False  # whether it may pick among the visible cards, as the user has named none
    chooses_ranks: bool = False  # whether it may also start fewer ranks, as the user has given no number

    @property
    def leads(self) -> bool:
        """Return whether rank 0 is this process or its child."""
        if inside_group():
            return sys.modules["torch.distributed"].get_rank() == 0
        node = self.inherited.node if self.inherited else self.node
        return node == 0


def inside_group() -> bool:
    """Return whether the caller has created a process group, without importing torch to find out."""
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_initialized()
