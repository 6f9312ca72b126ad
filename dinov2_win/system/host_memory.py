"""The computer's own memory: how much is free, how much Windows will commit, and how glibc reuses it."""

import ctypes
import os
import shutil
import struct
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from dinov2_win.system.windows import system_setting

# MEMORYSTATUSEX: its length, the load, then total and available bytes of RAM and of commit memory, and three more.
_MEMORY_STATUS = struct.Struct("II4Q24x")
_M_MMAP_MAX = -4  # glibc's option for how many blocks it may map separately


class Commit(NamedTuple):
    """Bytes of Windows' committed memory."""

    limit: int  # RAM plus today's page file
    free: int  # with what a page file that Windows manages can still grow by


def free_ram() -> int:
    """Return the bytes of RAM that are free, within a container's limit."""
    free = psutil.virtual_memory().available
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else "max"
    return min(free, int(limit)) if limit.isdigit() else free


def commit_memory() -> Commit | None:
    """Return Windows' commit memory, which every allocation counts against. Other systems have none."""
    if sys.platform == "win32":
        status = ctypes.create_string_buffer(struct.pack("I", _MEMORY_STATUS.size), _MEMORY_STATUS.size)
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        _, _, ram, _, limit, free = _MEMORY_STATUS.unpack(status)
        return Commit(limit=limit, free=free + _page_file_growth(ram, page_file_bytes=limit - ram))
    return None


def _page_file_growth(ram: int, page_file_bytes: int) -> int:
    """Return by how many bytes Windows may still enlarge the page file, if it manages that file's size."""
    page_files = system_setting(r"Session Manager\Memory Management", "PagingFiles") or []
    is_managed = any(entry.startswith("?") or entry.endswith(" 0 0") for entry in page_files)
    if not is_managed:
        return 0
    disk = shutil.disk_usage(os.environ.get("SYSTEMROOT", "C:\\"))
    largest = min(3 * ram, disk.total // 8)  # Windows' own limits
    return max(0, min(largest - page_file_bytes, disk.free // 2))


def tune_allocator_of_children() -> None:
    """Tune glibc's allocator for ranks that compute on the CPU. It reads these settings only as a process starts.

    Freed memory is kept, since faulting it in again takes a third of a step. The caches of small blocks are off, since
    those lodge between freed tensors and keep their space from being reused.
    """
    settings = ("mmap_threshold=0x2000000", "trim_threshold=0x100000000", "tcache_count=0", "mxfast=0")
    os.environ.setdefault("GLIBC_TUNABLES", ":".join(f"glibc.malloc.{setting}" for setting in settings))


def keep_large_blocks() -> None:
    """Have glibc reuse even blocks above 32 MiB, instead of mapping them afresh. The peak rises by about a tenth."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "mallopt"):
            libc.mallopt(_M_MMAP_MAX, 0)
