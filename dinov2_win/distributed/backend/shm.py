"""Collectives between the ranks of one machine, through shared memory (page-locked for CUDA tensors).

All members map one segment. It holds their counters, and then a ring of `DEPTH` slots for each member:

    | counters | member 0: slot 0 .. slot 3 | member 1: slot 0 .. slot 3 | ...

A collective cuts its tensor into pieces that fit a slot, and moves one piece in each round. Rounds are numbered from 1
over the life of the segment, and all members count them alike. In round r, each member:

1. waits until every peer's READ counter has reached r - DEPTH, the round that last used slot r % DEPTH;
2. copies its piece into its own slot r % DEPTH, and sets its WRITTEN counter to r;
3. for each peer whose piece it needs, waits until that peer's WRITTEN counter has reached r, and reads its slot;
4. sets its READ counter to r.

Every slot and every counter has a single writer, so there are no locks. The ring lets a member write ahead while its
peers still read. Reductions run in rank order, so that all ranks get the same bits, and an element's result does not
depend on where in a tensor it lies.
"""

import functools
import logging
import os
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dinov2_win.distributed.backend import shm_sync
from dinov2_win.distributed.backend.shm_sync import READ, WRITTEN, HostSignals, Member, StreamSignals
from dinov2_win.distributed.backend.transports import OPERATIONS
from dinov2_win.distributed.stores import Exchange
from dinov2_win.system.segment import Segment

log = logging.getLogger(__name__)

DEPTH = 4  # slots in each member's ring
SLOT_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}  # small enough to stay in cache; large enough to fill the bus
_MIN_ELEMENTS_TO_SHARD = 4096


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
        for piece, slots in self._rounds(rest.dtype, len(rest)):
            values = rest[piece]
            self._write(slots[self.me], values)
            self._reduce(out=values, own=values, slots=slots, op=op)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Fill `out` [members, n] with every member's `x` [n]."""
        if out[self.me].data_ptr() != x.data_ptr():
            out[self.me].copy_(x)
        for piece, slots in self._rounds(x.dtype, len(x)):
            self._write(slots[self.me], x[piece])
            for peer in self.peers:
                out[peer, piece].copy_(self._wait_for_slot(slots, peer), non_blocking=True)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str) -> None:
        """Reduce this member's row of every member's `x` [members, n] into `out` [n]."""
        # Each slot is divided into lanes, one for each reader.
        for piece, slots in self._rounds(x.dtype, len(out), lanes=self.size):
            lanes = slots.unflatten(1, (self.size, -1))  # [writer, reader, elements]
            for peer in self.peers:
                lanes[self.me, peer].copy_(x[peer, piece], non_blocking=True)
            self._signals.post(WRITTEN, self._round)
            self._reduce(out=out[piece], own=x[self.me, piece], slots=lanes[:, self.me], op=op)

    def broadcast(self, x: Tensor, root: int) -> None:
        """Overwrite `x` [n] with that of the member `root`."""
        for piece, slots in self._rounds(x.dtype, len(x)):
            if self.me == root:
                self._write(slots[root], x[piece])
            else:
                self._signals.post(WRITTEN, self._round)  # Keep this counter in step, for when it wraps.
                x[piece].copy_(self._wait_for_slot(slots, root), non_blocking=True)

    def _rounds(self, dtype: torch.dtype, length: int, lanes: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Run steps 1 and 4 of each round around the caller's loop body, which does steps 2 and 3.

        Yield which of the `length` elements the round moves, and every member's slot as [members, lanes * elements].
        """
        piece_length = self._slot_bytes // dtype.itemsize // lanes
        for start in range(0, length, piece_length):
            count = min(piece_length, length - start)
            self._round += 1
            for peer in self.peers:
                self._signals.wait(READ, peer, self._round - DEPTH)
            slots = self._slots[:, self._round % DEPTH].view(dtype)
            yield slice(start, start + count), slots[:, : lanes * count]
            self._signals.post(READ, self._round)

    def _write(self, slot: Tensor, values: Tensor) -> None:
        """Fill this member's slot, and tell the peers (step 2)."""
        slot.copy_(values, non_blocking=True)
        self._signals.post(WRITTEN, self._round)

    def _wait_for_slot(self, slots: Tensor, peer: int) -> Tensor:
        """Return the slot of `peer`, once that has written it (step 3)."""
        self._signals.wait(WRITTEN, peer, self._round)
        return slots[peer]

    def _reduce(self, out: Tensor, own: Tensor, slots: Tensor, op: str) -> None:
        """Combine this member's `own` values with the peers' slots, in rank order."""
        operands = []
        for member in range(self.size):
            if member == self.me:
                operands.append(own)
            else:
                operands.append(self._wait_for_slot(slots, member).to(self.device, non_blocking=True))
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
