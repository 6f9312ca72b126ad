"""Finding the files that a table's cells name. Each folder is listed once, instead of asking for each file."""

import functools
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.listing import online_only
from dinov2_win.data.listing.archives import Archives
from dinov2_win.data.listing.file_types import ANNOTATION_EXTENSIONS, extension, image_extensions, is_junk
from dinov2_win.data.listing.folders import is_folder, kind_of_entry
from dinov2_win.data.manifest.layout import Split, split_in_path, split_named
from dinov2_win.data.manifest.mask_names import names_a_mask
from dinov2_win.data.manifest.tables.rows import has_image_extension
from dinov2_win.system import files, waiting

Entries = tuple[Iterable[str], Iterable[str]]  # a folder's images, and its subfolders

_IN_AN_ARCHIVE = re.compile(r"(.*?\.(?:zip|tar))(?:[/\\](.*))?", re.IGNORECASE | re.DOTALL)
_NUMBER = re.compile(r"(\d{1,18})(?:\.0+)?")
_BETWEEN_CELLS = re.compile(r"[\s,;|]")
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")


class AmbiguousName(Exception):
    """A cell could mean several files. The message completes "Line 7: ..."."""


class NameTree:
    """The folders that some names, such as `a/b/c.jpg`, make up."""

    def __init__(self, names: Iterable[str]) -> None:
        self._images = defaultdict(list)
        self._subfolders = defaultdict(set)
        for name in names:
            folder, _, file = name.rpartition("/")
            self._images[folder].append(file)
        for folder in self._images:
            while folder:
                folder, _, child = folder.rpartition("/")
                self._subfolders[folder].add(child)

    def entries(self, folder: str, below: str = "") -> Entries:
        """Return what a folder holds, given its path from the folder `below`."""
        folder = posixpath.normpath(f"/{below}{folder}").strip("/")
        return self._images.get(folder, ()), sorted(self._subfolders.get(folder, ()))

    def folders_below(self, top: str) -> list[str]:
        """Return the paths from `top` of the folders that have images."""
        return [folder.removeprefix(top) for folder in self._images if folder and folder.startswith(top)]


class Disk:
    """The folders under `root`, or anywhere by their absolute paths. An archive counts as a folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.saw_online_only_files = False
        self._archives: dict[str, tuple[Archives, dict[str, int], NameTree]] = {}
        self.path_of_folder = functools.cache(self._path_of_folder)

    def entries(self, folder: str) -> Entries:
        """Return what a folder holds. If it cannot be read, its files count as missing."""
        if inside := self._in_archive(self.path_of_folder(folder)):
            shard, inner = inside
            return self._archives[shard][2].entries(inner)
        images = []
        subfolders = []
        extensions = image_extensions()
        try:
            with os.scandir(self.path_of_folder(folder)) as entries:
                for entry in entries:
                    waiting.heartbeat()
                    if is_junk(entry.name):
                        continue
                    if is_folder(entry):
                        subfolders.append(entry.name)
                    elif (extension(entry.name) or kind_of_entry(entry)) in extensions:
                        images.append(entry.name)
                        self.saw_online_only_files |= online_only.is_online_only(entry)
        except (OSError, ValueError):
            pass
        return images, subfolders

    def path(self, name: str) -> tuple[str, str]:
        """Return the whole paths of a file's folder and of itself."""
        folder, slash, file = name.rpartition("/")
        folder_path = self.path_of_folder(folder + slash)
        return folder_path, os.path.join(folder_path, file)

    def ref(self, name: str) -> ImageRef:
        """Return an image's file. A table may name files on any drive, so each folder can go away by itself."""
        folder_path, path = self.path(name)
        if self._archives and (inside := self._in_archive(path)):
            shard, inner = inside
            archive, indices, _ = self._archives[shard]
            return (
                archive.ref(indices[inner]) if inner in indices else archive.ref_of_other(f"{Path(shard).name}/{inner}")
            )
        return ImageRef(name=path, path=path, container=folder_path)

    def has_annotations(self, name: str) -> bool:
        """Return whether `name` is a file that may hold the shapes of masks."""
        if extension(name) not in ANNOTATION_EXTENSIONS:
            return False
        _, path = self.path(name)
        if inside := self._in_archive(path):
            shard, inner = inside
            return f"{Path(shard).name}/{inner}" in self._archives[shard][0].others
        return os.path.isfile(path)

    def _path_of_folder(self, folder: str) -> str:
        return str(files.full_path(os.path.join(files.plain(self.root), folder)))

    def _in_archive(self, path: str) -> tuple[str, str] | None:
        """Return the archive that a path leads through, which is then listed, and the rest of the path."""
        match = _IN_AN_ARCHIVE.fullmatch(path)
        if not match or not (match[1] in self._archives or os.path.isfile(match[1])):
            return None
        if match[1] not in self._archives:
            archive = Archives(Path(match[1]).parent, [Path(match[1]).name])
            indices = {archive.inner_name(index): index for index in range(len(archive))}
            self._archives[match[1]] = (archive, indices, NameTree(indices))
        return match[1], (match[2] or "").replace(os.sep, "/")


