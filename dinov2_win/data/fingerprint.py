"""Telling whether two datasets hold the same images, wherever each lies, without reading them all."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dinov2_win.data.decoding import Source, open_file
from dinov2_win.system import waiting

_SAMPLED_IMAGES = 128
_CHUNK_BYTES = 64 << 10  # read from the start, the middle and the end of each


@dataclass(frozen=True)
class Fingerprint:
    """Runs and probes store this. The first release stored `listing` alone, so its formula must stay as it is."""

    listing: str  # covers the count, every name and a sample of the sizes
    labels: str
    contents: dict[str, str]  # a digest for each sampled image, by name

    def __str__(self) -> str:
        return f"{self.listing}, content {digest(repr((self.labels, self.contents)).encode())}"

    def altered_since(self, earlier: "Fingerprint") -> list[str]:
        """The names of the images that both have sampled, and whose content differs."""
        return [name for name, content in self.contents.items() if earlier.contents.get(name, content) != content]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def summarize_listing(names: bytearray, count: int, source_at: Callable[[int], Source]) -> str:
    summary = hashlib.sha256(names)
    for index in range(0, count, max(1, count // 16)):
        source = source_at(index)
        with contextlib.suppress(OSError):
            summary.update(b"%d," % (source.size or os.path.getsize(source.path)))
    return f"{count} images ({summary.hexdigest()[:12]})"


def sample_contents(count: int, name_at: Callable[[int], str], source_at: Callable[[int], Source]) -> dict[str, str]:
    """Digest evenly spaced images. One that cannot be opened is left out, and is reported when it is decoded."""
    contents = {}
    for index in np.linspace(0, count - 1, min(count, _SAMPLED_IMAGES)).round().astype(int).tolist():
        waiting.heartbeat()
        with contextlib.suppress(OSError):
            contents[name_at(index)] = digest(_sample_bytes(source_at(index)))
    return contents


def _sample_bytes(source: Source) -> bytes:
    if source.pixels is not None:
        return source.pixels.tobytes()
    chunks = []
    with open_file(source) as file:
        size = file.seek(0, os.SEEK_END) if source.size is None else source.size
        length = min(size, _CHUNK_BYTES)
        for start in sorted({0, (size - length) // 2, size - length}):
            file.seek(source.offset + start)
            chunks.append(file.read(length))
    return b"".join(chunks)
