"""Finding files that are the same, byte for byte. Only those of equal size are read."""

import contextlib
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.fingerprint import sample_bytes
from dinov2_win.data.source import READ_ERRORS, Source, open_image_bytes
from dinov2_win.system.progress import Ticker

MAX_FILES = 100_000  # of each dataset
MAX_SECONDS = 60


class Copy(NamedTuple):
    """One file of one of the datasets that were searched."""

    dataset: int
    position: int


class Duplicates(NamedTuple):
    """Each set of identical files, in the order of the datasets."""

    sets: list[list[Copy]]
    is_complete: bool  # false if a limit was reached


def find_duplicates(datasets: Sequence[Dataset]) -> Duplicates:
    """Compare the files within and across `datasets`."""
    deadline = time.perf_counter() + MAX_SECONDS
    ticker = Ticker("Looking for duplicates", "comparisons")

    def refine(candidates: list[Copy], key_of: Callable[[Source], Hashable]) -> list[list[Copy]]:
        alike = defaultdict(list)
        for copy in candidates:
            if time.perf_counter() > deadline:
                break
            ticker.advance()
            with contextlib.suppress(*READ_ERRORS):  # An unreadable file is reported when it is decoded.
                alike[key_of(datasets[copy.dataset].source(copy.position))].append(copy)
        return [copies for copies in alike.values() if len(copies) > 1]

    counts = [min(len(files), MAX_FILES) for files in datasets]
    all_files = [Copy(number, position) for number, count in enumerate(counts) for position in range(count)]
    sets = [all_files]
    for key_of in (_size, _digest_of_samples, _digest):  # each costs more than the one before
        sets = [copies for candidates in sets for copies in refine(candidates, key_of)]
    return Duplicates(sets, is_complete=time.perf_counter() <= deadline and max(map(len, datasets)) <= MAX_FILES)


def _size(source: Source) -> int:
    if source.pixels is not None:
        return source.pixels.size
    if source.zip_entry:
        return source.zip_entry.size
    return os.path.getsize(source.path) if source.size is None else source.size


def _digest_of_samples(source: Source) -> bytes:
    return hashlib.sha256(sample_bytes(source)).digest()


def _digest(source: Source) -> bytes:
    if source.pixels is not None:
        return source.pixels.tobytes()
    with open_image_bytes(source) as file:
        return hashlib.file_digest(file, "sha256").digest()  # type: ignore[call-overload]
