"""Reading classes and splits from the names of folders, on disk or in an archive."""

import enum
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from dinov2_win.data.listing.archives import Archives
from dinov2_win.data.listing.file_types import folder_of


class Split(enum.IntEnum):
    """The part of a dataset that its owner has put an image in."""

    NONE = 0
    TRAIN = enum.auto()
    VAL = enum.auto()
    TEST = enum.auto()


class Place(NamedTuple):
    """What a folder says of its images."""

    class_name: str = ""
    split: Split = Split.NONE


IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "leftimg8bit", "photos", "inputs", "input")

_SPELLINGS = {
    Split.TRAIN: "train|training|trn",
    Split.VAL: "val|valid|validation|validate|dev|eval",
    Split.TEST: "test|testing|tst",
}
_FILLER = r"(?:[\W_\d]|set|data|dataset|split|images?|imgs?|seg)*"  # as in train2017, test_set and seg_train

_SPLIT_WORD = re.compile("|".join(_SPELLINGS.values()), re.IGNORECASE)
_BETWEEN_WORDS = re.compile(r"[-_. ]")
_NUMBERED_SHARD = re.compile(r"(.*[-_. ])?\d{3,}|(shard|part|chunk|batch|images|data)[-_. ]?\d*", re.IGNORECASE)

_Parts = tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def split_named(name: str) -> Split:
    """Return the split that a folder's name, or a table's cell, stands for."""
    for split, words in _SPELLINGS.items():
        if re.fullmatch(f"{_FILLER}(?:{words}){_FILLER}", name, re.IGNORECASE):
            return split
    return Split.NONE


def read_layout(folders: Collection[str], is_archive: bool = False, finds_splits: bool = True) -> dict[str, Place]:
    """Return the place of the images in each of `folders`, which are paths such as `train/cat/monday`.

    The class is the first level below the splits, or without splits, the first level of all. Levels that all images
    share may lie above the splits. In an archive they may lie above the classes too, as people pack whole folders.
    """
    paths = {folder: tuple(folder.split("/")) if folder else () for folder in folders}
    if finds_splits:
        paths = _with_plain_splits(paths)
    subfolders = [parts for parts in paths.values() if parts]  # A preview at the top changes nothing.
    shared_levels = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, zip(*subfolders))))
    for level in range(shared_levels + 1 if finds_splits else 0):
        if _has_splits(subfolders, level):
            return {folder: _place_below_split(parts[level:]) for folder, parts in paths.items()}

    level = int(shared_levels > 0 and subfolders[0][0].lower() in IMAGE_FOLDERS)  # `images` is no class.
    if is_archive:
        level = max(level, shared_levels if len(subfolders) > 1 else shared_levels - 1)
    has_inner_splits = finds_splits and are_splits({_split_within(parts[level + 1 :]) for parts in subfolders})
    return {
        folder: Place(
            parts[level] if level < len(parts) else "",
            _split_within(parts[level + 1 :]) if has_inner_splits else Split.NONE,  # as in `cat/train`
        )
        for folder, parts in paths.items()
    }


def places_in_archives(
    archives: Archives, is_counted: np.ndarray, class_per_shard: bool, finds_splits: bool
) -> list[Place]:
    """Return each image's place, as the images that are counted show it.

    The class is the text of the `.cls` member beside the image, as in WebDataset. Otherwise the folders give it, as on
    disk, and if they name no classes, the shards do. Beside others, `train.zip` counts as a folder called `train`.
    """
    stems = {shard: PurePosixPath(shard).stem for shard in archives.shards}
    splits = {shard: split_in_name(stem) for shard, stem in stems.items()}
    as_folders = {
        shard: [folder_of(shard), split.name if split and finds_splits and len(splits) > 1 else ""]
        for shard, split in splits.items()
    }
    shards = [archives.shard_of(index) for index in range(len(archives))]
    folders = [
        "/".join(filter(None, [*as_folders[shard], folder_of(archives.inner_name(index))]))
        for index, shard in enumerate(shards)
    ]
    layout = read_layout(set(itertools.compress(folders, is_counted)), is_archive=True, finds_splits=finds_splits)

    are_named = not any(splits.values()) and not any(map(_NUMBERED_SHARD.fullmatch, stems.values()))
    folders_name_classes = len({place.class_name for place in layout.values()}) > 1
    shards_name_classes = class_per_shard or (len(stems) > 1 and are_named and not folders_name_classes)
    sample_labels = {} if class_per_shard else archives.sample_labels
    places = []
    for index, (shard, folder) in enumerate(zip(shards, folders, strict=True)):
        class_name, split = layout.get(folder, Place())
        places.append(Place(sample_labels.get(index, stems[shard] if shards_name_classes else class_name), split))
    return places


