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

A sum with a `Wire` casts each piece as it writes it. Its first write goes beside the previous collective's last read.
"""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dinov2_win.distributed.backend import shm_sync
from dinov2_win.distributed.backend.scheduling import HIGH_PRIORITY
from dinov2_win.distributed.backend.shm_sync import READ, WRITTEN, HostSignals, Member, StreamSignals
from dinov2_win.distributed.backend.transports import OPERATIONS
from dinov2_win.distributed.backend.wire import Wire
from dinov2_win.distributed.stores import Exchange
from dinov2_win.system.segment import Segment

log = logging.getLogger(__name__)

DEPTH = 4  # slots in each member's ring
SLOT_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}  # small enough to stay in cache; large enough to fill the bus
_ROUNDS_AHEAD = 2  # by which a GPU's writes are queued before reads; this must be less than DEPTH
_MIN_PIECES = 4
_MIN_PIECE_BYTES = 4 << 20  # A smaller piece takes the host longer than the bus.
_WIRE_PIECE_BYTES = 8 << 20  # at most: the last read of a step, which nothing hides, should be short
_MIN_ELEMENTS_TO_SHARD = 4096


class _Round(NamedTuple):
    number: int
    piece: slice  # the elements that it moves
    slots: Tensor  # [members, elements]


HalfRound = Callable[[_Round], None]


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
        rings = memory[counter_bytes:].reshape(self.size, DEPTH, self._slot_bytes)
        self._slots = torch.from_numpy(rings).unbind(1)  # for each place in the ring, [members, bytes]
        self._first_words = rings.view(np.int64)[:, :, 0]  # [members, DEPTH]
        self.page_lock_failure = self._page_lock(memory, exchange) if device.type == "cuda" else None

        members = exchange.share(Member(rank, os.getpid()))
        host_signals = HostSignals(memory[:counter_bytes], self.me, list(map(Member._make, members)), timeout)
        self._signals: HostSignals | StreamSignals = host_signals
        if on_stream and not self.page_lock_failure:  # A GPU can reach counters only in page-locked memory.
            self._try_stream_signals(host_signals, memory, exchange)

    def all_reduce(self, x: Tensor, op: str, wire: Wire | None = None) -> None:
        """Reduce `x` [n] over the members, in place."""
        # Swapping whole pieces takes half the rounds of a reduce-scatter and an all-gather, and between two ranks it
        # moves no more bytes. So only large tensors between more ranks are sharded, as far as they divide evenly.
        if self.size == 2 and wire:
            self._swap_and_sum(x, wire)
            return
        sharded_length = 0
        if self.size > 2 and len(x) >= _MIN_ELEMENTS_TO_SHARD:
            sharded_length = len(x) - len(x) % self.size
            shards = x[:sharded_length].view(self.size, -1)
            self.reduce_scatter(shards[self.me], shards, op, wire)
            gathered = torch.empty_like(shards, dtype=wire.dtype) if wire else shards
            gathered[self.me].copy_(shards[self.me])
            self.all_gather(gathered, gathered[self.me])
            shards.copy_(gathered)  # Without a wire, neither copy does anything.

        rest = x[sharded_length:]

        def read(round_: _Round) -> None:
            values = rest[round_.piece]
            self._reduce(out=values, own=values, of_peers=[round_.slots[peer] for peer in self.peers], op=op)

        self._run_rounds(rest, self._writer_of(rest), read)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """Fill `out` [members, n] with every member's `x` [n]."""

        def read(round_: _Round) -> None:
            for peer in self.peers:
                out[peer, round_.piece].copy_(round_.slots[peer], non_blocking=True)

        if out[self.me].data_ptr() != x.data_ptr():
            out[self.me].copy_(x)
        self._run_rounds(x, self._writer_of(x), read)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: str, wire: Wire | None = None) -> None:
        """Reduce this member's row of every member's `x` [members, n] into `out` [n]."""

        def write(round_: _Round) -> None:
            for peer in self.peers:
                values = x[peer, round_.piece].to(round_.slots.dtype)
                _lane(round_.slots, writer=self.me, reader=peer).copy_(values, non_blocking=True)

        def read(round_: _Round) -> None:
            parts = [_lane(round_.slots, writer=peer, reader=self.me) for peer in self.peers]
            self._reduce(out=out[round_.piece], own=x[self.me, round_.piece], of_peers=parts, op=op)

        self._run_rounds(out, write, read, lanes=len(self.peers), wire=wire)

    def broadcast(self, x: Tensor, root: int) -> None:
        """Overwrite `x` [n] with that of the member `root`."""

        def read(round_: _Round) -> None:
            x[round_.piece].copy_(round_.slots[root], non_blocking=True)

        if self.me == root:
            self._run_rounds(x, self._writer_of(x), _skip)
        else:
            self._run_rounds(x, _skip, read)

    def all_gather_int(self, value: int) -> list[int]:
        """Return every member's `value`. This is a round on the CPU without tensors, which take ten times as long."""
        self._round += 1
        words = self._first_words[:, self._round % DEPTH]
        self._signals.wait_for_all(READ, self._round - DEPTH)
        words[self.me] = value
        self._signals.post(WRITTEN, self._round)
        self._signals.wait_for_all(WRITTEN, self._round)
        values = words.tolist()
        self._signals.post(READ, self._round)
        return values

    def _swap_and_sum(self, x: Tensor, wire: Wire) -> None:
        """Sum `x` between two members. Each adds its own values as it has sent them, so that both get the same bits."""
        (peer,) = self.peers
        places = [place.view(wire.dtype) for place in self._operand_ring]

        def operands(round_: _Round) -> Tensor:
            return places[round_.number % DEPTH][:, : round_.slots.shape[1]]

        def write(round_: _Round) -> None:
            own = operands(round_)[self.me].copy_(x[round_.piece])
            round_.slots[self.me].copy_(own, non_blocking=True)

        def read(round_: _Round) -> None:
            both = operands(round_)
            both[peer].copy_(round_.slots[peer], non_blocking=True)
            torch.sum(both, 0, dtype=x.dtype, out=x[round_.piece])

        self._run_rounds(x, write, read, wire=wire)

    @functools.cached_property
    def _operand_ring(self) -> Tensor:
        """Return room on the device for the slots' contents, as [DEPTH, members, bytes]. The same counters guard it."""
        piece_bytes = min(self._slot_bytes, _WIRE_PIECE_BYTES)
        ring = torch.empty(DEPTH, self.size, piece_bytes, dtype=torch.uint8, device=self.device)
        if self._write_stream:  # The memory may have served earlier work on the present stream.
            self._write_stream.wait_stream(torch.cuda.current_stream(self.device))
        return ring

    def _writer_of(self, x: Tensor) -> HalfRound:
        def write(round_: _Round) -> None:
            round_.slots[self.me].copy_(x[round_.piece], non_blocking=True)

        return write

    def _run_rounds(
        self, like: Tensor, write: HalfRound, read: HalfRound, lanes: int = 1, wire: Wire | None = None
    ) -> None:
        """Move as many elements as `like` has, through each of the `lanes` into which a slot is divided."""
        rounds = self._next_rounds(len(like), wire.dtype if wire else like.dtype, lanes, is_on_wire=bool(wire))
        ready = wire.ready if wire else None
        if not self._write_stream or (len(rounds) == 1 and not ready):
            stream = torch.cuda.current_stream(self.device) if self._write_stream else None
            for round_ in rounds:
                self._write_half(round_, write, stream)
                self._read_half(round_, read, stream)
            return

        read_stream = torch.cuda.current_stream(self.device)
        self._write_stream.wait_event(ready or read_stream.record_event())
        for index in range(len(rounds) + _ROUNDS_AHEAD):
            if index < len(rounds):
                with _on_stream(self._write_stream, afterwards=read_stream):
                    self._write_half(rounds[index], write, self._write_stream)
            if index >= _ROUNDS_AHEAD:
                self._read_half(rounds[index - _ROUNDS_AHEAD], read, read_stream)

    def _next_rounds(self, length: int, dtype: torch.dtype, lanes: int, is_on_wire: bool) -> list[_Round]:
        # The first write and the last read overlap with nothing, so a tensor is cut into a few pieces even if it fits.
        wanted_bytes = math.ceil(length * dtype.itemsize / _MIN_PIECES / _MIN_PIECE_BYTES) * _MIN_PIECE_BYTES
        if is_on_wire:
            wanted_bytes = min(wanted_bytes, _WIRE_PIECE_BYTES)
        piece_length = min(self._slot_bytes // lanes, max(wanted_bytes, _MIN_PIECE_BYTES)) // dtype.itemsize
        rounds = []
        for start in range(0, length, piece_length):
            count = min(piece_length, length - start)
            self._round += 1
            slots = self._slots[self._round % DEPTH].view(dtype)[:, : lanes * count]
            rounds.append(_Round(self._round, slice(start, start + count), slots))
        return rounds

    def _write_half(self, round_: _Round, write: HalfRound, stream: torch.cuda.Stream | None) -> None:
        self._signals.wait_for_all(READ, round_.number - DEPTH, stream)
        write(round_)
        self._signals.post(WRITTEN, round_.number, stream)

    def _read_half(self, round_: _Round, read: HalfRound, stream: torch.cuda.Stream | None) -> None:
        # This waits for our own write too: the read, or the caller after it, may overwrite what that is sending.
        self._signals.wait_for_all(WRITTEN, round_.number, stream)
        read(round_)
        self._signals.post(READ, round_.number, stream)

    def _reduce(self, out: Tensor, own: Tensor, of_peers: list[Tensor], op: str) -> None:
        """Combine this member's `own` values with the peers', in rank order and in the dtype of `out`."""
        operands = [values.to(self.device, non_blocking=True) for values in of_peers]
        operands.insert(self.me, own)
        if self.me > 1:  # Otherwise the first operation has `own` in it, which sets the dtype.
            operands[0] = operands[0].to(out.dtype)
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


def _lane(slots: Tensor, writer: int, reader: int) -> Tensor:
    """Return the part of the slot of `writer` that is for `reader`. It has a lane for each of the writer's peers."""
    members, length = slots.shape
    lane_length = length // (members - 1)
    start = lane_length * (reader if reader < writer else reader - 1)
    return slots[writer, start : start + lane_length]


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream, afterwards: torch.cuda.Stream) -> Iterator[None]:
    """Act like `torch.cuda.stream`, which spends longer on asking for the current stream than a round takes."""
    torch.cuda.set_stream(stream)
    try:
        yield
    finally:
        torch.cuda.set_stream(afterwards)


def _skip(_round: _Round) -> None:
    """Stand in for the half of a round in which this member has nothing to copy."""
