"""What only the files' content can tell: which are identical, their frames, and their patients.

A scan is complete, however long it takes, since a split must not depend on the disk's speed. Its results are kept by
each file's size and times, so it is made once.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import json
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.images.formats import read_scan_facts
from dinov2_win.data.images.image_ref import READ_ERRORS, ImageRef, file_key, open_image_bytes
from dinov2_win.data.images.raw_image import ScanFacts
from dinov2_win.errors import UserError
from dinov2_win.system import files as file_system
from dinov2_win.system.progress import Ticker

_VERSION = 1
_SAMPLED_BYTES = 8192  # from the start of a file, and from its middle
_FILES_IN_A_TASK = 256
_READERS = 8  # threads, which hide the wait for a network drive or a virus scanner


def size_of(ref: ImageRef) -> int:
    """Return the size of an image's file, or of its part of an archive. That of a file that is gone is -1."""
    if ref.pixels is not None:
        return ref.pixels.size
    try:
        status = os.stat(ref.path)
    except OSError:
        return -1
    size = ref.zip_entry.size if ref.zip_entry else ref.size
    return status.st_size if size is None else size


def sizes(files: Dataset, rows: np.ndarray) -> np.ndarray:
    """Return the size of each of these files."""
    ticker = Ticker("Measuring", "files", len(rows))
    return np.fromiter(map(size_of, _refs(files, rows, ticker)), np.int64, len(rows))


def sample_digests(files: Dataset, rows: np.ndarray) -> list[str]:
    """Return a hash of each file's size and of a few KiB of it. A file that cannot be read gets an empty text."""
    return _scan("samples", "Reading", files, rows, _digest_of_samples, _READERS)


def copies(files: Dataset, rows: np.ndarray) -> np.ndarray:
    """Return for each of `rows` a text that identical files share, which is empty if it has no copy."""
    own_sizes = sizes(files, rows)
    digests = np.full(len(rows), "", object)
    is_suspect = _repeats(own_sizes)
    digests[is_suspect] = sample_digests(files, rows[is_suspect])
    is_suspect = _repeats(digests) & (digests != "") & (own_sizes > 2 * _SAMPLED_BYTES)
    digests[is_suspect] = _scan("digests", "Comparing", files, rows[is_suspect], _whole_digest, _READERS)
    return np.where(_repeats(digests), digests, "")


def frames(files: Dataset, rows: np.ndarray, channels: int) -> list[ScanFacts]:
    """Return what each file's header says of its frames. One that cannot be read counts as a single image."""
    found = _scan(f"frames {channels}", "Counting the frames of", files, rows, functools.partial(_frames, channels), 1)
    parse = functools.cache(lambda text: ScanFacts(*json.loads(text)) if text else ScanFacts())
    return list(map(parse, found))


def short_hash(content: bytes) -> int:
    """Return a hash of 64 bits."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def _scan(
    kind: str, activity: str, files: Dataset, rows: np.ndarray, read: Callable[[ImageRef], str], threads: int
) -> list[str]:
    if not len(rows):
        return []
    cache = _Cache(kind, files.location(int(rows[0])))
    ticker = Ticker(f"{activity} {files.description}", "files", len(rows))

    def look_up(ref: ImageRef) -> tuple[int, str]:
        key = short_hash(repr((ref.name, file_key(ref))).encode())
        with contextlib.suppress(*READ_ERRORS):  # An unreadable file is reported when it is decoded.
            return key, cache.values.get(key) or read(ref)
        return key, ""

    def run_task(task_rows: np.ndarray) -> list[tuple[int, str]]:
        return [look_up(files.ref(row)) for row in task_rows.tolist()]

    tasks = np.array_split(rows, -(-len(rows) // _FILES_IN_A_TASK))
    found: list[tuple[int, str]] = []
    pool = ThreadPoolExecutor(threads)
    try:
        for results in pool.map(run_task, tasks) if threads > 1 else map(run_task, tasks):
            found += results
            ticker.advance(len(results))
    finally:
        pool.shutdown(cancel_futures=True)
        if files.ref(int(rows[0])).pixels is None:  # The bundled images are in memory already.
            cache.add(found)
    return [value for _, value in found]


class _Cache:
    """The results for the dataset that begins with one file, by a hash of each file's place and stamp."""

    def __init__(self, kind: str, first_location: str) -> None:
        name = short_hash(repr((_VERSION, kind, os.path.dirname(first_location))).encode())
        self._path = file_system.cache_folder() / "scans" / f"{name:016x}.npz"
        self.values: dict[int, str] = {}
        with (
            contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
            np.load(self._path) as saved,
        ):
            self.values = dict(zip(saved["keys"].tolist(), saved["values"].astype(str).tolist(), strict=True))

    def add(self, found: Sequence[tuple[int, str]]) -> None:
        """Keep what is new, and the latest of what was there. A cache that fails only costs time."""
        new = {key: value for key, value in found if value}
        if new.keys() <= self.values.keys():
            return
        kept = new | dict(itertools.islice(self.values.items(), max(2 * len(new), 100_000)))
        content = io.BytesIO()
        np.savez(content, keys=np.array(list(kept), np.uint64), values=np.array(list(kept.values()), bytes))
        with contextlib.suppress(OSError, UserError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file_system.write_atomically(self._path, content.getvalue())


def _refs(files: Dataset, rows: np.ndarray, ticker: Ticker) -> Iterator[ImageRef]:
    for row in rows.tolist():
        ticker.advance()
        yield files.ref(row)


def _repeats(values: np.ndarray) -> np.ndarray:
    _, positions, counts = np.unique(values.astype(str) if values.dtype == object else values, False, True, True)
    return counts[positions] > 1


def _frames(channels: int, ref: ImageRef) -> str:
    return json.dumps(read_scan_facts(ref, channels))


def _digest_of_samples(ref: ImageRef) -> str:
    if ref.pixels is not None:
        return _whole_digest(ref)
    with open_image_bytes(ref) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        start = file.read(_SAMPLED_BYTES)
        file.seek(max((size - _SAMPLED_BYTES) // 2, _SAMPLED_BYTES))
        return f"{short_hash(b'%d %b%b' % (size, start, file.read(_SAMPLED_BYTES))):016x}"


def _whole_digest(ref: ImageRef) -> str:
    if ref.pixels is not None:
        return f"{short_hash(ref.pixels.tobytes()):016x}"
    with open_image_bytes(ref) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]  # type: ignore[call-overload]
