"""Reading classes and splits from the names of folders, on disk or in an archive."""

import enum
import functools
import itertools
import re
from collections.abc import Collection
from typing import NamedTuple


class Split(enum.Enum):
    """The part of a dataset that its owner has put an image in."""

    NONE = enum.auto()
    TRAIN = enum.auto()
    VAL = enum.auto()
    TEST = enum.auto()


class Group(NamedTuple):
    """What some images have in common."""

    class_name: str | None = None
    split: Split = Split.NONE


IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "leftimg8bit", "photos", "inputs", "input")

_SPELLINGS = {
    Split.TRAIN: "train|training|trn",
    Split.VAL: "val|valid|validation|validate|dev|eval",
    Split.TEST: "test|testing|tst",
}
_FILLER = r"(?:[\W_\d]|set|data|dataset|split|images?|imgs?|seg)*"  # as in train2017, test_set and seg_train

_Parts = tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def split_named(name: str) -> Split:
    """Return the split that a folder's name, or a table's cell, stands for."""
    for split, words in _SPELLINGS.items():
        if re.fullmatch(f"{_FILLER}(?:{words}){_FILLER}", name, re.IGNORECASE):
            return split
    return Split.NONE


def folder_of(name: str) -> str:
    """Return `a/b` for `a/b/c.jpg`, and nothing for `c.jpg`."""
    return name.rpartition("/")[0]


def folder_order(name: str) -> list[str]:
    """Return a key that sorts paths as a folder is scanned: its files, and then each of its subfolders."""
    *folders, file = name.split("/")
    return [*folders, "", file]


def read_layout(folders: Collection[str], is_archive: bool = False, finds_splits: bool = True) -> dict[str, Group]:
    """Return the group of the images in each of `folders`, which are paths such as `train/cat/monday`.

    The class is the first level below the splits, or without splits, the first level of all. Levels that all images
    share may lie above the splits. In an archive they may lie above the classes too, as people pack whole folders.
    """
    paths = {folder: tuple(folder.split("/")) if folder else () for folder in folders}
    subfolders = [parts for parts in paths.values() if parts]  # A preview at the top changes nothing.
    shared_levels = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*subfolders))))
    for level in range(shared_levels + 1 if finds_splits else 0):
        if _has_splits(subfolders, level):
            return {folder: _group_below_split(parts[level:]) for folder, parts in paths.items()}

    level = 0
    if is_archive:
        level = shared_levels if len(subfolders) > 1 else max(shared_levels - 1, 0)
    has_inner_splits = finds_splits and _are_splits({_split_within(parts[level + 1 :]) for parts in subfolders})
    return {
        folder: Group(
            parts[level] if level < len(parts) else None,
            _split_within(parts[level + 1 :]) if has_inner_splits else Split.NONE,  # as in `cat/train`
        )
        for folder, parts in paths.items()
    }


def _split_within(parts: _Parts) -> Split:
    return next((split for split in map(split_named, parts) if split is not Split.NONE), Split.NONE)


def _are_splits(splits: set[Split]) -> bool:
    return Split.TRAIN in splits and bool(splits & {Split.VAL, Split.TEST})


def _has_splits(paths: Collection[_Parts], level: int) -> bool:
    """A lone `train` among other names is a class, as it is among vehicles."""
    names = {parts[level] for parts in paths if level < len(parts)}
    splits = {split_named(name) for name in names}
    if splits == {Split.TRAIN}:
        return all(len(parts) > level + 1 for parts in paths)
    return _are_splits(splits)


def _group_below_split(parts: _Parts) -> Group:
    split = split_named(parts[0]) if parts else Split.NONE
    if split is Split.NONE:  # such as a folder of unlabeled images beside the splits, or a second copy of them
        return Group(None, _split_within(parts))
    names = (name for name in parts[1:] if split_named(name) is not split or name == parts[-1])
    return Group(next((name for name in names if name.lower() not in IMAGE_FOLDERS), None), split)
