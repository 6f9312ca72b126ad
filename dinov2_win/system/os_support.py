"""What differs between Windows and Linux about processes and consoles. Standard library only: set-up uses it too."""

import contextlib
import ctypes
import functools
import io
import os
import re
import shutil
import signal
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

WINDOWS = sys.platform == "win32"

_EXIT_CODES = {
    0xC0000005: "an access violation in native code; update the NVIDIA driver and run `dinov2-win doctor`",
    0xC000001D: "an illegal instruction: a library needs a newer processor",
    0xC00000FD: "a stack overflow",
    0xC000012D: "out of commit memory; enlarge the page file or lower train.num_workers",
    0xC0000135: "a missing DLL; install the Visual C++ runtime",
    0xC000013A: "its console was closed or interrupted",
    0xC0000374: "heap corruption in native code",
    0xC0000409: "a native library aborted",
    -4: "SIGILL: a library needs a newer processor",
    -6: "SIGABRT: a native library aborted",
    -7: "SIGBUS: a mapped file or shared memory ran out",
    -9: "SIGKILL: it was killed, perhaps by the system for lack of memory",
    -11: "SIGSEGV: an access violation in native code",
}
_ERRORS = {
    r"(WinError|error|code:?) <?1455|paging file is too small": (
        "Error 1455 means that Windows ran out of commit memory. Enlarge the page file or lower train.num_workers."
    ),
    r"WinError (126|1114)\b": (
        "A DLL did not load. Install the Visual C++ runtime: https://aka.ms/vs/17/release/vc_redist.x64.exe"
    ),
    r"CUDA out of memory": (
        "Set train.activation_checkpointing=true, or lower train.batch_size_per_gpu; the run resumes with either."
    ),
    r"unsupported gloo device": "This torch build's Gloo is broken. Install torch 2.11 or newer.",
    r"no kernel image is available": (
        "This torch build lacks your card. Install another: cu130 serves RTX 20 and newer, cu126 GTX 10 to RTX 40."
    ),
}


def explain_exit(code: int) -> str:
    shown = f"0x{code:08X}" if code > 0xFFFF else str(code)
    return f"exit code {shown}" + (f" ({_EXIT_CODES[code]})" if code in _EXIT_CODES else "")


def explain_error(text: str) -> str:
    """Advice for an error message that people meet often, or an empty string."""
    return " ".join(advice for pattern, advice in _ERRORS.items() if re.search(pattern, text))


@functools.cache
def own_children() -> None:
    """Have Windows end all descendants when this process ends, however it does."""
    if sys.platform == "win32":
        kernel = ctypes.WinDLL("kernel32")
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))  # never closed: closing is what kills
        limits = struct.pack("16xI124x", 0x2000)  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION with KILL_ON_JOB_CLOSE
        kernel.SetInformationJobObject(job, 9, limits, len(limits))
        kernel.AssignProcessToJobObject(job, ctypes.c_void_p(-1))


