"""Any folder of images, nested or flat. The first level of subfolders names the classes."""

import logging
import os
from collections import Counter
from pathlib import Path

from dinov2_win.data.availability import check_reachable
from dinov2_win.data.dataset import Dataset
from dinov2_win.data.decoding import EXTENSIONS, Source
from dinov2_win.system import waiting

log = logging.getLogger(__name__)

_JUNK = {"__macosx", "$recycle.bin", "system volume information", "@eadir"}
# Files that people would expect to be trained on, so that passing over them deserves a word.
_UNSUPPORTED = [
    "heic",
    "heif",
    "avif",
    "jxl",
    "jp2",
    "j2k",
    "dcm",
    "nii",
    "psd",
    "svg",
    "exr",
    "tga",
    "cr2",
    "cr3",
    "nef",
    "arw",
    "dng",
    "raf",
    "orf",
    "raw",
    "gz",
    "tgz",
    "zip",
]


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in _JUNK


def extension(name: str) -> str:
    return name.rpartition(".")[2].lower() if "." in name else ""


class ImageFolder(Dataset):
    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self.root = root
        self.archives: list[str] = []
        self.unsupported: Counter[str] = Counter()
        self._real_root = _resolved(root) or root
        self._visited = {self._real_root}
        folders = [""]
        while folders:
            folders += reversed(self._scan(folders.pop()))

    def source(self, index: int) -> Source:
        path = os.path.join(self.root, *self.name(index).split("/"))
        return Source(path, path, container=str(self.root))

    def _scan(self, prefix: str) -> list[str]:
        """Index one folder's images, and return its subfolders."""
        images, subfolders = [], []
        try:
            with os.scandir(self.root / prefix) as entries:
                for entry in entries:
                    waiting.heartbeat()
                    name, kind = entry.name, extension(entry.name)
                    if is_junk(name):
                        continue
                    if _is_folder(entry):
                        subfolders.append(name)
                    elif kind in EXTENSIONS:
                        images.append(name)
                    elif kind == "tar":
                        self.archives.append(prefix + name)
                    elif kind in _UNSUPPORTED:
                        self.unsupported[kind] += 1
        except OSError as error:
            if prefix:
                check_reachable(str(self.root))
            log.warning("Skipping the folder %s: %s.", self.root / prefix, error.strerror)
        images.sort()
        self.add((prefix + name for name in images), prefix.partition("/")[0] or None)
        return [f"{prefix}{name}/" for name in sorted(subfolders) if self._is_new(prefix + name)]

    def _is_new(self, folder: str) -> bool:
        """False for links and junctions that lead back into the tree, above it, or to somewhere seen before."""
        real = _resolved(self.root / folder)
        if real is None or real == self._real_root / folder:
            return True
        if real in self._visited or real.is_relative_to(self._real_root) or self._real_root.is_relative_to(real):
            return False
        self._visited.add(real)
        return True


def _resolved(path: Path) -> Path | None:
    try:
        return Path(os.path.realpath(path))
    except OSError:  # not every Windows file system can say
        return None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself
        return False
