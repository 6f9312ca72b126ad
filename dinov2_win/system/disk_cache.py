"""A folder of costly results that all processes share. If it fails, fills up or is deleted, only time is lost.

Each entry is a file with a checksum, which appears whole or not at all. There is no index that a kill could spoil.
"""

import contextlib
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dinov2_win.system import files

_SHARDS = 256  # Each subfolder has its share of the limit, so that a write need not list the others.
_SHARDED_FROM_BYTES = 1 << 30
_LEFT_FREE_BYTES = 2 << 30
_CHECKSUM_BYTES = 4
_SECONDS_BETWEEN_TRIES = 60  # of a part that is full

STARTED = time.time()
_full_until: dict[tuple[Path, int], float] = {}


class Entry(NamedTuple):
    """A file of a cache. Its time of modification is that of its last use."""

    used: float
    size: int
    path: str


@dataclass(frozen=True)
class DiskCache:
    """Keeps at most `limit` bytes, under keys that are hashes in hexadecimal."""

    folder: Path
    limit: int

    def get(self, key: str) -> memoryview | None:
        """Return what was stored, if it is still there and whole."""
        path = self._path(key)
        try:
            content = memoryview(path.read_bytes())
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        payload = content[:-_CHECKSUM_BYTES]
        return payload if payload and content[-_CHECKSUM_BYTES:] == _checksum(payload) else None

    def put(self, key: str, payload: bytes | memoryview) -> None:
        """Store `payload`, if there is room."""
        path = self._path(key)
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
        try:
            make_private_folder(self.folder)
            path.parent.mkdir(exist_ok=True)
            if self._make_room_beside(path, len(payload) + _CHECKSUM_BYTES):
                with partial.open("wb") as file:
                    file.writelines([payload, _checksum(payload)])
                partial.replace(path)
        except OSError:
            with contextlib.suppress(OSError):
                partial.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / key[:2] / key[2:]

    def _make_room_beside(self, path: Path, size: int) -> bool:
        is_sharded = self.limit >= _SHARDED_FROM_BYTES
        part = (path.parent if is_sharded else self.folder, self.limit)
        if time.monotonic() < _full_until.get(part, 0):
            return False
        shards = [path.parent] if is_sharded else self.folder.iterdir()
        allowed = allowed_bytes(self.folder, self.limit) // (_SHARDS if is_sharded else 1)
        fits = size <= allowed
        has_shrunk = make_room(entries_in(shards), allowed - size if fits else allowed)  # The drive may have filled.
        if not has_shrunk:
            _full_until[part] = time.monotonic() + _SECONDS_BETWEEN_TRIES
        return fits and has_shrunk


def cache_named(name: str, gigabytes: float) -> DiskCache | None:
    """Return one of the user's caches, or None if it may take no space."""
    return DiskCache(files.full_path(files.cache_folder() / name), int(gigabytes * 1e9)) if gigabytes else None


def make_private_folder(folder: Path) -> None:
    """Make a folder that other users cannot read, since what it holds comes from images that they may not see."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


def allowed_bytes(folder: Path, limit: int) -> int:
    """Return the size that a cache may have. It stays smaller than the free space, which checkpoints may need."""
    return min(limit, shutil.disk_usage(folder).free - _LEFT_FREE_BYTES)


def entries_in(folders: Iterable[Path]) -> Iterator[Entry]:
    """Yield the files in `folders`, which other processes may be changing."""
    for folder in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as found:
            for entry in found:
                with contextlib.suppress(OSError):
                    status = entry.stat()
                    yield Entry(status.st_mtime, status.st_size, entry.path)


def make_room(entries: Iterable[Entry], allowed: int) -> bool:
    """Delete the entries that were used longest ago, until the rest take `allowed` bytes. Return whether they do.

    What has been used since this process began stays. Each pass over a dataset larger than the cache would otherwise
    write all of it again, and find nothing.
    """
    oldest_first = sorted(entries)
    total = sum(entry.size for entry in oldest_first)
    for entry in oldest_first:
        if total <= allowed or entry.used >= STARTED:
            break
        with contextlib.suppress(OSError):
            os.remove(entry.path)
            total -= entry.size
    return total <= allowed


def _checksum(payload: bytes | memoryview) -> bytes:
    return zlib.crc32(payload).to_bytes(_CHECKSUM_BYTES)
