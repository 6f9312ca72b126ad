"""Images inside uncompressed tar files, read by offset. Each file is listed once, and its listing is cached."""

import contextlib
import hashlib
import json
import logging
import tarfile
from array import array
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from dinov2_win.data.dataset import Dataset
from dinov2_win.data.folders import extension, is_junk
from dinov2_win.data.formats import EXTENSIONS
from dinov2_win.data.source import Source
from dinov2_win.errors import UserError
from dinov2_win.system import files, waiting

log = logging.getLogger(__name__)

_CACHE_VERSION = 1
_MAX_LABEL_BYTES = 256


class Member(NamedTuple):
    """One image in a tar file. The cache stores these fields in this order."""

    name: str
    offset: int
    size: int
    class_name: str | None


class TarShards(Dataset):
    """The images in some tar files, which are called shards.

    With `class_per_shard`, an image's class is its shard's name, as in ImageNet-22k. Otherwise it is the text of the
    `.cls` member beside it, as in WebDataset, or else the name of its folder.
    """

    def __init__(self, root: Path, shards: list[str], class_per_shard: bool = False) -> None:
        super().__init__(str(root))
        self.root = root
        self._shards = sorted(shards)
        self._first_index_of_shard: list[int] = []
        self._offsets = array("q")
        self._sizes = array("q")
        for shard in self._shards:
            self._first_index_of_shard.append(len(self))
            for member in _cached_members(root / shard):
                class_name = Path(shard).stem if class_per_shard else member.class_name
                self.add([member.name], class_name)
                self._offsets.append(member.offset)
                self._sizes.append(member.size)

    def name(self, index: int) -> str:
        """Return an image's name as if its shard were a folder."""
        return f"{self._shard_of(index)}/{super().name(index)}"

    def source(self, index: int) -> Source:
        """Return where in its shard an image lies."""
        path = str(self.root / self._shard_of(index))
        name = f"{super().name(index)} in {path}"
        return Source(name, path, offset=self._offsets[index], size=self._sizes[index], container=path)

    def _shard_of(self, index: int) -> str:
        return self._shards[bisect_right(self._first_index_of_shard, index) - 1]


def _cached_members(path: Path) -> list[Member]:
    """Return a shard's images from the cache, or else list and cache them. A cache that fails only costs time."""
    waiting.heartbeat()
    status = path.stat()
    identity = repr((_CACHE_VERSION, str(path), status.st_size, status.st_mtime_ns))
    cache_file = files.cache_folder() / "shards" / hashlib.sha256(identity.encode()).hexdigest()[:32]

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, ValueError):
            cache_file.parent.mkdir(parents=True, exist_ok=True)
            # The lock is held while listing too, so that one rank does the work and the others read its result.
            stack.enter_context(FileLock(cache_file.with_suffix(".lock")))
            return [Member._make(row) for row in json.loads(cache_file.read_bytes())]
        members = _list_members(path, status.st_size)
        with contextlib.suppress(UserError):
            files.write_atomically(cache_file, json.dumps(members))
        return members


def _list_members(path: Path, file_size: int) -> list[Member]:
    """Return the images in a tar file. Of a file that is cut short, return those before the cut."""
    images: list[Member] = []
    label_of_sample: dict[str, str] = {}
    try:
        with tarfile.open(path, "r:", encoding="utf-8") as archive:
            for entry in archive:
                waiting.heartbeat()
                name = entry.name.removeprefix("./")
                if not entry.isfile() or any(is_junk(part) for part in name.split("/")):
                    continue
                if extension(name) in EXTENSIONS:
                    size = min(entry.size, file_size - entry.offset_data)
                    images.append(Member(name, entry.offset_data, size, class_name=_parent_folder(name)))
                elif extension(name) == "cls":
                    label_of_sample[_sample_key(name)] = _read_label(archive, entry)
    except (tarfile.TarError, OSError) as error:
        if not images:
            raise UserError(f"Cannot read {path} as an uncompressed tar file: {error}.") from error
        log.warning("%s is cut short. Using its first %d images.", path, len(images))

    members = []
    for image in images:
        label = label_of_sample.get(_sample_key(image.name))
        members.append(image._replace(class_name=label) if label else image)
    return members


def _read_label(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> str:
    file = archive.extractfile(entry)
    assert file is not None, "The entry is a regular file."
    return file.read(_MAX_LABEL_BYTES).decode("utf-8-sig", errors="replace").strip()


def _parent_folder(name: str) -> str | None:
    """Return `b` for `a/b/c.jpg`, and None for `c.jpg`."""
    folder = name.rpartition("/")[0]
    return folder.rpartition("/")[2] or None


def _sample_key(name: str) -> str:
    """Return what the members of one WebDataset sample share: their path up to the first dot of the file's name."""
    folder, _, file_name = name.rpartition("/")
    stem = file_name.partition(".")[0]
    return f"{folder}/{stem}"
