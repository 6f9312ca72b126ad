"""Collectives between the ranks of one machine, through shared memory (page-locked for CUDA tensors).

All members map one segment. It holds their counters, and then a ring of `DEPTH` slots for each member:

    | counters | member 0: slot 0 .. slot 3 | member 1: slot 0 .. slot 3 | ...

A collective cuts its tensor into pieces that fit a slot, and moves one piece in each round. Rounds are numbered from 1
over the life of the segment, and all members count them alike. In round r, each member:

1. waits until every peer's READ counter has reached r - DEPTH, the round that last used slot r % DEPTH;
2. copies its piece into its own slot r % DEPTH, and sets its WRITTEN counter to r;
3. waits until every peer's WRITTEN counter has reached r;
4. reads the slots that it needs, and sets its READ counter to r.

Every slot and every counter has a single writer, so there are no locks. Reductions run in rank order, so that all ranks
get the same bits, and an element's result does not depend on where in a tensor it lies.

PCIe carries data in both directions at once. A GPU therefore writes on a stream of its own, two rounds ahead:

    down, to the host:  | write 1 | write 2 | write 3 | write 4 |
    up, to the card:              | read 1  | read 2  | read 3  | read 4 |
"""

import contextlib
import functools
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dinov2_win.distributed.backend import shm_sync
from dinov2_win.distributed.backend.scheduling import HIGH_PRIORITY
from dinov2_win.distributed.backend.shm_sync import READ, WRITTEN, HostSignals, Member, StreamSignals
from dinov2_win.distributed.backend.transports import OPERATIONS
from dinov2_win.distributed.stores import Exchange
from dinov2_win.system.segment import Segment

log = logging.getLogger(__name__)

DEPTH = 4  # slots in each member's ring
SLOT_BYTES = {"cpu": 1 << 20, "cuda": 8 << 20}  # small enough to stay in cache; large enough to fill the bus
_ROUNDS_AHEAD = {"cpu": 0, "cuda": 2}  # by which writes are queued before reads; this must be less than DEPTH
_MIN_ELEMENTS_TO_SHARD = 4096

# One half of a round. It gets the elements that the round moves, and every member's slot as [members, elements].
HalfRound = Callable[[slice, Tensor], None]


@dataclass
class _Round:
    number: int
    piece: slice
    slots: Tensor
    written: torch.cuda.Event | None = None  # On a GPU, this marks the end of this member's write.


