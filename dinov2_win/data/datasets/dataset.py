"""A dataset is an index: where each image is, its class if it has one, and its group. It decodes nothing."""

import functools
import itertools
import os
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from dinov2_win.data.datasets.fingerprint import Fingerprint, digest, sample_contents, summarize_listing
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.system import files

UNLABELED = -1


class Dataset(ABC):
    """Images in an order that is the same on every system.

    The index is a few flat arrays, since millions of Python objects would take several times the memory.
    """

    def __init__(self, description: str, count: int) -> None:
        self.description = description
        self.class_names: Sequence[str] = ()
        self.class_titles: dict[str, str] = {}  # what to show for the classes whose names are only codes
        self.class_ids = np.full(count, UNLABELED, np.int32)  # each image's position in `class_names`
        self.groups = np.arange(count, dtype=np.int32)  # Images with the same number are not independent.
        self.blank_tiles = 0  # that were passed over

    def __len__(self) -> int:
        return len(self.class_ids)

    @abstractmethod
    def ref(self, index: int) -> ImageRef:
        """Return where an image is stored."""

    @abstractmethod
    def file_name(self, index: int) -> str:
        """Return the path of an image's file relative to the dataset's folder, with forward slashes."""

    def location(self, index: int) -> str:
        """Return the whole path of an image's file, as if any archive were a folder."""
        return self.ref(index).path

    def plain_locations(self) -> list[str]:
        """Return every image's `location` as people write it, with forward slashes."""
        return [as_plain_location(self.location(index)) for index in range(len(self))]

    def position(self, index: int) -> dict[str, int]:
        """Return where in its file an image lies, if files are cut up: its `frame`, or its `x` and `y` in pixels."""
        return {}

    def name(self, index: int) -> str:
        """Return what tells an image from all others: its file's name, and its position."""
        place = ",".join(f"{key}={value}" for key, value in self.position(index).items())
        return f"{self.file_name(index)}#{place}" if place else self.file_name(index)

    def names(self) -> Iterator[str]:
        """Yield the name of each image."""
        return map(self.name, range(len(self)))

    @property
    def classes(self) -> list[str]:
        """Return the names of the classes that have any image, sorted."""
        return sorted(self.class_names[class_id] for class_id in np.unique(self.class_ids) if class_id != UNLABELED)

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """Return the position of each image's class in `classes`, or UNLABELED if it is not among them."""
        label_of_class = {name: label for label, name in enumerate(classes)}
        labels = [label_of_class.get(name, UNLABELED) for name in self.class_names]
        return np.array([*labels, UNLABELED])[self.class_ids]

    def take(self, indices: np.ndarray, description: str = "") -> "Dataset":
        """Return the images that `indices` lists."""
        return Selection(self, indices, description)

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """Return a summary that tells whether another dataset holds the same images."""
        classes = self.classes
        label_bytes = self.labels(classes).astype("<i4").tobytes()
        return Fingerprint(
            listing=summarize_listing(self._identity(), len(self), self.ref),
            labels=digest(repr(classes).encode() + label_bytes),
            contents=sample_contents(len(self), self.name, self.ref),
        )

    def _identity(self) -> bytes | bytearray:
        return _encode("".join(self.names()))


class Listing(Dataset):
    """The image files of one source, by their names from `root`. Its `others` have the reason why each is none."""

    has_online_only_files = False

    def __init__(self, description: str, root: Path, names: Iterable[str]) -> None:
        self.root = root
        self.others: dict[str, str] = {}
        self._names = bytearray()  # All names, end to end.
        self._name_offsets = array("q", [0])  # Name i lies between offsets i and i + 1.
        for name in names:
            self._names += _encode(name)
            self._name_offsets.append(len(self._names))
        super().__init__(description, len(self._name_offsets) - 1)

    def file_name(self, index: int) -> str:
        start = self._name_offsets[index]
        end = self._name_offsets[index + 1]
        return self._names[start:end].decode(errors="surrogatepass")

    name = file_name  # the same result, and quicker over millions

    def names(self) -> Iterator[str]:
        names = self._names
        return (
            names[start:end].decode(errors="surrogatepass") for start, end in itertools.pairwise(self._name_offsets)
        )

    def plain_locations(self) -> list[str]:
        root = as_plain_location(self.root).rstrip("/") + "/"
        return [root + name for name in self.names()]

    def ref_of_other(self, name: str) -> ImageRef:
        """Return where one of the `others` is stored."""
        path = os.path.join(self.root, *name.split("/"))
        return ImageRef(name=path, path=path)

    def _identity(self) -> bytearray:
        return self._names


class Selection(Dataset):
    """The images of another dataset that `indices` lists."""

    def __init__(self, base: Dataset, indices: np.ndarray, description: str = "") -> None:
        super().__init__(description or base.description, count=0)
        self.class_names = base.class_names
        self.class_titles = base.class_titles
        self.class_ids = base.class_ids[indices]
        self.groups = base.groups[indices]
        self.base = base
        self.indices = indices

    def ref(self, index: int) -> ImageRef:
        return self.base.ref(int(self.indices[index]))

    def file_name(self, index: int) -> str:
        return self.base.file_name(int(self.indices[index]))

    def location(self, index: int) -> str:
        return self.base.location(int(self.indices[index]))

    def plain_locations(self) -> list[str]:
        return list(map(self.base.plain_locations().__getitem__, self.indices.tolist()))

    def position(self, index: int) -> dict[str, int]:
        return self.base.position(int(self.indices[index]))

    def _identity(self) -> bytes | bytearray:
        is_everything = np.array_equal(self.indices, np.arange(len(self.base)))
        return self.base._identity() if is_everything else super()._identity()


class Concatenation(Dataset):
    """Several listings, one after the other. Each one's names get its entry of `prefixes` in front."""

    def __init__(self, parts: Sequence[Dataset], prefixes: Sequence[str]) -> None:
        self._parts = parts
        self._prefixes = prefixes
        self._starts = [0, *itertools.accumulate(map(len, parts))]
        names = list(dict.fromkeys(part.description for part in parts))
        shown = names if len(names) <= 4 else [names[0], f"{len(names) - 1:,} other sources"]
        super().__init__(" and ".join(shown), self._starts[-1])

    def ref(self, index: int) -> ImageRef:
        part, own_index = self._find(index)
        return self._parts[part].ref(own_index)

    def file_name(self, index: int) -> str:
        part, own_index = self._find(index)
        return self._prefixes[part] + self._parts[part].file_name(own_index)

    def location(self, index: int) -> str:
        part, own_index = self._find(index)
        return self._parts[part].location(own_index)

    def plain_locations(self) -> list[str]:
        return [location for part in self._parts for location in part.plain_locations()]

    def take(self, indices: np.ndarray, description: str = "") -> Dataset:
        """Images of one part are taken from that, so that their fingerprint does not depend on the other parts."""
        parts = np.unique(np.searchsorted(self._starts, indices, side="right") - 1).tolist()
        if len(parts) != 1 or self._prefixes[parts[0]]:
            return super().take(indices, description)
        return self._parts[parts[0]].take(indices - self._starts[parts[0]], description)

    def _find(self, index: int) -> tuple[int, int]:
        part = bisect_right(self._starts, index) - 1
        return part, index - self._starts[part]


def as_plain_location(path: str | Path) -> str:
    """Return a path as people write it, with forward slashes."""
    return files.plain(path).replace(os.sep, "/")


def as_prefix(folder: str | Path) -> str:
    """Return what the plain locations of the files in a folder begin with."""
    return as_plain_location(folder).rstrip("/") + "/"


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
