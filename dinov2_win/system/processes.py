"""This process's children, cores and environment. Standard library only: setup uses it too."""

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterator

from dinov2_win.system.windows import WINDOWS

_CURRENT_PROCESS = -1  # Windows' pseudo-handle
_JOB_OBJECT_EXTENDED_LIMIT_INFORMATION = 9
_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE = 0x2000
_JOB_LIMITS = struct.Struct("16xI124x")  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, of which we set only LimitFlags
_ES_CONTINUOUS = 0x80000000
_ES_SYSTEM_REQUIRED = 0x1
_PROCESS_POWER_THROTTLING = 4
# PROCESS_POWER_THROTTLING_STATE: its version, that we decide on the execution speed, and that it is not throttled.
_NOT_THROTTLED = struct.pack("III", 1, 0x1, 0)
_THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@functools.cache
def own_children() -> None:
    """Have Windows end all descendants when this process ends, however it does."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))  # We never close it, since closing is what kills.
        limits = _JOB_LIMITS.pack(_JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE)
        kernel.SetInformationJobObject(job, _JOB_OBJECT_EXTENDED_LIMIT_INFORMATION, limits, len(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(_CURRENT_PROCESS))


@contextlib.contextmanager
def keep_awake() -> Iterator[None]:
    """Keep Windows from going to sleep during the block."""
    with contextlib.ExitStack() as undo:
        if sys.platform == "win32":
            kernel = ctypes.WinDLL("kernel32")
            kernel.SetThreadExecutionState(ctypes.c_uint(_ES_CONTINUOUS | _ES_SYSTEM_REQUIRED))
            undo.callback(kernel.SetThreadExecutionState, ctypes.c_uint(_ES_CONTINUOUS))
        yield


def run_at_full_speed() -> None:
    """Keep Windows from slowing this process, and moving it to efficiency cores, while its console is minimized."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        process = ctypes.c_void_p(_CURRENT_PROCESS)
        kernel.SetProcessInformation(process, _PROCESS_POWER_THROTTLING, _NOT_THROTTLED, len(_NOT_THROTTLED))


@contextlib.contextmanager
def single_threaded_children() -> Iterator[None]:
    """Limit the processes that start during the block to one thread for arithmetic.

    A child cannot do so itself: by then it has imported NumPy, whose OpenBLAS starts a thread for each core.
    """
    earlier = {name: os.environ[name] for name in _THREAD_LIMITS if name in os.environ}
    os.environ.update(dict.fromkeys(_THREAD_LIMITS, "1"))
    try:
        yield
    finally:
        for name in _THREAD_LIMITS:
            del os.environ[name]
        os.environ.update(earlier)


def prepare_for_torch() -> None:
    """Ask for full speed, and set the environment variables that torch reads as it is imported, unless the user has."""
    run_at_full_speed()
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # number the cards as nvidia-smi does
    if WINDOWS:
        # Kernel caches overrun 260 characters from their usual place under the user's temporary folder.
        cache = os.path.join(os.path.expanduser("~"), ".dv2")
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
        os.environ.setdefault("TRITON_CACHE_DIR", cache)
    else:
        # Each large CPU tensor is freshly mapped memory, and faulting it in 4 KiB at a time is slow.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