def split_in_path(folder: str) -> Split:
    """Return the split that any part of a folder's path stands for."""
    return _split_within(tuple(folder.split("/")))


def without_splits(folders: Collection[str]) -> dict[str, _Parts]:
    """Return the parts of each folder's path that say more than its split."""
    paths = _with_plain_splits({folder: tuple(folder.split("/")) for folder in folders})
    return {folder: tuple(name for name in parts if name and not split_named(name)) for folder, parts in paths.items()}


def split_in_name(stem: str) -> Split:
    """Return the split that any word of a file's name stands for, as in `imagenet-val-000003`."""
    return _split_within(tuple(_BETWEEN_WORDS.split(stem)))


def _split_within(parts: _Parts) -> Split:
    return next((split for split in map(split_named, parts) if split is not Split.NONE), Split.NONE)


def are_splits(splits: set[Split]) -> bool:
    """Return whether these have something to learn from, and something to score."""
    return Split.TRAIN in splits and bool(splits & {Split.VAL, Split.TEST})


def _with_plain_splits(paths: dict[str, _Parts]) -> dict[str, _Parts]:
    """Spell the splits out that the folders of a level have in their names."""
    names_by_level = defaultdict(set)
    for parts in paths.values():
        for level, name in enumerate(parts):
            names_by_level[level].add(name)
    renamed = {level: _rename_twins(names) for level, names in names_by_level.items()}
    return {
        folder: tuple(new for level, name in enumerate(parts) for new in renamed[level].get(name, (name,)))
        for folder, parts in paths.items()
    }


def _rename_twins(names: set[str]) -> dict[str, _Parts]:
    """`cars_train` beside `cars_test` are splits. With `vans_train` and `vans_test`, they are also classes."""
    twins: dict[str, dict[str, Split]] = defaultdict(dict)  # by what is left of their names without the split
    for name in names:
        if _SPLIT_WORD.search(name) and not split_named(name) and (split := split_in_name(name)):
            rest = "_".join(word for word in _BETWEEN_WORDS.split(name) if word and not split_named(word))
            twins[rest][name] = split
    twins = {rest: splits for rest, splits in twins.items() if are_splits(set(splits.values()))}
    if 2 * sum(map(len, twins.values())) <= len(names):  # They are odd ones among the classes.
        return {}
    return {
        name: (split.name, rest) if len(twins) > 1 else (split.name,)
        for rest, splits in twins.items()
        for name, split in splits.items()
    }


def _has_splits(paths: Collection[_Parts], level: int) -> bool:
    """A lone `train` among other names is a class, as it is among vehicles."""
    names = {parts[level] for parts in paths if level < len(parts)}
    splits = {split_named(name) for name in names}
    if splits == {Split.TRAIN}:
        return all(len(parts) > level + 1 for parts in paths)
    return are_splits(splits)


def _place_below_split(parts: _Parts) -> Place:
    split = split_named(parts[0]) if parts else Split.NONE
    if split is Split.NONE:  # such as a folder of unlabeled images beside the splits, or a second copy of them
        return Place("", _split_within(parts))
    names = (name for name in parts[1:] if split_named(name) is not split or name == parts[-1])
    return Place(next((name for name in names if name.lower() not in IMAGE_FOLDERS), ""), split)
