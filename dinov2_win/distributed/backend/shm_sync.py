"""How the ranks that share a segment tell each other that a slot is ready: by 32-bit counters in that segment.

A member posts a round's number to a counter of its own, and its peers wait until that counter has reached the number.
`HostSignals` does both on the CPU, and always works. `StreamSignals` queues both on the CUDA stream, between the
copies. `shm.py` describes the protocol that uses them.
"""

import contextlib
import ctypes
import math
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from dinov2_win.errors import PeerError
from dinov2_win.system.waiting import Deadline

# Each member has a counter of each kind.
WRITTEN = 0  # the last round whose slot it has filled
READ = 1  # the last round in which it has finished with its peers' slots
PROBE = 2  # for the self-test of stream signals
_KINDS = 3

_COUNTER_BYTES = 4
_COUNTER_MASK = 0xFFFFFFFF
_COUNTER_STRIDE = 16  # Counters lie a cache line apart, so that their writers do not contend.
_PAGE_BYTES = 4096

_SPIN_SECONDS = 2e-4  # A peer that is in the same collective answers within this time.
_LONG_WAIT_SECONDS = 1.0  # After this, the peer may be dead.

_CUDA_HOST_REGISTER_PORTABLE = 1
_CUDA_HOST_REGISTER_MAPPED = 2


class Member(NamedTuple):
    """A process that uses the segment."""

    rank: int
    pid: int


def counter_bytes(members: int) -> int:
    """Return the size of all counters, rounded up so that the slots behind them start on a page boundary."""
    needed = _KINDS * members * _COUNTER_STRIDE * _COUNTER_BYTES
    return math.ceil(needed / _PAGE_BYTES) * _PAGE_BYTES


class _Posts:
    """This member's posts of each kind that nothing has waited for yet, each with the event of the copies before it."""

    def __init__(self) -> None:
        self._by_kind: list[deque[tuple[int, torch.cuda.Event]]] = [deque() for _ in range(_KINDS)]

    def add(self, kind: int, value: int, stream: torch.cuda.Stream) -> None:
        self._by_kind[kind].append((value, stream.record_event()))

    def take(self, kind: int, up_to: int) -> Iterator[tuple[int, torch.cuda.Event]]:
        posts = self._by_kind[kind]
        while posts and posts[0][0] <= up_to:
            yield posts.popleft()


class HostSignals:
    """Counters that the host posts and waits for. `me` is this process's index into `members`.

    A post must not come before the GPU has done the copies that it announces. Waiting for them at once would leave the
    bus idle, so the post is put off until this member waits for the same post of a peer. All members make the same
    waits in the same order, so that is early enough.
    """

    def __init__(self, memory: np.ndarray, me: int, members: Sequence[Member], timeout: float) -> None:
        self.counters = memory.data.cast("I")
        self.me = me
        self.members = members
        self.peers = [member for member in range(len(members)) if member != me]
        self.timeout = timeout
        self._put_off = _Posts()

    def index(self, kind: int, member: int) -> int:
        """Return where in `counters` a member's counter of this kind lies."""
        return (kind * len(self.members) + member) * _COUNTER_STRIDE

    def post(self, kind: int, value: int, stream: torch.cuda.Stream | None = None) -> None:
        """Set this member's counter, once the copies that it has queued on `stream` are done."""
        if stream:
            self._put_off.add(kind, value, stream)
        else:
            self._set(kind, value)

    def wait_for_all(self, kind: int, value: int, stream: torch.cuda.Stream | None = None) -> None:
        """Block until every member's counter has reached `value`. Raise `PeerError` if one is late or dead."""
        for own_value, copies_done in self._put_off.take(kind, up_to=value):
            copies_done.synchronize()
            self._set(kind, own_value)
        for peer in self.peers:
            self._wait(kind, peer, value)

    def _wait(self, kind: int, member: int, value: int) -> None:
        index = self.index(kind, member)
        if self._has_reached(index, value):
            return
        rank, pid = self.members[member]
        deadline = Deadline(self.timeout)
        while not self._has_reached(index, value):
            if deadline.passed():
                raise PeerError(f"Rank {rank} did not join a collective within {self.timeout:g} s.")
            peer_has_ended = deadline.waited > _LONG_WAIT_SECONDS and not _is_alive(pid)
            if peer_has_ended and not self._has_reached(index, value):  # It may have posted just before it left.
                raise PeerError(f"Rank {rank} (process {pid}) has ended.")
            time.sleep(_backoff_seconds(deadline.waited))

    def _set(self, kind: int, value: int) -> None:
        self.counters[self.index(kind, self.me)] = value & _COUNTER_MASK

    def _has_reached(self, index: int, value: int) -> bool:
        """Compare modulo 2**32, as the CUDA driver does, so that counters may wrap."""
        lead = (self.counters[index] - value) & _COUNTER_MASK
        return lead <= _COUNTER_MASK // 2


