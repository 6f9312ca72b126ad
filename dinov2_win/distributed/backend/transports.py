"""The four collectives from which the backend builds the rest, over Gloo and over two levels.

Tensors are contiguous: `x` [n], or [ranks, n] where there is a part for each rank.
"""

import contextlib
import functools
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from dinov2_win.distributed.backend.peer_monitor import PeerMonitor
from dinov2_win.distributed.backend.shm_sync import PeerError
from dinov2_win.distributed.stores import Exchange
from dinov2_win.system.torch_private import create_gloo

_GRACE_SECONDS = 10  # a rank may have done its part and left

OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Transport(Protocol):
    def all_reduce(self, x: Tensor, op: str) -> None: ...
    def all_gather(self, out: Tensor, x: Tensor) -> None: ...
    def reduce_scatter(self, out: Tensor, x: Tensor, op: str) -> None: ...
    def broadcast(self, x: Tensor, root: int) -> None: ...


class Gloo:
    """Sockets. Every tensor is staged through the CPU, since Gloo crashes on CUDA tensors."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, address: str) -> None:
        self.group = create_gloo(dist.PrefixStore("gloo", store), rank, size, timeout, address)
        self._peer_monitor = PeerMonitor(Exchange(store, rank, size, timeout.total_seconds()), rank, size, address)

    def all_reduce(self, x: Tensor, op: str) -> None:
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op)
        staged = x.cpu()
        self._finish(self.group.allreduce([staged], options))
        x.copy_(staged)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        staged = _host_buffer(out)
        self._finish(self.group.allgather([list(staged.view(torch.uint8))], [x.cpu().view(torch.uint8)]))
        out.copy_(staged)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str) -> None:
        out.copy_(self.reduce_parts(x.flatten(), [len(out)] * len(x), op))

    def broadcast(self, x: Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        staged = x.cpu() if self.group.rank() == root else _host_buffer(x)
        self._finish(self.group.broadcast([staged.view(torch.uint8)], options))
        x.copy_(staged)

    def all_to_all(self, out: Tensor, x: Tensor, receive: list[int], send: list[int]) -> None:
        """Send each rank its count of elements from `x`, and receive into `out` likewise."""
        staged = _host_buffer(out)
        receive, send = ([count * x.element_size() for count in counts] for counts in (receive, send))
        arguments = (staged.view(torch.uint8), x.cpu().view(torch.uint8), receive, send, dist.AllToAllOptions())
        self._finish(self.group.alltoall_base(*arguments))
        out.copy_(staged)

    def reduce_parts(self, x: Tensor, counts: list[int], op: str) -> Tensor:
        """This rank's part of `x`, reduced over all ranks, on the CPU. Parts may differ in length."""
        mine = counts[self.group.rank()]
        received = torch.empty(len(counts), mine, dtype=x.dtype)
        self.all_to_all(received.view(-1), x, [mine] * len(counts), counts)
        return functools.reduce(OPERATIONS[op], received)

    def _finish(self, work: dist.Work) -> None:
        since_cut = 0
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # not done yet, or a failure that `finish` reports
                work.wait(timedelta(seconds=1))
            since_cut += not work.is_completed() and self._peer_monitor.cut()
            if since_cut > _GRACE_SECONDS:
                raise _lost_contact("its process has ended")
        finish(work)


class NullTransport:
    """The transport of a machine's only rank."""

    def all_reduce(self, x: Tensor, op: str) -> None:
        """Nothing to combine."""

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        out[0].copy_(x)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str) -> None:
        out.copy_(x[0])

    def broadcast(self, x: Tensor, root: int) -> None:
        """Nobody to tell."""


class TwoLevel:
    """`local` inside each machine and `network` between their first ranks: data crosses once for each machine."""

    def __init__(self, rank: int, machines: list[list[int]], local: Transport, network: Gloo | None) -> None:
        self.rank, self.machines, self.local, self.network = rank, machines, local, network
        self.here = next(ranks for ranks in machines if rank in ranks)

    def all_reduce(self, x: Tensor, op: str) -> None:
        self.local.all_reduce(x, op)
        if self.network:
            self.network.all_reduce(x, op)
        self.local.broadcast(x, 0)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        ours = x.new_empty(len(self.here), len(x))
        self.local.all_gather(ours, x)
        for machine, ranks in enumerate(self.machines):
            block = ours if ranks is self.here else x.new_empty(len(ranks), len(x))
            if self.network:
                self.network.broadcast(block.view(-1), machine)
            if ranks is not self.here:
                self.local.broadcast(block.view(-1), 0)
            for rank, row in zip(ranks, block):
                out[rank].copy_(row)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str) -> None:
        by_machine = torch.cat([x[rank] for ranks in self.machines for rank in ranks])
        self.local.all_reduce(by_machine, op)
        ours = x.new_empty(len(self.here) * len(out))
        if self.network:
            ours.copy_(self.network.reduce_parts(by_machine, [len(ranks) * len(out) for ranks in self.machines], op))
        self.local.broadcast(ours, 0)
        out.copy_(ours.view(len(self.here), -1)[self.here.index(self.rank)])

    def broadcast(self, x: Tensor, root: int) -> None:
        if root in self.here:
            self.local.broadcast(x, self.here.index(root))
        if self.network:
            self.network.broadcast(x, next(i for i, ranks in enumerate(self.machines) if root in ranks))
        if root not in self.here:
            self.local.broadcast(x, 0)


def finish(work: dist.Work) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise _lost_contact(re.sub(r"^\[.*?\] ", "", str(error)).split(". ")[0]) from error


def _lost_contact(reason: str) -> PeerError:
    return PeerError(
        f"Lost contact with another rank ({reason}). If it runs on another machine, read the output there "
        "and check the network link. The same commands resume the run."
    )


def _host_buffer(like: Tensor) -> Tensor:
    return like if like.is_cpu else torch.empty_like(like, device="cpu")
