"""Images inside tar and zip files, which are read in place."""

import logging
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from dinov2_win.data.datasets.archive_members import Member, read_contents
from dinov2_win.data.datasets.dataset import Listing
from dinov2_win.data.datasets.file_types import FileSorter
from dinov2_win.data.datasets.layout import Group, Split, folder_of, read_layout, split_named
from dinov2_win.data.source import Source, ZipEntry

log = logging.getLogger(__name__)

_NUMBERED_SHARD = re.compile(r"(.*[-_. ])?\d{3,}|(shard|part|chunk|batch|images|data)[-_. ]?\d*", re.IGNORECASE)
_NOT_ZIPPED = ZipEntry(method=-1, size=0, crc=0)


class Archives(Listing):
    """The images in some archives under `root`, which are called shards."""

    def __init__(self, root: Path, shards: list[str], as_first_release: bool = False) -> None:
        self.root = root
        self.unread_share = 0.0  # of all the shards' bytes, behind damaged headers
        self._shards = sorted(shards)
        self._as_first_release = as_first_release
        self._first_index_of_shard: list[int] = []
        self._places = array("q")  # for each image: its offset and its size, and then its `ZipEntry`
        self._labels: dict[int, str] = {}  # of the images that have a `.cls` file
        sorter = FileSorter(as_first_release)
        description = root / shards[0] if len(shards) == 1 else root
        super().__init__(str(description), self._list(sorter, keeps_all_images=as_first_release))
        self.left_out = sorter.left_out

    def file_name(self, index: int) -> str:
        """Return an image's name as if its shard were a folder."""
        return f"{self._shard_of(index)}/{super().file_name(index)}"

    name = file_name

    def source(self, index: int) -> Source:
        """Return where in its shard an image lies."""
        path = str(self.root / self._shard_of(index))
        offset, size, *packing = self._places[5 * index : 5 * index + 5]
        zip_entry = None if packing == list(_NOT_ZIPPED) else ZipEntry(*packing)
        name = f"{super().file_name(index)} in {path}"
        return Source(name, path, offset, size, zip_entry=zip_entry, container=path)

    def read_groups(self, is_counted: np.ndarray, class_per_shard: bool, finds_splits: bool) -> Iterator[Group]:
        """Yield each image's group, as the images that are counted show it.

        The class is the text of the `.cls` member beside the image, as in WebDataset. Otherwise the folders give it, as
        on disk, and if they name no classes, the shards do.
        """
        if self._as_first_release and not class_per_shard:  # It took the innermost folder for the class.
            parents = (folder_of(Listing.file_name(self, index)).rpartition("/")[2] for index in range(len(self)))
            yield from (Group(self._labels.get(index, parent or None)) for index, parent in enumerate(parents))
            return
        folders = [self._folder(index, finds_splits) for index in range(len(self))]
        counted_folders = {folder for folder, counts in zip(folders, is_counted) if counts}
        layout = read_layout(counted_folders, is_archive=True, finds_splits=finds_splits)

        stems = {shard: PurePosixPath(shard).stem for shard in self._shards}
        are_named = not any(_NUMBERED_SHARD.fullmatch(stem) or _split_of(shard) for shard, stem in stems.items())
        folders_name_classes = len({group.class_name for group in layout.values()}) > 1
        shards_name_classes = class_per_shard or (len(stems) > 1 and are_named and not folders_name_classes)
        for index, folder in enumerate(folders):
            class_name, split = layout.get(folder, Group())
            if shards_name_classes:
                class_name = stems[self._shard_of(index)]
            yield Group(class_name if class_per_shard else self._labels.get(index, class_name), split)

    def _folder(self, index: int, finds_splits: bool) -> str:
        """Return an image's folder in its shard. Beside others, `train.zip` counts as a folder called `train`."""
        shard = self._shard_of(index)
        parts = [folder_of(shard), folder_of(super().file_name(index))]
        if finds_splits and len(self._shards) > 1 and (split := _split_of(shard)):
            parts.insert(1, split.name)
        return "/".join(filter(None, parts))

    def _list(self, sorter: FileSorter, keeps_all_images: bool) -> Iterator[str]:
        count = 0
        unread_bytes = 0
        for shard in self._shards:
            self._first_index_of_shard.append(count)
            contents = read_contents(self.root / shard)
            labels = {_sample_key(member.name): member.label for member in contents.members if member.kind == "cls"}
            images = [member for member in contents.members if member.kind != "cls" and sorter.is_image(*member[:2])]
            if not keeps_all_images and shard.lower().endswith(".tar"):
                first_images = _one_for_each_sample(images, labels)
                sorter.left_out["further images of a sample"] += len(images) - len(first_images)
                images = first_images
            if contents.damage:
                log.warning(
                    "%s is damaged: %s. Only its first %d images can be read.",
                    self.root / shard,
                    contents.damage,
                    len(images),
                )
                unread_bytes += contents.unread_bytes

            for image in images:
                self._places.extend([image.offset, image.size, *(image.zip_entry or _NOT_ZIPPED)])
                if label := labels.get(_sample_key(image.name)):
                    self._labels[count] = label
                count += 1
                yield image.name
        if unread_bytes:
            self.unread_share = unread_bytes / sum((self.root / shard).stat().st_size for shard in self._shards)

    def _shard_of(self, index: int) -> str:
        return self._shards[bisect_right(self._first_index_of_shard, index) - 1]


def _split_of(shard: str) -> Split | None:
    """Return the split that any word names, as in `imagenet-val-000003.tar`."""
    splits = map(split_named, re.split(r"[-_. ]", PurePosixPath(shard).stem))
    return next((split for split in splits if split is not Split.NONE), None)


def _one_for_each_sample(images: list[Member], labels: dict[str, str]) -> list[Member]:
    """Leave out a WebDataset sample's other images, such as `7.seg.png` beside `7.jpg`.

    Files such as `scan.001.png` and `scan.002.png` share a key too, but are images in their own right.
    """
    main_images: dict[str, Member] = {}
    for image in sorted(images, key=lambda image: (image.name.count("."), image.kind == "png")):
        key = _sample_key(image.name)
        if key in labels or image.name.rpartition(".")[0] == key:
            main_images.setdefault(key, image)

    def is_an_image_itself(image: Member) -> bool:
        is_numbered = bool(re.search(r"\.\d+\.\w+$", image.name))
        return is_numbered or main_images.get(_sample_key(image.name), image) is image

    return list(filter(is_an_image_itself, images))


def _sample_key(name: str) -> str:
    """Return what the members of one WebDataset sample share: their path up to the first dot of the file's name."""
    folder, slash, file_name = name.rpartition("/")
    return folder + slash + file_name.partition(".")[0]