class SharedMemory:
    """A `Transport` for tensors on `device`, between the `ranks` of one machine. It serves one stream at a time.

    A member is an index into `ranks`, and `me` is this process's. With `on_stream`, the GPUs wait for each other
    themselves if they can. Otherwise the host waits for them.
    """

    def __init__(
        self, store: dist.Store, rank: int, ranks: list[int], device: torch.device, timeout: float, on_stream: bool
    ) -> None:
        self.me = ranks.index(rank)
        self.size = len(ranks)
        self.device = device
        self.peers = [member for member in range(self.size) if member != self.me]
        self._slot_bytes = SLOT_BYTES[device.type]
        self._round = 0
        self._write_stream = torch.cuda.Stream(device, priority=HIGH_PRIORITY) if device.type == "cuda" else None

        exchange = Exchange(store, self.me, self.size, timeout)
        counter_bytes = shm_sync.counter_bytes(self.size)
        memory = self._map_segment(counter_bytes + self.size * DEPTH * self._slot_bytes, exchange)
        self._slots = torch.from_numpy(memory[counter_bytes:]).view(self.size, DEPTH, self._slot_bytes)
        self.page_lock_failure = self._page_lock(memory, exchange) if device.type == "cuda" else None

        members = exchange.share(Member(rank, os.getpid()))
        host_signals = HostSignals(memory[:counter_bytes], self.me, list(map(Member._make, members)), device, timeout)
        self._signals: HostSignals | StreamSignals = host_signals
        if on_stream and not self.page_lock_failure:  # A GPU can reach counters only in page-locked memory.
            self._try_stream_signals(host_signals, memory, exchange)

    def all_reduce(self, x: Tensor, op: str) -> None:
        """Reduce `x` [n] over the members, in place."""
        # Swapping whole pieces takes half the rounds of a reduce-scatter and an all-gather, and between two ranks it
        # moves no more bytes. So only large tensors between more ranks are sharded, as far as they divide evenly.
        sharded_length = 0
        if self.size > 2 and len(x) >= _MIN_ELEMENTS_TO_SHARD:
            sharded_length = len(x) - len(x) % self.size
            shards = x[:sharded_length].view(self.size, -1)
            self.reduce_scatter(shards[self.me], shards, op)
            self.all_gather(shards, shards[self.me])

        rest = x[sharded_length:]

        def read(piece: slice, slots: Tensor) -> None:
            self._reduce(out=rest[piece], own=rest[piece], slots=slots, op=op)

        self._run_rounds(rest, self._writer_of(rest), read)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Fill `out` [members, n] with every member's `x` [n]."""

        def read(piece: slice, slots: Tensor) -> None:
            for peer in self.peers:
                out[peer, piece].copy_(slots[peer], non_blocking=True)

        if out[self.me].data_ptr() != x.data_ptr():
            out[self.me].copy_(x)
        self._run_rounds(x, self._writer_of(x), read)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str) -> None:
        """Reduce this member's row of every member's `x` [members, n] into `out` [n]."""

        def lanes_of(slots: Tensor) -> Tensor:
            return slots.unflatten(1, (self.size, -1))  # [writer, reader, elements]

        def write(piece: slice, slots: Tensor) -> None:
            for peer in self.peers:
                lanes_of(slots)[self.me, peer].copy_(x[peer, piece], non_blocking=True)

        def read(piece: slice, slots: Tensor) -> None:
            self._reduce(out=out[piece], own=x[self.me, piece], slots=lanes_of(slots)[:, self.me], op=op)

        self._run_rounds(out, write, read, lanes=self.size)

    def broadcast(self, x: Tensor, root: int) -> None:
        """Overwrite `x` [n] with that of the member `root`."""

        def read(piece: slice, slots: Tensor) -> None:
            x[piece].copy_(slots[root], non_blocking=True)

        if self.me == root:
            self._run_rounds(x, self._writer_of(x), _skip)
        else:
            self._run_rounds(x, _skip, read)

    def _writer_of(self, x: Tensor) -> HalfRound:
        def write(piece: slice, slots: Tensor) -> None:
            slots[self.me].copy_(x[piece], non_blocking=True)

        return write

    def _run_rounds(self, like: Tensor, write: HalfRound, read: HalfRound, lanes: int = 1) -> None:
        """Move as many elements as `like` has, through each of the `lanes` into which a slot is divided."""
        piece_length = self._slot_bytes // like.element_size() // lanes
        rounds = []
        for start in range(0, len(like), piece_length):
            count = min(piece_length, len(like) - start)
            self._round += 1
            slots = self._slots[:, self._round % DEPTH].view(like.dtype)[:, : lanes * count]
            rounds.append(_Round(self._round, slice(start, start + count), slots))

        if self._write_stream:
            self._write_stream.wait_stream(torch.cuda.current_stream())  # which makes the inputs
        ahead = _ROUNDS_AHEAD[self.device.type]
        for index in range(len(rounds) + ahead):
            if index < len(rounds):
                self._write_half(rounds[index], write)
            if index >= ahead:
                self._read_half(rounds[index - ahead], read)

    def _write_half(self, round_: _Round, write: HalfRound) -> None:
        """Take steps 1 and 2."""
        with torch.cuda.stream(self._write_stream) if self._write_stream else contextlib.nullcontext():
            for peer in self.peers:
                self._signals.wait(READ, peer, round_.number - DEPTH)
            write(round_.piece, round_.slots)
            self._signals.post(WRITTEN, round_.number)
        if self._write_stream:
            round_.written = self._write_stream.record_event()

    def _read_half(self, round_: _Round, read: HalfRound) -> None:
        """Take steps 3 and 4."""
        for peer in self.peers:
            self._signals.wait(WRITTEN, peer, round_.number)
        if round_.written:
            round_.written.wait()  # The read, or the caller after it, may overwrite what the write is sending.
        read(round_.piece, round_.slots)
        self._signals.post(READ, round_.number)

    def _reduce(self, out: Tensor, own: Tensor, slots: Tensor, op: str) -> None:
        """Combine this member's `own` values with the peers' slots, in rank order."""
        operands = [
            own if member == self.me else slots[member].to(self.device, non_blocking=True)
            for member in range(self.size)
        ]
        # `out` may be `own`, so only the last operation writes to it.
        combine = OPERATIONS[op]
        all_but_last = functools.reduce(combine, operands[:-1])
        combine(all_but_last, operands[-1], out=out)

    def _map_segment(self, size: int, exchange: Exchange) -> np.ndarray:
        """Return the `size` shared bytes, which the first member creates and the others attach to."""
        with exchange.together():
            created = Segment(size) if self.me == 0 else None
        address = exchange.share(created.address if created else None)[0]
        with exchange.together():
            segment = created or Segment(size, address)
        return segment.bytes

    def _page_lock(self, memory: np.ndarray, exchange: Exchange) -> str | None:
        """Pin `memory`, or return the reason why some rank could not."""
        try:
            with exchange.together():
                shm_sync.page_lock(memory, owner=self)
        except OSError as error:
            log.warning("Shared memory cannot be page-locked (%s), so it stays unpinned, which is slower.", error)
            return str(error)
        return None

    def _try_stream_signals(self, host_signals: HostSignals, memory: np.ndarray, exchange: Exchange) -> None:
        """Switch to stream signals if they work for every member."""
        try:
            with exchange.together():
                stream_signals = StreamSignals(host_signals, memory.ctypes.data)
                if not stream_signals.works():
                    raise OSError("the self-test timed out")
            self._signals = stream_signals
        except OSError as error:
            log.warning("The GPUs cannot signal each other (%s), so the host will wait for them.", error)


def _skip(_piece: slice, _slots: Tensor) -> None:
    """Stand in for the half of a round in which this member has nothing to copy."""
