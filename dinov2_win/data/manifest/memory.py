"""What a run remembers of its files: which it chose, for a resume, and which its weights have seen, for any score."""

import io
import json
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.listing import reasons
from dinov2_win.data.manifest import scan
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import Manifest, Role
from dinov2_win.errors import check_format_version
from dinov2_win.system import files

MEMORY_FILE = ".images.npz"
VERSION = 1

# Reading more files would hold up the start. They are known by their paths, and only a sample by its content.
_MOST_FILES_READ = 50_000
_SAMPLED_FILES = 2000


class Choice(NamedTuple):
    """What a run has made of each image file of `--data`, by name."""

    trained: Sequence[str]  # in the order in which it draws from them
    held_out: Sequence[str]
    passed_over: Sequence[str]

    @classmethod
    def of(cls, manifest: Manifest, trained_rows: np.ndarray) -> "Choice":
        """Return the choice that `manifest` holds."""
        is_held_out = (manifest.roles == Role.DATA) & (manifest.splits == Split.VAL)
        is_passed_over = (manifest.roles == Role.DATA) & ~is_held_out & ~manifest.is_learned
        is_passed_over &= manifest.left_out != reasons.FILTERED  # Other filters may let these in.
        parts = (trained_rows, np.flatnonzero(is_held_out), np.flatnonzero(is_passed_over))
        names = np.fromiter(manifest.files.names(), object)
        return cls(*(names[rows].tolist() for rows in parts))


@dataclass(frozen=True)
class RunMemory:
    """The content of a run's `MEMORY_FILE`."""

    run_id: str
    choice: Choice
    seen: np.ndarray  # the `keys_of` all files that the run, or any run that it continues, has trained on

    def write(self, folder: Path) -> None:
        """Keep this in a file of its own, since there may be too many names for every checkpoint to repeat."""
        text = json.dumps({"version": VERSION, "run_id": self.run_id, "choice": self.choice})
        content = io.BytesIO()
        np.savez(content, text=np.frombuffer(zlib.compress(text.encode(), level=1), np.uint8), seen=self.seen)
        files.write_atomically(folder / MEMORY_FILE, content.getvalue())

    @classmethod
    def read(cls, folder: Path, run_id: str | None) -> "RunMemory | None":
        """Return the memory of the run `run_id`, if `folder` has it whole."""
        try:
            with np.load(folder / MEMORY_FILE) as saved:
                content = json.loads(zlib.decompress(saved["text"].tobytes()))
                seen = saved["seen"]
        except (OSError, ValueError, KeyError, EOFError, zlib.error, zipfile.BadZipFile):
            return None
        check_format_version(folder / MEMORY_FILE, content["version"], VERSION)
        is_of_the_run = run_id in (None, content["run_id"])
        return cls(content["run_id"], Choice(*content["choice"]), seen) if is_of_the_run else None


def keys_of(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Return numbers by which these files are known again, also after they have been moved."""
    if len(rows) <= _MOST_FILES_READ:
        return _keys_by_content(dataset, rows)
    sample = rows[:: len(rows) // _SAMPLED_FILES]
    return np.concatenate([_keys_by_content(dataset, sample), _keys_by_name(dataset, rows)])


def were_seen(dataset: Dataset, rows: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return whether each of these files is among those whose keys are `seen`."""
    is_seen = np.zeros(len(rows), bool)
    for parity, make_keys in enumerate((_keys_by_content, _keys_by_name)):
        if (seen % 2 == parity).any():
            keys = make_keys(dataset, rows)
            is_seen |= np.isin(keys, seen) & (keys != 0)
    return is_seen


def _keys_by_content(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """These keys are even, and 0 for a file that cannot be read."""
    return np.array([int(digest or "0", 16) & ~1 for digest in scan.sample_digests(dataset, rows)], np.uint64)


def _keys_by_name(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """These keys are odd. They cover a file's name and two folders above it, such as `train/cat/1.jpg`."""
    endings = ("/".join(path.rsplit("/", 3)[-3:]) for path in dataset.take(rows).plain_locations())
    hashes = (scan.short_hash(ending.encode(errors="surrogatepass")) for ending in endings)
    return np.fromiter(hashes, np.uint64, len(rows)) | np.uint64(1)
