"""Transports, which move the data: their interface, and its implementations over Gloo and over two levels.

The implementation over shared memory is in `shm.py`.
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
from dinov2_win.distributed.backend.wire import Wire, sum_everywhere_, sum_own_part
from dinov2_win.distributed.stores import Exchange
from dinov2_win.errors import PeerError
from dinov2_win.system.torch_private import create_gloo

_GRACE_SECONDS = 10  # How long a collective may outlast a peer, which may have done its part and left.
_LEADER = 0  # among the ranks of a machine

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
    """The four collectives from which the backend builds the rest.

    Tensors are contiguous, and `op` is in `OPERATIONS`. Only a sum may have a `wire`.
    """

    def all_reduce(self, x: Tensor, op: str, wire: Wire | None = None) -> None:
        """Reduce `x` [n] over the ranks, in place."""

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Fill `out` [ranks, n] with every rank's `x` [n]."""

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str, wire: Wire | None = None) -> None:
        """Reduce this rank's row of every rank's `x` [ranks, n] into `out` [n]."""

    def broadcast(self, x: Tensor, root: int) -> None:
        """Overwrite `x` [n] with that of rank `root`."""


class Gloo:
    """A `Transport` over sockets. Every tensor is staged through the CPU, since Gloo crashes on CUDA tensors.

    What is only moved travels as bytes, so that Gloo need not know its dtype.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, address: str) -> None:
        self.group = create_gloo(dist.PrefixStore("gloo", store), rank, size, timeout, address)
        exchange = Exchange(store, rank, size, timeout.total_seconds())
        self._peer_monitor = PeerMonitor(exchange, rank, size, address)

    def all_reduce(self, x: Tensor, op: str, wire: Wire | None = None) -> None:
        if wire:
            sum_everywhere_(self.all_to_all, self.group.rank(), self.group.size(), x, wire.dtype)
            return
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, op)
        staged = x.cpu()
        self._finish(self.group.allreduce([staged], options))
        x.copy_(staged)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        staged = _host_buffer(out)
        rows = list(staged.view(torch.uint8))
        self._finish(self.group.allgather([rows], [x.cpu().view(torch.uint8)]))
        out.copy_(staged)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str, wire: Wire | None = None) -> None:
        counts = [len(out)] * len(x)
        out.copy_(self.reduce_parts(x.flatten(), counts, op, wire))

    def broadcast(self, x: Tensor, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        staged = x.cpu() if self.group.rank() == root else _host_buffer(x)
        self._finish(self.group.broadcast([staged.view(torch.uint8)], options))
        x.copy_(staged)

    def all_to_all(self, out: Tensor, x: Tensor, receive: list[int], send: list[int]) -> None:
        """Send each rank its count of elements from `x`, and receive into `out` likewise."""
        staged = _host_buffer(out)
        receive_bytes = [count * x.element_size() for count in receive]
        send_bytes = [count * x.element_size() for count in send]
        work = self.group.alltoall_base(
            staged.view(torch.uint8), x.cpu().view(torch.uint8), receive_bytes, send_bytes, dist.AllToAllOptions()
        )
        self._finish(work)
        out.copy_(staged)

    def reduce_parts(self, x: Tensor, counts: list[int], op: str, wire: Wire | None) -> Tensor:
        """Return this rank's part of `x`, reduced over all ranks. `counts` has each part's length."""
        if wire:
            return sum_own_part(self.all_to_all, self.group.rank(), x, counts, wire.dtype)
        own_count = counts[self.group.rank()]
        received = torch.empty(len(counts), own_count, dtype=x.dtype)
        self.all_to_all(received.view(-1), x, receive=[own_count] * len(counts), send=counts)
        return functools.reduce(OPERATIONS[op], received)

    def _finish(self, work: dist.Work) -> None:
        """Wait for `work` a second at a time, and give up if a peer has been gone for too long."""
        seconds_without_peer = 0
        while not work.is_completed():
            with contextlib.suppress(RuntimeError):  # It is not done yet, or it failed, which `finish` reports.
                work.wait(timedelta(seconds=1))
            if not work.is_completed() and self._peer_monitor.peer_has_ended():
                seconds_without_peer += 1
            if seconds_without_peer > _GRACE_SECONDS:
                raise _lost_contact("its process has ended")
        finish(work)


class NullTransport:
    """The `Transport` of a rank that is alone on its machine."""

    def all_reduce(self, x: Tensor, op: str, wire: Wire | None = None) -> None:
        """Leave `x` as it is."""

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        out[0].copy_(x)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str, wire: Wire | None = None) -> None:
        out.copy_(x[0])

    def broadcast(self, x: Tensor, root: int) -> None:
        """Leave `x` as it is."""


class TwoLevel:
    """A `Transport` over several machines, on which data crosses the network once for each machine.

    `machines` lists the ranks of each. `local` connects the ranks of this machine. `network` connects the leaders,
    which are the first rank of each machine, and is None on all other ranks.
    """

    def __init__(self, rank: int, machines: list[list[int]], local: Transport, network: Gloo | None) -> None:
        self.rank = rank
        self.machines = machines
        self.local = local
        self.network = network
        self.local_ranks = machines[self._machine_of(rank)]

    def all_reduce(self, x: Tensor, op: str, wire: Wire | None = None) -> None:
        """Reduce inside each machine, then between the leaders, which hand the result out."""
        self.local.all_reduce(x, op, wire)
        if self.network:
            self.network.all_reduce(x, op, wire)
        self.local.broadcast(x, root=_LEADER)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Gather inside each machine, then broadcast each machine's rows in turn."""
        local_rows = x.new_empty(len(self.local_ranks), len(x))
        self.local.all_gather(local_rows, x)
        for machine, ranks in enumerate(self.machines):
            is_local = ranks is self.local_ranks
            rows = local_rows if is_local else x.new_empty(len(ranks), len(x))
            if self.network:
                self.network.broadcast(rows.view(-1), root=machine)
            if not is_local:
                self.local.broadcast(rows.view(-1), root=_LEADER)
            for rank, row in zip(ranks, rows):
                out[rank].copy_(row)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str, wire: Wire | None = None) -> None:
        """Reduce inside each machine, then send each leader only the rows of its own machine."""
        rows_by_machine = torch.cat([x[rank] for ranks in self.machines for rank in ranks])
        self.local.all_reduce(rows_by_machine, op, Wire(wire.dtype) if wire else None)  # They were only just joined.
        local_rows = x.new_empty(len(self.local_ranks), len(out))
        if self.network:
            counts = [len(ranks) * len(out) for ranks in self.machines]
            local_rows.view(-1).copy_(self.network.reduce_parts(rows_by_machine, counts, op, wire))
        self.local.broadcast(local_rows.view(-1), root=_LEADER)
        out.copy_(local_rows[self.local_ranks.index(self.rank)])

    def broadcast(self, x: Tensor, root: int) -> None:
        """Broadcast inside the root's machine, then between the leaders, then inside the other machines."""
        if root in self.local_ranks:
            self.local.broadcast(x, root=self.local_ranks.index(root))
        if self.network:
            self.network.broadcast(x, root=self._machine_of(root))
        if root not in self.local_ranks:
            self.local.broadcast(x, root=_LEADER)

    def _machine_of(self, rank: int) -> int:
        return next(machine for machine, ranks in enumerate(self.machines) if rank in ranks)


def finish(work: dist.Work) -> None:
    """Wait for Gloo's `work`, and turn its failure into a `PeerError`."""
    try:
        work.wait()
    except RuntimeError as error:
        message = re.sub(r"^\[.*?\] ", "", str(error))  # Gloo starts with a place in its source code.
        first_sentence = message.split(". ")[0]
        raise _lost_contact(first_sentence) from error


def _lost_contact(reason: str) -> PeerError:
    return PeerError(
        f"Lost contact with another rank ({reason}). If it runs on another machine, read the output there "
        "and check the network link. The same commands resume the run."
    )


def _host_buffer(like: Tensor) -> Tensor:
    return like if like.is_cpu else torch.empty_like(like, device="cpu")
