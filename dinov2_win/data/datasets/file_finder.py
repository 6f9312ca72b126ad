"""Finding the files that a table's cells name. Each folder is listed once, instead of asking for each file."""

import functools
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from dinov2_win.data import online_only
from dinov2_win.data.datasets.file_types import extension, image_extensions, is_junk
from dinov2_win.data.datasets.folders import is_folder, kind_of_entry
from dinov2_win.data.datasets.layout import Split, split_named
from dinov2_win.system import files, waiting

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class AmbiguousName(Exception):
    """A cell could mean several files. The message completes "Line 7: ..."."""


class FileFinder:
    """Looks for images in and just below `root`. Case, the kind of slash and a missing extension do not matter."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._folders: dict[str, _Folder] = {}  # by the path as it was asked for

    def find(self, cell: str, likely_folders: tuple[str, ...] = ()) -> str | None:
        """Return the path of the file that `cell` names, from the root unless it is absolute, or else None.

        The root is searched first, then its `likely_folders`, and then all its other folders.
        """
        path = posixpath.normpath(cell.replace("\\", "/"))
        folder, slash, name = path.rpartition("/")
        folder += slash
        if found := self._find_in(folder, name):
            return self._from_root(found) if os.path.isabs(path) else found
        if _ABSOLUTE.match(path):  # It may be from another machine, and end as a path from the root does.
            tails = (path[slash.end() :] for slash in re.finditer("/+", path))
            return next(filter(None, (self._find_in(tail.removesuffix(name), name) for tail in tails)), None)
        subfolders = self._folder("").subfolders
        for likely in likely_folders:
            if _key(likely) in subfolders and (found := self._find_in(f"{likely}/{folder}", name)):
                return found

        holders = self._subfolders_by_entry.get(_key(path.partition("/")[0]), [])
        if any(split_named(likely) is not Split.NONE for likely in likely_folders):  # Other splits reuse names.
            own_splits = {split_named(likely) for likely in likely_folders} | {Split.NONE}
            holders = [holder for holder in holders if split_named(holder) in own_splits]
        matches = [found for holder in holders if (found := self._find_in(f"{holder}/{folder}", name))]
        if len(matches) > 1:
            raise AmbiguousName(f"{cell} could be {matches[0]} or {matches[1]}. Say where with --image-folder")
        return matches[0] if matches else None

    @property
    def saw_online_only_files(self) -> bool:
        """Whether any image in the folders that were searched has yet to be downloaded."""
        return any(folder.has_online_only_files for folder in self._folders.values())

    def _find_in(self, folder_path: str, name: str) -> str | None:
        folder = self._folder(folder_path)
        matches = folder.images.get(_key(name), ())
        if name in matches:
            return folder.path + name
        if len(matches) > 1:
            raise AmbiguousName(f"{name} could be {' or '.join(sorted(matches))}. Give its whole name")
        return folder.path + matches[0] if matches else None

    def _folder(self, path: str) -> "_Folder":
        """Return the listing of a folder such as `a/b/`, under its true spelling."""
        if path not in self._folders:
            parent_path, slash, name = path.rstrip("/").rpartition("/")
            true_path = path
            if name not in ("", "..") and not os.path.isabs(path):
                parent = self._folder(parent_path + slash)
                spellings = parent.subfolders.get(_key(name), [name])
                true_path = f"{parent.path}{name if name in spellings else spellings[0]}/"
            self._folders[path] = _Folder(true_path, files.full_path(os.path.join(files.plain(self._root), true_path)))
        return self._folders[path]

    @functools.cached_property
    def _subfolders_by_entry(self) -> dict[str, list[str]]:
        holders: dict[str, list[str]] = {}
        for subfolder in self._subfolder_names():
            listing = self._folder(f"{subfolder}/")
            for entry in (*listing.images, *listing.subfolders):
                holders.setdefault(entry, []).append(subfolder)
        return holders

    def _subfolder_names(self) -> Iterator[str]:
        return (name for spellings in self._folder("").subfolders.values() for name in spellings)

    def _from_root(self, absolute: str) -> str:
        """Shorten a path below the root, so that a dataset stays the same when it is moved."""
        return absolute.removeprefix(files.plain(self._root).replace("\\", "/").rstrip("/") + "/")


class _Folder:
    """One folder's entries, by their case-folded names. An image is also under its name without the extension."""

    def __init__(self, path: str, location: Path) -> None:
        self.path = path
        self.images: dict[str, tuple[str, ...]] = {}
        self.subfolders: dict[str, list[str]] = {}
        self.has_online_only_files = False
        try:
            with os.scandir(location) as entries:
                for entry in entries:
                    waiting.heartbeat()
                    self._add(entry)
        except (OSError, ValueError):  # Its files then count as missing.
            pass

    def _add(self, entry: os.DirEntry[str]) -> None:
        name = entry.name
        if is_junk(name):
            return
        key = _key(name)
        if is_folder(entry):
            self.subfolders.setdefault(key, []).append(name)
        elif kind_of_entry(entry) in image_extensions():
            self.has_online_only_files |= online_only.is_online_only(entry)
            for spelling in (key, key.rpartition(".")[0]) if extension(name) else (key,):
                self.images[spelling] = (*self.images.get(spelling, ()), name)


def _key(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name).casefold()
