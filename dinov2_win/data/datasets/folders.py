"""Listing a folder of images, nested or flat."""

import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dinov2_win.data import online_only
from dinov2_win.data.availability import check_reachable
from dinov2_win.data.datasets.dataset import Listing
from dinov2_win.data.datasets.file_types import ARCHIVE_EXTENSIONS, FileSorter, extension, is_junk, kind_of
from dinov2_win.data.source import Source
from dinov2_win.system.progress import Ticker

log = logging.getLogger(__name__)


class ImageFolder(Listing):
    """The image files under a folder. It also notes the archives there."""

    def __init__(self, root: Path, as_first_release: bool = False) -> None:
        self.root = root
        self.archives: list[str] = []
        self._archive_kinds = {"tar"} if as_first_release else ARCHIVE_EXTENSIONS
        self._sorter = FileSorter(as_first_release)
        self._ticker = Ticker(f"Listing {root}", "files")
        self._real_root = _real_path(root) or root
        self._visited = {self._real_root}
        self._links: set[str] = set()  # the folders, such as `a/b`, that are mount points or lead out of the root
        super().__init__(str(root), self._walk())
        self.left_out = self._sorter.left_out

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

    def _walk(self) -> Iterator[str]:
        """Yield the names of the images, depth first and in sorted order."""
        stack = [""]  # A prefix is empty for the root, or like `a/b/`.
        while stack:
            prefix = stack.pop()
            images, subfolders = self._scan(prefix)
            yield from (prefix + name for name in sorted(images))
            stack += reversed([f"{prefix}{name}/" for name in sorted(subfolders) if self._is_new(prefix + name)])

    def _scan(self, prefix: str) -> tuple[list[str], list[str]]:
        """Return one folder's images and its subfolders."""
        images = []
        subfolders = []
        try:
            with os.scandir(self.root / prefix) as entries:
                for entry in entries:
                    self._ticker.advance()
                    name = entry.name
                    if is_junk(name):
                        continue
                    if is_folder(entry):
                        subfolders.append(name)
                        continue
                    kind = kind_of_entry(entry)
                    if kind in self._archive_kinds:
                        self.archives.append(prefix + name)
                    elif self._sorter.is_image(name, kind):
                        images.append(name)
                        self.has_online_only_files |= online_only.is_online_only(entry)
        except OSError as error:
            if prefix:
                check_reachable(str(self.root))
            log.warning("Skipping the folder %s: %s.", self.root / prefix, error.strerror)
        return images, subfolders

    def _is_new(self, folder: str) -> bool:
        """Return False for a link or junction that leads back into the tree, above it, or to a place seen before."""
        if os.path.ismount(self.root / folder):
            self._links.add(folder)
        real = _real_path(self.root / folder)
        if real is None or real == self._real_root / folder:  # No link is involved.
            return True
        if real in self._visited or real.is_relative_to(self._real_root) or self._real_root.is_relative_to(real):
            return False
        self._visited.add(real)
        if real.parent != _real_path((self.root / folder).parent):  # The link is this folder, not one above it.
            self._links.add(folder)
        return True


def is_folder(entry: os.DirEntry[str]) -> bool:
    """Return whether a folder's entry is a folder, or a link to one."""
    try:
        return entry.is_dir()
    except OSError:  # This is a link that leads to itself.
        return False


def kind_of_entry(entry: os.DirEntry[str]) -> str:
    """Return `kind_of` for a folder's entry."""
    if not extension(entry.name):  # Only its content can tell whether it is an image.
        online_only.require(entry)
    return kind_of(entry.name, functools.partial(_open_entry, entry))


def _open_entry(entry: os.DirEntry[str]) -> BinaryIO:
    """Open a folder's entry, unless it is a pipe or a device, which could block forever."""
    if not entry.is_file():
        raise OSError("It is not a regular file.")
    return open(entry.path, "rb")


def _real_path(path: Path) -> Path | None:
    try:
        return Path(os.path.realpath(path))
    except OSError:  # Not every Windows file system can say.
        return None