class FileFinder:
    """Looks for images in and just below `root`, in the folders that `entries_of` lists by their paths from there.

    Case, the kind of slash, a missing extension and a number's leading zeros do not matter.
    """

    def __init__(self, root: Path, entries_of: Callable[[str], Entries], last_resorts: Iterable[str] = ()) -> None:
        self.root = root
        self._last_resorts = last_resorts  # folders at any depth, where those are known without a search
        self._entries_of = entries_of
        self._folders: dict[str, _Folder] = {}  # by the path as it was asked for

    def is_file(self, cell: str) -> bool:
        """Return whether `cell` names any image."""
        try:
            return bool(cell) and self.find(cell) is not None
        except AmbiguousName:
            return True

    def find(self, cell: str, likely_folders: tuple[str, ...] = (), is_mask: bool = False) -> str | None:
        """Return the path of the file that `cell` names, from the root unless it is absolute, or else None.

        The root is searched first, then its `likely_folders`, and then all its other folders.
        """
        path = posixpath.normpath(cell.replace("\\", "/"))
        folder, slash, name = path.rpartition("/")
        folder += slash
        if found := self._find_in(folder, name):
            return self._from_root(found) if _ABSOLUTE.match(path) else found
        if any(map(has_image_extension, _BETWEEN_CELLS.split(folder)[:-1])):  # It is several cells.
            return None
        if _ABSOLUTE.match(path):  # It may be from another machine, and end as a path from the root does.
            tails = (path[slash.end() :] for slash in re.finditer("/+", path))
            return next(filter(None, (self._find_in(tail.removesuffix(name), name) for tail in tails)), None)
        subfolders = self._folder("").subfolders
        for likely in likely_folders:
            if _key(likely) in subfolders and (found := self._find_in(f"{likely}/{folder}", name)):
                return found

        first_part, _, rest = path.partition("/")
        spellings = (_key(first_part), _as_number(first_part))
        holders = next(filter(None, map(self._subfolders_by_entry.get, spellings)), None)
        if not holders and rest and _key(first_part) == _key(self.root.name):  # It starts with the dataset's folder.
            return self._find_in(folder.partition("/")[2], name)
        holders = holders or next(filter(None, map(self._last_resorts_by_entry.get, spellings)), [])
        if any(split_named(likely) is not Split.NONE for likely in likely_folders):  # Other splits reuse names.
            own_splits = {split_named(likely) for likely in likely_folders} | {Split.NONE}
            holders = [holder for holder in holders if split_in_path(holder) in own_splits]
            holders = [holder for holder in holders if split_in_path(holder)] or holders
        if len(holders) > 1:  # Masks often have their images' names.
            holders = [holder for holder in holders if names_a_mask(holder) == is_mask] or holders
        matches = [found for holder in holders if (found := self._find_in(f"{holder}/{folder}", name))]
        if len(matches) > 1:
            raise AmbiguousName(f"{cell} could be {matches[0]} or {matches[1]}. Say where with --image-folder")
        return matches[0] if matches else None

    def _find_in(self, folder_path: str, name: str) -> str | None:
        folder = self._folders.get(folder_path) or self._folder(folder_path)
        matches = folder.images.get(_key(name)) or folder.images.get(_as_number(name), ())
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
            self._folders[path] = _Folder(true_path, *self._entries_of(true_path))
        return self._folders[path]

    @functools.cached_property
    def _subfolders_by_entry(self) -> dict[str, list[str]]:
        return self._by_entry(name for spellings in self._folder("").subfolders.values() for name in spellings)

    @functools.cached_property
    def _last_resorts_by_entry(self) -> dict[str, list[str]]:
        return self._by_entry(self._last_resorts)

    def _by_entry(self, subfolders: Iterable[str]) -> dict[str, list[str]]:
        holders: dict[str, list[str]] = {}
        for subfolder in subfolders:
            listing = self._folder(f"{subfolder}/")
            for entry in (*listing.images, *listing.subfolders):
                holders.setdefault(entry, []).append(subfolder)
        return holders

    def _from_root(self, absolute: str) -> str:
        """Shorten a path below the root, so that a dataset stays the same when it is moved."""
        return absolute.removeprefix(files.plain(self.root).replace("\\", "/").rstrip("/") + "/")


class _Folder:
    """One folder's entries, by their case-folded names. An image is also under its name without the extension."""

    def __init__(self, path: str, images: Iterable[str], subfolders: Iterable[str]) -> None:
        self.path = path
        self.subfolders: dict[str, list[str]] = {}
        for name in subfolders:
            self.subfolders.setdefault(_key(name), []).append(name)
        self.images: dict[str, tuple[str, ...]] = {}
        padded: dict[str, tuple[str, ...]] = {}  # by the number that a spreadsheet makes of `007`
        for name in images:
            key = _key(name)
            stem = key.rpartition(".")[0] if extension(name) else key
            only = (name,)
            for spelling in {key, stem}:
                self.images[spelling] = self.images[spelling] + only if spelling in self.images else only
            if stem.startswith("0") and (number := _as_number(stem)):
                padded[number] = (*padded.get(number, ()), name)
        if padded:
            self.images = padded | self.images


def _as_number(cell: str) -> str:
    """Return `7` for `007` and for `7.0`, and nothing for what is no whole number."""
    match = _NUMBER.fullmatch(cell)
    return str(int(match[1])) if match else ""


def _key(name: str) -> str:
    """macOS stores an accent apart from its letter."""
    key = unicodedata.normalize("NFC", name).casefold()
    return name if key == name else key  # which saves keeping each name twice
