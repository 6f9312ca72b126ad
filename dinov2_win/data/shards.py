"""Images inside uncompressed tar files, read by offset. Each file is listed once, and the listing cached."""

import contextlib
import hashlib
import json
import logging
import tarfile
from array import array
from bisect import bisect_right
from pathlib import Path

from filelock import FileLock

from dinov2_win.data.dataset import Dataset
from dinov2_win.data.decoding import EXTENSIONS, Source
from dinov2_win.data.folders import extension, is_junk
from dinov2_win.errors import UserError
from dinov2_win.system import files, waiting

log = logging.getLogger(__name__)

Listing = list[tuple[str, int, int, str | None]]  # name, offset, size, class


class TarShards(Dataset):
    def __init__(self, root: Path, shards: list[str], class_per_shard: bool = False) -> None:
        """A class is the shard's name, or else a `.cls` member's text (WebDataset), or else the member's folder."""
        super().__init__(str(root))
        self.root, self._shards = root, sorted(shards)
        self._starts: list[int] = []
        self._offsets, self._sizes = array("q"), array("q")
        for shard in self._shards:
            self._starts.append(len(self))
            for name, offset, size, class_name in _cached_listing(root / shard):
                self.add([name], Path(shard).stem if class_per_shard else class_name)
                self._offsets.append(offset)
                self._sizes.append(size)

    def name(self, index: int) -> str:
        return f"{self._shard(index)}/{super().name(index)}"

    def source(self, index: int) -> Source:
        path = str(self.root / self._shard(index))
        name = f"{super().name(index)} in {path}"
        return Source(name, path, self._offsets[index], self._sizes[index], container=path)

    def _shard(self, index: int) -> str:
        return self._shards[bisect_right(self._starts, index) - 1]


def _cached_listing(path: Path) -> Listing:
    waiting.heartbeat()
    status = path.stat()
    key = hashlib.sha256(repr((1, str(path), status.st_size, status.st_mtime_ns)).encode()).hexdigest()[:32]
    cache = files.cache_folder() / "shards" / key
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ValueError):  # without a usable cache, listing again is merely slower
            cache.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(cache.with_suffix(".lock")))  # so that ranks share the work
            return json.loads(cache.read_bytes())
        listing = _list(path, status.st_size)
        with contextlib.suppress(UserError):
            files.write_atomically(cache, json.dumps(listing))
        return listing


def _list(path: Path, length: int) -> Listing:
    images: list[tuple[str, int, int]] = []
    labels: dict[str, str] = {}
    try:
        with tarfile.open(path, "r:", encoding="utf-8") as archive:
            for member in archive:
                waiting.heartbeat()
                name = member.name.removeprefix("./")
                if not member.isfile() or any(map(is_junk, name.split("/"))):
                    continue
                if extension(name) in EXTENSIONS:
                    images.append((name, member.offset_data, min(member.size, length - member.offset_data)))
                elif extension(name) == "cls" and (text := archive.extractfile(member)):
                    labels[_sample_key(name)] = text.read(256).decode("utf-8-sig", errors="replace").strip()
    except (tarfile.TarError, OSError) as error:
        if not images:
            raise UserError(f"Cannot read {path} as an uncompressed tar file: {error}.") from error
        log.warning("%s is cut short. Using its first %d images.", path, len(images))
    return [
        (name, offset, size, labels.get(_sample_key(name)) or name.rpartition("/")[0].rpartition("/")[2] or None)
        for name, offset, size in images
    ]


def _sample_key(name: str) -> str:
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"
