"""This rank's view of the job. With one rank there is no process group, and collectives change nothing."""

import logging
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dinov2_win.system import hardware, waiting

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class DistContext:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    device_ranks: int = 1  # how many ranks share this device
    backend: str = "none"
    device_group: dist.ProcessGroup | None = None  # for tensors on `device`
    host_group: dist.ProcessGroup | None = None  # for CPU tensors and objects, which NCCL does not carry

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._group(tensor))
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, as [ranks, ...]."""
        parts = [tensor]
        if self.size > 1:
            parts = [torch.empty_like(tensor) for _ in range(self.size)]
            dist.all_gather(parts, tensor, group=self._group(tensor))
        return torch.stack(parts)

    def broadcast(self, tensor: Tensor) -> Tensor:
        """From the first rank, in place."""
        if self.size > 1:
            dist.broadcast(tensor, 0, group=self._group(tensor))
        return tensor

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's `value`."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def broadcast_object(self, value: Any) -> Any:
        """The first rank's `value`."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, 0, group=self.host_group)
        return values[0]

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def precision(self, wanted: str) -> str:
        """`wanted`, or for `auto` the best that every rank's device has."""
        return (
            hardware.common_precision(self.all_gather_object(hardware.best_precision(self.device)))
            if wanted == "auto"
            else wanted
        )

    def workers(self, wanted: int | None) -> int:
        """Returns `wanted`, with a warning if memory is short, or for `auto` as many as this machine can afford."""
        if wanted is None:
            return hardware.worker_count(self.device, self.local_size)
        if self.local_rank == 0 and (warning := hardware.worker_memory_warning(wanted, self.local_size)):
            log.warning("%s", warning)
        return wanted

    def _group(self, tensor: Tensor) -> dist.ProcessGroup | None:
        waiting.heartbeat()
        return self.host_group if tensor.is_cpu else self.device_group
