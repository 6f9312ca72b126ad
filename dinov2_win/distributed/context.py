"""This rank's view of the job. With one rank there is no process group, and collectives change nothing."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dinov2_win.system import card_speed, hardware, waiting
from dinov2_win.system.torch_private import all_gather_single

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class DistContext:
    """A rank's device, its place among the other ranks, and the collectives that the project uses.

    A rank is one process of the job, usually with a GPU of its own. `rank` and `size` count over all machines, and
    `local_rank` and `local_size` over this one.
    """

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    device_ranks: int = 1  # how many ranks share this device
    backend: str = "none"
    device_group: dist.ProcessGroup | None = None  # for tensors on `device`
    host_group: dist.ProcessGroup | None = None  # for CPU tensors and objects, which NCCL does not carry
    # The launcher tells these two, as `Connection` describes them.
    may_leave_out_cards: bool = False
    times_out_of_memory: int = 0

    @property
    def is_main(self) -> bool:
        """Return whether this is rank 0, which writes the job's files."""
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over the ranks in place, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group(tensor))
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, stacked as [ranks, ...]."""
        if self.size == 1:
            return tensor[None].clone()
        gathered = tensor.new_empty(self.size * tensor.numel())
        all_gather_single(gathered, tensor.flatten(), group=self._group(tensor))
        return gathered.view(self.size, *tensor.shape)

    def start_all_gather(self, vector: Tensor) -> Callable[[], Tensor]:
        """Start `all_gather` of a `vector` in the background. Return a function that waits for its result."""
        if self.size == 1:
            return lambda: vector[None]
        gathered = vector.new_empty(self.size * len(vector))
        work = all_gather_single(gathered, vector, group=self._group(vector), async_op=True)

        def wait() -> Tensor:
            assert work is not None, "An asynchronous call returns its handle."
            work.wait()
            return gathered.view(self.size, -1)

        return wait

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with that of rank 0, and return it."""
        if self.size > 1:
            dist.broadcast(tensor, 0, group=self._group(tensor))
        return tensor

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's `value`, which must be picklable."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def broadcast_object(self, value: Any) -> Any:
        """Return the `value` of rank 0, which must be picklable."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, group=self.host_group)
        return values[0]

    def barrier(self) -> None:
        """Wait until every rank has arrived."""
        self.all_reduce(torch.zeros(1))

    def precision(self, wanted: str) -> str:
        """Return `wanted`, or for `auto` the best precision that every rank's device has."""
        if wanted != "auto":
            return wanted
        best_of_each_rank = self.all_gather_object(card_speed.best_precision(self.device))
        return hardware.common_precision(best_of_each_rank)

    def workers(self, wanted: int | None) -> int:
        """Return the number of loader workers: `wanted`, or for None as many as this machine can afford."""
        if wanted is None:
            return hardware.worker_count(self.device, self.local_size)
        if self.local_rank == 0:
            warning = hardware.worker_memory_warning(wanted, self.local_size, self.device)
            if warning:
                log.warning("%s", warning)
        return wanted

    def _group(self, tensor: Tensor) -> dist.ProcessGroup | None:
        """Return the group that carries `tensor`, and count the collective as a sign of progress."""
        waiting.heartbeat()
        return self.host_group if tensor.is_cpu else self.device_group
