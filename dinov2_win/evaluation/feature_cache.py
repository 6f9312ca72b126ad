"""The features that one model has computed of single images, kept on disk for later commands.

They are too small for a file each, so each model has a database. Like the cache of pixels, it may fail or be deleted.
"""

import contextlib
import dataclasses
import hashlib
import os
import sqlite3
import struct
import time
import zlib
from collections.abc import Iterable, Iterator

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.storage.backbone import BackboneWeights
from dinov2_win.system import disk_cache, files

_VERSION = 1  # It must rise whenever a model computes something else.
_SHARE_OF_THE_LIMIT = 0.25
_HEADER = struct.Struct("<qI")  # the digest of the image's pixels, and a checksum
_LOCK_SECONDS = 2

Keys = Iterable[str | None]  # the `content_key` of each image


class FeatureCache:
    """The features of a backbone under its preprocessing, computed as the repr of `recipe` says."""

    def __init__(self, backbone: BackboneWeights, recipe: object, settings: Data) -> None:
        view = dataclasses.astuple(backbone.preprocessing)
        identity = repr((_VERSION, backbone.digest(), backbone.arch, view, settings.max_pixels, recipe))
        self._folder = files.full_path(files.cache_folder() / "features")
        self._path = self._folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.sqlite"
        self._limit = int(_SHARE_OF_THE_LIMIT * settings.cache_gb * 1e9)

    def fill(self, keys: Keys, values: np.ndarray, digests: np.ndarray) -> None:
        """Write what is known of each image into its row of `values` and of `digests`."""
        with self._tolerating_failure():
            os.utime(self._path)
            with self._connection() as connection:
                used = []
                for row, key in enumerate(keys):
                    found = connection.execute("SELECT content FROM features WHERE key = ?", (key,)).fetchone()
                    if found and (unpacked := _unpack(key, found[0])):
                        values[row], digests[row] = unpacked
                        used.append((time.time(), key))
                connection.executemany("UPDATE uses SET time = ? WHERE key = ?", used)

    def store(self, keys: Keys, values: np.ndarray, digests: np.ndarray) -> None:
        """Keep these rows if there is room, except those of corrupt images, and those that nothing has written."""
        is_sound = (digests != 0) & values.any(1)
        rows = [(key, _pack(key, values[row], digests[row])) for row, key in enumerate(keys) if key and is_sound[row]]
        with self._tolerating_failure():
            disk_cache.make_private_folder(self._folder)
            needed = 2 * values.nbytes  # with the database's own overhead
            allowed = disk_cache.allowed_bytes(self._folder, self._limit) - needed
            may_grow = disk_cache.make_room(disk_cache.entries_in([self._folder]), allowed)
            if rows and (may_grow or self._path.exists()):
                with self._connection() as connection:
                    kept = rows if may_grow else rows[: _drop_oldest(connection, len(rows))]
                    connection.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", kept)
                    uses = [(key, time.time()) for key, _ in kept]
                    connection.executemany("INSERT OR REPLACE INTO uses VALUES (?, ?)", uses)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Open the database for one transaction, since Windows cannot delete a file that is open."""
        with contextlib.closing(sqlite3.connect(self._path, _LOCK_SECONDS)) as connection, connection:
            connection.execute("PRAGMA synchronous = OFF")  # The checksums cover a power cut.
            connection.execute("CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, content BLOB)")
            connection.execute("CREATE TABLE IF NOT EXISTS uses (key TEXT PRIMARY KEY, time REAL)")
            yield connection

    @contextlib.contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError):  # It is gone, locked or full.
            pass
        except sqlite3.DatabaseError:  # It is damaged, and starts anew.
            with contextlib.suppress(OSError):
                self._path.unlink()


def _drop_oldest(connection: sqlite3.Connection, count: int) -> int:
    """Delete up to `count` rows that this process has not used, and return how many. New rows take their space."""
    query = "SELECT key FROM uses WHERE time < ? ORDER BY time LIMIT ?"
    keys = connection.execute(query, (disk_cache.STARTED, count)).fetchall()
    connection.executemany("DELETE FROM features WHERE key = ?", keys)
    connection.executemany("DELETE FROM uses WHERE key = ?", keys)
    return len(keys)


def _pack(key: str | None, values: np.ndarray, digest: int) -> bytes:
    content = values.tobytes()
    return _HEADER.pack(digest, zlib.crc32(content, zlib.crc32(f"{key} {digest}".encode()))) + content


def _unpack(key: str | None, stored: object) -> tuple[np.ndarray, int] | None:
    if not isinstance(stored, bytes) or len(stored) < _HEADER.size or len(stored) % 4:
        return None
    digest, _ = _HEADER.unpack_from(stored)
    values = np.frombuffer(stored, np.float32, offset=_HEADER.size)
    return (values, digest) if stored == _pack(key, values, digest) else None
