"""Any folder of images, nested or flat. The first level of subfolders names the classes."""

import logging
import os
from collections import Counter
from pathlib import Path

from dinov2_win.data.availability import check_reachable
from dinov2_win.data.dataset import Dataset
from dinov2_win.data.formats import EXTENSIONS
from dinov2_win.data.source import Source
from dinov2_win.system import waiting

log = logging.getLogger(__name__)

_JUNK = {"__macosx", "$recycle.bin", "system volume information", "@eadir"}
# Files that people would expect to be trained on, so that passing over them deserves a word.
_UNSUPPORTED = {
    "heic", "heif", "avif", "jxl", "jp2", "j2k", "psd", "svg", "exr", "tga",  # Other image formats.
    "dcm", "nii",  # Medical scans.
    "cr2", "cr3", "nef", "arw", "dng", "raf", "orf", "raw",  # Cameras' raw files.
    "gz", "tgz", "zip",  # Compressed archives.
}  # fmt: skip


def is_junk(name: str) -> bool:
    """Return whether a file or folder is hidden, or is an operating system's own."""
    return name.startswith(".") or name.lower() in _JUNK


def extension(name: str) -> str:
    """Return what follows a name's last dot, in lower case."""
    return name.rpartition(".")[2].lower() if "." in name else ""


class ImageFolder(Dataset):
    """The image files under a folder. It also notes the tar files there, and counts the formats that it cannot read."""

    def __init__(self, root: Path) -> None:
        super().__init__(str(root))
        self.root = root
        self.archives: list[str] = []
        self.unsupported: Counter[str] = Counter()
        self._real_root = _real_path(root) or root
        self._visited = {self._real_root}
        self._links: set[str] = set()  # the folders, such as `a/b`, that are links to a place outside the root

        # Depth first, and in sorted order.
        stack = [""]
        while stack:
            subfolders = self._scan(stack.pop())
            stack.extend(reversed(subfolders))

    def source(self, index: int) -> Source:
        """Return an image's file."""
        parts = self.name(index).split("/")
        path = os.path.join(self.root, *parts)
        return Source(name=path, path=path, container=self._container(parts[:-1]))

    def _container(self, folders: list[str]) -> str:
        """Return the innermost link among nested `folders`, whose drive may go away by itself, or else the root."""
        while folders and "/".join(folders) not in self._links:
            folders = folders[:-1]
        return os.path.join(self.root, *folders)

    def _scan(self, prefix: str) -> list[str]:
        """Index one folder's images, and return its subfolders. `prefix` is empty for the root, or like `a/b/`."""
        images = []
        subfolders = []
        try:
            with os.scandir(self.root / prefix) as entries:
                for entry in entries:
                    waiting.heartbeat()
                    name = entry.name
                    suffix = extension(name)
                    if is_junk(name):
                        continue
                    if _is_folder(entry):
                        subfolders.append(name)
                    elif suffix in EXTENSIONS:
                        images.append(name)
                    elif suffix == "tar":
                        self.archives.append(prefix + name)
                    elif suffix in _UNSUPPORTED:
                        self.unsupported[suffix] += 1
        except OSError as error:
            if prefix:
                check_reachable(str(self.root))
            log.warning("Skipping the folder %s: %s.", self.root / prefix, error.strerror)

        top_folder = prefix.partition("/")[0]
        self.add((prefix + name for name in sorted(images)), class_name=top_folder or None)
        return [f"{prefix}{name}/" for name in sorted(subfolders) if self._is_new(prefix + name)]

    def _is_new(self, folder: str) -> bool:
        """Return False for a link or junction that leads back into the tree, above it, or to a place seen before."""
        real = _real_path(self.root / folder)
        if real is None or real == self._real_root / folder:  # No link is involved.
            return True
        if real in self._visited or real.is_relative_to(self._real_root) or self._real_root.is_relative_to(real):
            return False
        self._visited.add(real)
        if real.parent != _real_path((self.root / folder).parent):  # The link is this folder, not one above it.
            self._links.add(folder)
        return True


def _real_path(path: Path) -> Path | None:
    try:
        return Path(os.path.realpath(path))
    except OSError:  # Not every Windows file system can say.
        return None


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # This is a link that leads to itself.
        return False
