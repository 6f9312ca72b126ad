"""Keeping the pixels of images that are costly to decode. What comes from the cache is what decoding would give."""

import hashlib
import os
import struct
import time
from collections.abc import Callable, Sequence

import numpy as np
import PIL

from dinov2_win.config.schema import Data
from dinov2_win.data.images.image_ref import ImageRef, Recent, stamp_of
from dinov2_win.system.disk_cache import DiskCache, cache_named

_VERSION = 1  # It must rise whenever decoding changes.
_SHAPE = struct.Struct("<3I")
# Decoding is costly if it takes several times as long as reading its result from a slow disk would.
_COSTLY_SECONDS = 4e-3
_COSTLY_SECONDS_PER_BYTE = 5e-9
_SETTLED_SECONDS = 2  # Some drives note a file's time so coarsely that a change within it could go unnoticed.


def pixel_cache(settings: Data) -> DiskCache | None:
    """Return the cache of pixels, if the `settings` allow one."""
    return cache_named("pixels", settings.cache_gb)


def cached_pixels(
    cache: DiskCache | None, refs: Sequence[ImageRef], recipe: object, make: Callable[[], np.ndarray]
) -> np.ndarray:
    """Return the uint8 [H, W, C] that `make` makes of the files of `refs`. The `recipe`'s repr must say how."""
    key = content_key(refs, recipe) if cache and refs[0].pixels is None else None
    if cache is None or key is None:
        return make()
    if stored := cache.get(key):
        return np.frombuffer(stored, np.uint8, offset=_SHAPE.size).reshape(_SHAPE.unpack_from(stored))

    started = _seconds_of_work()
    pixels = make()
    is_costly = _seconds_of_work() - started > _COSTLY_SECONDS + _COSTLY_SECONDS_PER_BYTE * pixels.nbytes
    if is_costly and content_key(refs, recipe) == key:  # A file may have been replaced meanwhile.
        cache.put(key, _SHAPE.pack(*pixels.shape) + pixels.tobytes())
    return pixels


def _seconds_of_work() -> float:
    """Return a clock that also counts what was spared: each tile of a PNG would, alone, cost the whole decoding."""
    return time.perf_counter() + Recent.seconds_saved


def content_key(refs: Sequence[ImageRef], recipe: object = None) -> str | None:
    """Return a hash that changes with the images and the `recipe`.

    There is none if a file is gone, or has only just changed.
    """
    now = time.time()
    digest = hashlib.sha256(repr((_VERSION, PIL.__version__, recipe)).encode())
    for ref in refs:
        digest.update(repr(tuple(ref._replace(name="", container="", pixels=None))).encode())
        if ref.pixels is not None:
            digest.update(repr((ref.pixels.shape, ref.pixels.dtype)).encode() + ref.pixels.tobytes())
        elif ref.path:
            try:
                status = os.stat(ref.path)
            except OSError:
                return None
            if abs(now - status.st_mtime) < _SETTLED_SECONDS:
                return None
            digest.update(repr(stamp_of(status)).encode())
    return digest.hexdigest()[:32]