def become_child() -> None:
    """Leave interrupts to the parent, and on Linux die with it."""
    for number in interrupt_signals():
        signal.signal(number, signal.SIG_IGN)  # also drops one that came while `interrupts.start_child` blocked it
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, interrupt_signals())
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def interrupt_signals() -> list[signal.Signals]:
    """Ctrl+C, Ctrl+Break, `kill`, and Slurm's warning of pre-emption, where each exists."""
    return [getattr(signal, name) for name in ("SIGINT", "SIGBREAK", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]


@contextlib.contextmanager
def keep_awake() -> Iterator[None]:
    """Keep Windows awake, and keep a click in the console (QuickEdit) from blocking output."""
    with contextlib.ExitStack() as undo:
        if sys.platform == "win32":
            kernel = ctypes.WinDLL("kernel32")
            kernel.SetThreadExecutionState(ctypes.c_uint(0x80000001))  # ES_CONTINUOUS | ES_SYSTEM_REQUIRED
            undo.callback(kernel.SetThreadExecutionState, ctypes.c_uint(0x80000000))
            kernel.GetStdHandle.restype = ctypes.c_void_p
            console, mode = ctypes.c_void_p(kernel.GetStdHandle(-10)), ctypes.c_uint()
            if kernel.GetConsoleMode(console, ctypes.byref(mode)):
                # With mouse input and no QuickEdit, Windows Terminal sends us the wheel and clicks that should scroll
                # and select.
                quick_edit, mouse_input, extended_flags = 0x40, 0x10, 0x80
                kernel.SetConsoleMode(console, mode.value & ~(quick_edit | mouse_input) | extended_flags)
                undo.callback(kernel.SetConsoleMode, console, mode.value | extended_flags)
        yield


def tolerate_any_text() -> None:
    """Redirected output is cp1252 on Windows: escape what it lacks instead of raising."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)


class _LossyOutput(io.FileIO):
    """Drops what it cannot write. A closed pipe is EPIPE on Linux, but EINVAL on Windows."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:
            return len(data)


def tolerate_lost_output() -> None:
    """Go on when the reader of our output has left, as `head` does, and as `tee` does on Ctrl+C.

    This is done below the streams, since multiprocessing and Python's own exit flush them too.
    """
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__") and not stream.isatty():
            buffer = io.BufferedWriter(_LossyOutput(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, stream.errors, line_buffering=True))


def command_line() -> list[str]:
    r"""The arguments as they were meant: Windows reads the end of "D:\my data\" as an escaped quote."""
    arguments = sys.argv[1:]
    if sys.platform == "win32" and any(re.match(r'[^"]*"( |$)', argument) for argument in arguments):
        kernel = ctypes.WinDLL("kernel32")
        kernel.GetCommandLineW.restype = ctypes.c_wchar_p
        words = [word.replace('"', "") for word in re.findall(r'(?:"[^"]*"?|[^\s"])+', kernel.GetCommandLineW())]
        return words[len(sys.orig_argv) - len(arguments) :]
    return arguments


class Commit(NamedTuple):
    """Bytes of Windows' committed memory."""

    limit: int  # RAM plus today's page file
    free: int  # with what a page file that Windows manages can still grow by


def commit_memory() -> Commit | None:
    if sys.platform == "win32":
        status = ctypes.create_string_buffer(struct.pack("I", 64), 64)  # MEMORYSTATUSEX
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        ram, _, limit, free = struct.unpack_from("4Q", status, 8)
        page_files = _registry(r"Session Manager\Memory Management", "PagingFiles") or []
        if any(entry.startswith("?") or entry.endswith(" 0 0") for entry in page_files):
            disk = shutil.disk_usage(os.environ.get("SYSTEMROOT", "C:\\"))
            largest = min(3 * ram, disk.total // 8)
            free += max(0, min(largest - (limit - ram), disk.free // 2))
        return Commit(limit, free)
    return None


def long_paths_enabled() -> bool:
    return not WINDOWS or bool(_registry("FileSystem", "LongPathsEnabled"))


def _registry(key: str, name: str) -> Any:
    if sys.platform == "win32":
        import winreg

        path = rf"SYSTEM\CurrentControlSet\Control\{key}"
        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path) as opened:
            return winreg.QueryValueEx(opened, name)[0]
    return None


def prepare_for_torch() -> None:
    """Defaults that torch reads as it is imported."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # number the cards as nvidia-smi does
    if WINDOWS:
        # Kernel caches overrun 260 characters from their usual place under the user's temporary folder.
        cache = os.path.join(os.path.expanduser("~"), ".dv2")
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
        os.environ.setdefault("TRITON_CACHE_DIR", cache)
    else:
        # Each large CPU tensor is freshly mapped memory, and faulting it in 4 KiB at a time is slow.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def tune_allocator_of_children() -> None:
    """For ranks that compute on the CPU, under glibc, which reads this only as a process starts.

    Freed memory is kept, since faulting it in again takes a third of a step. The caches of small blocks are off, since
    those lodge between freed tensors and keep their space from being reused.
    """
    settings = ("mmap_threshold=0x2000000", "trim_threshold=0x100000000", "tcache_count=0", "mxfast=0")
    os.environ.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{setting}" for setting in settings))


def keep_large_blocks() -> None:
    """Have glibc reuse even blocks above 32 MiB, instead of mapping them afresh. The peak rises by some tenth."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-4, 0)  # M_MMAP_MAX


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
