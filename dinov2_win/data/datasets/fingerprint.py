"""Telling whether two datasets hold the same images, wherever each lies, without reading them all."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dinov2_win.data.images.image_ref import READ_ERRORS, ImageRef, open_image_bytes
from dinov2_win.system import waiting

_SAMPLED_IMAGES = 128
_SAMPLED_SIZES = 16
_CHUNK_BYTES = 64 * 1024


@dataclass(frozen=True)
class Fingerprint:
    """A summary of a dataset. Runs and probes store it, so its formulas must stay as they are."""

    listing: str  # Covers the number of images, every name and a sample of the file sizes.
    labels: str  # Covers the classes and each image's label.
    contents: dict[str, str]  # A digest of each sampled image, by name.

    def __str__(self) -> str:
        content = repr((self.labels, self.contents)).encode()
        return f"{self.listing}, content {digest(content)}"

    def altered_since(self, earlier: "Fingerprint") -> list[str]:
        """Return the names of the images that both have sampled, and whose content differs."""
        in_both = [name for name in self.contents if name in earlier.contents]
        return [name for name in in_both if self.contents[name] != earlier.contents[name]]


def digest(data: bytes) -> str:
    """Return a short hash."""
    return hashlib.sha256(data).hexdigest()[:12]


def summarize_listing(names: bytes | bytearray, count: int, ref_at: Callable[[int], ImageRef]) -> str:
    """Return the number of images, with a hash of their names and of some evenly spaced file sizes."""
    summary = hashlib.sha256(names)
    stride = max(1, count // _SAMPLED_SIZES)
    for index in range(0, count, stride):
        ref = ref_at(index)
        with contextlib.suppress(OSError):
            size = ref.size or os.path.getsize(ref.path)
            summary.update(f"{size},".encode())
    return f"{count} images ({summary.hexdigest()[:12]})"


def sample_contents(count: int, name_at: Callable[[int], str], ref_at: Callable[[int], ImageRef]) -> dict[str, str]:
    """Digest evenly spaced images. One that cannot be opened is left out, and is reported when it is decoded."""
    contents = {}
    digests: dict[object, str] = {}
    positions = np.linspace(0, count - 1, min(count, _SAMPLED_IMAGES))
    for index in positions.round().astype(int).tolist():
        waiting.heartbeat()
        ref = ref_at(index)
        file = (ref.path, ref.offset) if ref.path else index
        if file not in digests:  # Many tiles may share one.
            with contextlib.suppress(*READ_ERRORS):
                digests[file] = digest(sample_bytes(ref))
        if file in digests:
            contents[name_at(index)] = digests[file]
    return contents


def sample_bytes(ref: ImageRef) -> bytes:
    """Return a chunk from the start, the middle and the end of an image's file."""
    if ref.pixels is not None:
        return ref.pixels.tobytes()
    chunks = []
    with open_image_bytes(ref) as file:
        size = file.seek(0, os.SEEK_END)
        length = min(size, _CHUNK_BYTES)
        for start in sorted({0, (size - length) // 2, size - length}):
            file.seek(start)
            chunks.append(file.read(length))
    return b"".join(chunks)
