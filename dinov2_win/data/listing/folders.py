"""Listing a folder of images, nested or flat."""

import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dinov2_win.data.datasets.dataset import Listing
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.listing import online_only
from dinov2_win.data.listing.file_types import ARCHIVE_EXTENSIONS, extension, is_junk, kind_of, why_hidden, why_no_image
from dinov2_win.data.loading.availability import check_reachable
from dinov2_win.system.outputs import MARKER_PREFIX
from dinov2_win.system.progress import Ticker

log = logging.getLogger(__name__)


class ImageFolder(Listing):
    """The image files under a folder. It also notes the archives there."""

    def __init__(self, root: Path) -> None:
        self.archives: list[str] = []
        self._ticker = Ticker(f"Listing {root}", "files")
        self._real_root = _real_path(root) or root
        self._visited = {self._real_root}
        self._links: set[str] = set()  # the folders, such as `a/b`, that are mount points or lead out of the root
        super().__init__(str(root), root, self._walk())

    def ref(self, index: int) -> ImageRef:
        """Return an image's file."""
        name = self.name(index)
        path = os.path.join(self.root, name.replace("/", os.sep))
        container = self._container(name.split("/")[:-1]) if self._links else str(self.root)
        return ImageRef(name=path, path=path, container=container)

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
        is_hidden = bool(why_hidden(prefix))
        try:
            with os.scandir(self.root / prefix) as entries:
                for entry in entries:
                    self._ticker.advance()
                    name = entry.name
                    if is_folder(entry):
                        subfolders.append(name)
                    elif name.startswith(MARKER_PREFIX):  # It goes when its command ends.
                        continue
                    elif is_hidden or is_junk(name):
                        self.others[prefix + name] = why_hidden(prefix + name)
                    elif (kind := kind_of_entry(entry)) in ARCHIVE_EXTENSIONS:
                        self.archives.append(prefix + name)
                    elif reason := why_no_image(kind):
                        self.others[prefix + name] = reason
                    else:
                        images.append(name)
                        self.has_online_only_files |= online_only.is_online_only(entry)
        except OSError as error:
            if prefix:
                check_reachable(str(self.root))
            if not is_hidden:
                log.warning("Skipping the folder %s: %s.", self.root / prefix, error.strerror)
        return images, subfolders

    def _is_new(self, folder: str) -> bool:
        """Return False for a link or junction that leads back into the tree, above it, or to a place seen before."""
        if why_hidden(f"{folder}/"):  # Its files are only counted, so a link there is not worth following.
            return _real_path(self.root / folder) == self._real_root / folder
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
