"""Keeping the results of slow scans of single files. A cache that fails only costs time."""

import contextlib
import hashlib
import json
from collections.abc import Callable
from typing import Any

from filelock import FileLock, Timeout

from dinov2_win.data.images.image_ref import ImageRef, file_key
from dinov2_win.errors import UserError
from dinov2_win.system import files, waiting

_VERSION = 3


def cached_scan(kind: str, path: str, details: object, scan: Callable[[], Any]) -> Any:
    """Return `scan()` as JSON gives it back. It runs again only if the file at `path` or the `details` change."""
    waiting.heartbeat()
    file = ImageRef(path, path)
    key = file_key(file)
    identity = repr((_VERSION, key, details))
    cache_file = files.cache_folder() / kind / hashlib.sha256(identity.encode()).hexdigest()[:32]

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ValueError):
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            # The lock is held while scanning too, so that one rank does the work and the others read its result.
            lock = FileLock(cache_file.with_suffix(".lock"))
            _acquire(lock)
            stack.callback(lock.release)
            return json.loads(cache_file.read_bytes())
        content = json.dumps(scan())
        if key and file_key(file) == key:  # The file may have been away, or replaced meanwhile.
            with contextlib.suppress(UserError):
                files.write_atomically(cache_file, content)
        return json.loads(content)


def _acquire(lock: FileLock) -> None:
    while not lock.is_locked:
        waiting.heartbeat()
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=1)
