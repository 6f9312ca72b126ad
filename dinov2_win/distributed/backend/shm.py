"""Collectives between the ranks of one machine, through shared memory (page-locked for CUDA tensors).

Each rank owns a ring of slots. In one round, every rank writes a piece into its next slot, posts WRITTEN, reads its
peers' slots as they become ready, and posts READ. Sums run in rank order, so that an element's result does not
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
from dinov2_win.distributed.backend.shm_sync import READ, WRITTEN, HostSignals, StreamSignals
from dinov2_win.distributed.backend.transports import OPERATIONS
from dinov2_win.distributed.stores import Exchange
from dinov2_win.system.segment import Segment

log = logging.getLogger(__name__)

DEPTH = 4
SLOT_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}  # small enough to stay in cache; large enough to fill the bus


class SharedMemory:
    """A transport for tensors on `device`. It serves one stream at a time."""

    def __init__(
        self, store: dist.Store, rank: int, ranks: list[int], device: torch.device, timeout: float, on_stream: bool
    ) -> None:
        self.me, self.size, self.device = ranks.index(rank), len(ranks), device
        self.peers = [member for member in range(self.size) if member != self.me]
        self._slot_bytes, self._round = SLOT_BYTES[device.type], 0
        exchange = Exchange(store, self.me, self.size, timeout)
        head = shm_sync.counter_bytes(self.size)
        size = head + self.size * DEPTH * self._slot_bytes

        with exchange.together():
            created = Segment(size) if self.me == 0 else None
        pids, addresses = zip(*exchange.share((os.getpid(), created and created.address)))
        with exchange.together():
            memory = (created or Segment(size, addresses[0])).bytes
        self.page_lock_failure = self._page_lock(memory, exchange) if device.type == "cuda" else None
        self._slots = torch.from_numpy(memory[head:]).view(self.size, DEPTH, self._slot_bytes)
        host = HostSignals(memory[:head], self.me, list(zip(ranks, pids)), device, timeout)
        self._signals: HostSignals | StreamSignals = host
        if on_stream and not self.page_lock_failure:  # a GPU can reach counters only in page-locked memory
            try:
                with exchange.together():
                    stream = StreamSignals(host, memory.ctypes.data)
                    if not stream.works():
                        raise OSError("the self-test timed out")
                self._signals = stream
            except OSError as error:
                log.warning("The GPUs cannot signal each other (%s), so the host will wait for them.", error)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        if out[self.me].data_ptr() != x.data_ptr():
            out[self.me].copy_(x)
        for piece, slots in self._rounds(x, len(x)):
            self._write(slots[self.me], x[piece])
            for peer in self.peers:
                out[peer, piece].copy_(self._await(slots, peer), non_blocking=True)

    def broadcast(self, x: Tensor, root: int) -> None:
        for piece, slots in self._rounds(x, len(x)):
            if self.me == root:
                self._write(slots[root], x[piece])
            else:
                self._signals.post(WRITTEN, self._round)  # keeps this counter in step, for when it wraps
                x[piece].copy_(self._await(slots, root), non_blocking=True)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str) -> None:
        for piece, slots in self._rounds(x, len(out), lanes=self.size):
            slots = slots.unflatten(1, (self.size, -1))  # [writer, reader, elements]
            for peer in self.peers:
                slots[self.me, peer].copy_(x[peer, piece], non_blocking=True)
            self._signals.post(WRITTEN, self._round)
            self._reduce(out[piece], x[self.me, piece], slots[:, self.me], op)

    def all_reduce(self, x: Tensor, op: str) -> None:
        # Swapping whole pieces takes half the rounds of scatter and gather, and between two ranks no more bytes.
        whole = 0 if self.size == 2 or len(x) < 4096 else len(x) // self.size * self.size
        if whole:
            shards = x[:whole].view(self.size, -1)
            self.reduce_scatter(shards[self.me], shards, op)
            self.all_gather(shards, shards[self.me])
        rest = x[whole:]
        for piece, slots in self._rounds(rest, len(rest)):
            mine = rest[piece]
            self._write(slots[self.me], mine)
            self._reduce(mine, mine, slots, op)

    def _page_lock(self, memory: np.ndarray, exchange: Exchange) -> str | None:
        """Pin `memory`, or return the reason why some rank could not."""
        try:
            with exchange.together():
                shm_sync.page_lock(memory, self)
        except OSError as error:
            log.warning("Shared memory cannot be page-locked (%s), so it stays unpinned, which is slower.", error)
            return str(error)
        return None

    def _rounds(self, like: Tensor, length: int, lanes: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Cut `length` elements into pieces, each with everyone's free slots [ranks, lanes x piece]."""
        step = self._slot_bytes // like.element_size() // lanes
        for start in range(0, length, step):
            count = min(step, length - start)
            self._round += 1
            for peer in self.peers:
                self._signals.wait(READ, peer, self._round - DEPTH)
            yield slice(start, start + count), self._slots[:, self._round % DEPTH].view(like.dtype)[:, : lanes * count]
            self._signals.post(READ, self._round)

    def _write(self, slot: Tensor, piece: Tensor) -> None:
        slot.copy_(piece, non_blocking=True)
        self._signals.post(WRITTEN, self._round)

    def _await(self, slots: Tensor, peer: int) -> Tensor:
        self._signals.wait(WRITTEN, peer, self._round)
        return slots[peer]

    def _reduce(self, out: Tensor, mine: Tensor, slots: Tensor, op: str) -> None:
        *first, last = (
            mine if member == self.me else self._await(slots, member).to(self.device, non_blocking=True)
            for member in range(self.size)
        )
        OPERATIONS[op](functools.reduce(OPERATIONS[op], first), last, out=out)
