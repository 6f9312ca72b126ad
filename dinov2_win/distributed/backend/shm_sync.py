"""How the ranks that share a segment tell each other that a slot is ready: 32-bit counters in that segment."""

import contextlib
import ctypes
import sys
import time
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import torch

from dinov2_win.errors import RunError
from dinov2_win.system.waiting import Deadline

WRITTEN, READ, PROBE = range(3)  # each rank has a counter of each kind
_STRIDE = 16  # counters lie a cache line apart
_MASK = 0xFFFFFFFF


class PeerError(RunError):
    """Another rank is gone or late. The cause lies there."""


def counter_bytes(ranks: int) -> int:
    return -(-3 * ranks * _STRIDE * 4 // 4096) * 4096


class HostSignals:
    """The host posts and awaits the counters, after draining the device's stream."""

    def __init__(
        self, memory: np.ndarray, me: int, members: Sequence[tuple[int, int]], device: torch.device, timeout: float
    ) -> None:
        """`members` holds the rank and the process id of each user of the segment; `me` indexes it."""
        self.counters = memory.data.cast("I")
        self.me, self.members, self.device, self.timeout = me, members, device, timeout

    def index(self, kind: int, member: int) -> int:
        return (kind * len(self.members) + member) * _STRIDE

    def post(self, kind: int, value: int) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self.counters[self.index(kind, self.me)] = value & _MASK

    def wait(self, kind: int, member: int, value: int) -> None:
        index = self.index(kind, member)

        def behind() -> bool:  # cyclic, as the driver compares, so that counters may wrap
            return (self.counters[index] - value) & _MASK > _MASK // 2

        if not behind():
            return
        rank, pid = self.members[member]
        deadline = Deadline(self.timeout)
        while behind():
            if deadline.passed():
                raise PeerError(f"Rank {rank} did not join a collective within {self.timeout:g} s.")
            if deadline.waited > 1 and not _alive(pid) and behind():
                raise PeerError(f"Rank {rank} (process {pid}) has ended.")
            # A peer in the same collective is microseconds away. One that still computes needs the core more.
            time.sleep(0 if deadline.waited < 2e-4 else min(deadline.waited / 8, 1e-3 if deadline.waited < 1 else 0.01))


class StreamSignals:
    """The GPU itself posts and awaits the counters, so the host never blocks."""

    def __init__(self, host: HostSignals, address: int) -> None:
        self.host = host
        self.driver = load_driver()
        pointer = ctypes.c_uint64()
        _check(self.driver.cuMemHostGetDevicePointer_v2(ctypes.byref(pointer), ctypes.c_void_p(address), 0))
        self.base = pointer.value

    def post(self, kind: int, value: int) -> None:
        self._enqueue(self.driver.cuStreamWriteValue32_v2, self.host.index(kind, self.host.me), value)

    def wait(self, kind: int, member: int, value: int) -> None:
        self._enqueue(self.driver.cuStreamWaitValue32_v2, self.host.index(kind, member), value)

    def works(self, seconds: float = 1.5) -> bool:
        """Exchange one signal, within Windows' two-second display watchdog. All members call this together."""
        members = range(len(self.host.members))
        self.post(PROBE, 1)
        for member in members:
            self.wait(PROBE, member, 1)
        deadline = Deadline(seconds)
        while not torch.cuda.current_stream().query():
            if deadline.passed():
                for member in members:  # release the stuck stream
                    self.host.counters[self.host.index(PROBE, member)] = 1
                return False
            time.sleep(1e-3)
        return True

    def _enqueue(self, call: Any, index: int, value: int) -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        _check(call(stream, ctypes.c_uint64(self.base + 4 * index), ctypes.c_uint32(value & _MASK), 0))


def load_driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def page_lock(memory: np.ndarray, owner: object) -> None:
    """Let the current device copy straight to and from `memory`, for as long as `owner` lives."""
    torch.zeros(1, device="cuda")  # creates the context
    runtime = torch.cuda.cudart()
    if status := int(runtime.cudaHostRegister(memory.ctypes.data, memory.nbytes, 3)):  # portable and mapped
        with contextlib.suppress(RuntimeError):  # CUDA reports the failure again at the next kernel: let it be this one
            torch.ones(1, device="cuda")
    _check(status)
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(memory.ctypes.data)).atexit = False


def _check(status: int) -> None:
    if status:
        raise OSError(f"the CUDA driver answered with error {status}")


def _alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
