"""Memory shared between the processes of one machine.

It has no name in any file system, so it vanishes with its last user however that ends, and the size of /dev/shm
(64 MB in Docker) does not limit it.
"""

import ctypes
import mmap
import os
import sys
import uuid
import weakref

import numpy as np
import psutil

_MFD_CLOEXEC = 1  # Programs that this process starts do not inherit the descriptor.


class Segment:
    """Shared memory, as the array `bytes`. Other processes attach by `address`, while its creator holds it."""

    def __init__(self, size: int, address: str | None = None) -> None:
        """Create `size` zeroed bytes, or attach to the `address` of another process's segment."""
        if address is None and size > psutil.virtual_memory().available:
            raise OSError(f"not enough free memory for {size >> 20} MiB of shared memory")
        if sys.platform == "win32":
            self.address = address or f"dinov2_win-{uuid.uuid4().hex}"
            mapping = mmap.mmap(-1, size, tagname=self.address)
        elif sys.platform == "linux":
            descriptor = os.open(address, os.O_RDWR) if address else _create_memory_file()
            weakref.finalize(self, os.close, descriptor)
            if address is None:
                os.posix_fallocate(descriptor, 0, size)  # fail here, not with SIGBUS on first touch
            self.address = address or f"/proc/{os.getpid()}/fd/{descriptor}"
            mapping = mmap.mmap(descriptor, size)
        else:
            raise OSError("shared memory needs Windows or Linux; set train.num_workers=0")
        self.bytes = np.frombuffer(mapping, np.uint8)


def _create_memory_file() -> int:
    """Call the C library's `memfd_create`. conda builds Python for older systems, so its `os` lacks that function."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"dinov2_win", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"cannot create shared memory: {os.strerror(ctypes.get_errno())}")
    return descriptor
