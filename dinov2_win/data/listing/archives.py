"""Images inside tar and zip files, which are read in place."""

import functools
import logging
import re
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path

from dinov2_win.data.datasets.dataset import Listing
from dinov2_win.data.images.image_ref import ImageRef, ZipEntry
from dinov2_win.data.listing.archive_members import Member, read_contents
from dinov2_win.data.listing.file_types import why_hidden, why_no_image

log = logging.getLogger(__name__)

_NOT_ZIPPED = ZipEntry(method=-1, size=0, crc=0)


class Archives(Listing):
    """The images in some archives under `root`, which are called shards."""

    def __init__(self, root: Path, shards: list[str]) -> None:
        self.shards = sorted(shards)
        self.unread_share = 0.0  # of all the shards' bytes, behind damaged headers
        self.sample_labels: dict[int, str] = {}  # of the images that have a `.cls` file, as in WebDataset
        self.further_images: list[int] = []  # of such samples
        self._first_index_of_shard: list[int] = []
        self._places = array("q")  # for each image: its offset and its size, and then its `ZipEntry`
        super().__init__(str(root / shards[0] if len(shards) == 1 else root), root, self._list())

    def file_name(self, index: int) -> str:
        """Return an image's name as if its shard were a folder."""
        return f"{self.shard_of(index)}/{self.inner_name(index)}"

    name = file_name

    def names(self) -> Iterator[str]:
        return map(self.name, range(len(self)))

    def inner_name(self, index: int) -> str:
        """Return an image's name in its shard."""
        return super().file_name(index)

    def shard_of(self, index: int) -> str:
        """Return the name of the shard that holds an image."""
        return self.shards[bisect_right(self._first_index_of_shard, index) - 1]

    def location(self, index: int) -> str:
        return f"{self.root / self.shard_of(index)}/{self.inner_name(index)}"

    def ref(self, index: int) -> ImageRef:
        """Return where in its shard an image lies."""
        offset, size, *packing = self._places[5 * index : 5 * index + 5]
        zip_entry = None if packing == list(_NOT_ZIPPED) else ZipEntry(*packing)
        return self._source(self.shard_of(index), Member(self.inner_name(index), "", offset, size, zip_entry))

    def ref_of_other(self, name: str) -> ImageRef:
        shard = next(shard for shard in self.shards if name.startswith(f"{shard}/"))
        if shard not in self._other_members:
            members = {f"{shard}/{member.name}": member for member in read_contents(self.root / shard).members}
            self._other_members[shard] = {own: member for own, member in members.items() if own in self.others}
        return self._source(shard, self._other_members[shard][name])

    @functools.cached_property
    def _other_members(self) -> dict[str, dict[str, Member]]:
        return {}

    def _source(self, shard: str, member: Member) -> ImageRef:
        path = str(self.root / shard)
        name = f"{member.name} in {path}"
        return ImageRef(name, path, member.offset, member.size, zip_entry=member.zip_entry, container=path)

    def _list(self) -> Iterator[str]:
        count = 0
        unread_bytes = 0
        for shard in self.shards:
            self._first_index_of_shard.append(count)
            contents = read_contents(self.root / shard)
            labels = {_sample_key(member.name): member.label for member in contents.members if member.kind == "cls"}
            images = []
            for member in contents.members:
                if reason := why_hidden(member.name) or why_no_image(member.kind):
                    self.others[f"{shard}/{member.name}"] = reason
                else:
                    images.append(member)
            if shard.lower().endswith(".tar"):
                self.further_images += [count + position for position in _further_images(images, labels)]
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
                    self.sample_labels[count] = label
                count += 1
                yield image.name
        if unread_bytes:
            self.unread_share = unread_bytes / sum((self.root / shard).stat().st_size for shard in self.shards)


def _further_images(images: list[Member], labels: dict[str, str]) -> list[int]:
    """Return the positions of a WebDataset sample's other images, such as `7.seg.png` beside `7.jpg`.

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

    return [position for position, image in enumerate(images) if not is_an_image_itself(image)]


def _sample_key(name: str) -> str:
    """Return what the members of one WebDataset sample share: their path up to the first dot of the file's name."""
    folder, slash, file_name = name.rpartition("/")
    return folder + slash + file_name.partition(".")[0]