class StreamSignals:
    """Counters that the GPU itself posts and waits for, in stream order, so that the host never blocks."""

    def __init__(self, host: HostSignals, address: int) -> None:
        self.host = host
        self.driver = load_driver()
        pointer = ctypes.c_uint64()
        _check(self.driver.cuMemHostGetDevicePointer_v2(ctypes.byref(pointer), ctypes.c_void_p(address), 0))
        self.device_address = pointer.value
        self._own_posts = _Posts()

    def post(self, kind: int, value: int, stream: torch.cuda.Stream | None = None) -> None:
        """Queue a write of this member's counter, behind the copies on `stream`."""
        stream = stream or torch.cuda.current_stream()
        self._enqueue(self.driver.cuStreamWriteValue32_v2, stream, self.host.index(kind, self.host.me), value)
        self._own_posts.add(kind, value, stream)

    def wait_for_all(self, kind: int, value: int, stream: torch.cuda.Stream | None = None) -> None:
        """Hold back `stream` until every member's counter has reached `value`."""
        stream = stream or torch.cuda.current_stream()
        for _, posted in self._own_posts.take(kind, up_to=value):
            stream.wait_event(posted)
        for peer in self.host.peers:
            self._enqueue(self.driver.cuStreamWaitValue32_v2, stream, self.host.index(kind, peer), value)

    def works(self, seconds: float = 1.5) -> bool:
        """Exchange one signal, within Windows' two-second display watchdog. All members call this together."""
        members = range(len(self.host.members))
        self.post(PROBE, 1)
        self.wait_for_all(PROBE, 1)
        deadline = Deadline(seconds)
        while not torch.cuda.current_stream().query():
            if deadline.passed():
                for member in members:  # release the stuck stream
                    self.host.counters[self.host.index(PROBE, member)] = 1
                return False
            time.sleep(1e-3)
        return True

    def _enqueue(self, driver_call: Any, stream: torch.cuda.Stream, index: int, value: int) -> None:
        address = ctypes.c_uint64(self.device_address + _COUNTER_BYTES * index)
        flags = 0  # A wait is then for "greater or equal", and a write comes after a memory barrier.
        _check(driver_call(ctypes.c_void_p(stream.cuda_stream), address, ctypes.c_uint32(value & _COUNTER_MASK), flags))


def load_driver() -> Any:
    """Load the CUDA driver, whose stream memory operations torch does not expose."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def page_lock(memory: np.ndarray, owner: object) -> None:
    """Let the current device copy straight to and from `memory`, for as long as `owner` lives."""
    torch.zeros(1, device="cuda")  # This creates the CUDA context.
    runtime = torch.cuda.cudart()
    flags = _CUDA_HOST_REGISTER_PORTABLE | _CUDA_HOST_REGISTER_MAPPED
    status = int(runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, flags))
    if status:
        # CUDA reports the failure again at the next kernel. Let that be this one, and not the caller's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
    _check(status)
    unregister = weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.ctypes.data))
    unregister.atexit = False


def _backoff_seconds(waited: float) -> float:
    """Return the sleep between polls: none at first, then more, to leave the core and the GIL to others."""
    if waited < _SPIN_SECONDS:
        return 0
    longest = 1e-3 if waited < _LONG_WAIT_SECONDS else 1e-2
    return min(max(waited / 8, _SPIN_SECONDS), longest)


def _check(status: int) -> None:
    if status:
        raise OSError(f"the CUDA driver answered with error {status}")


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
