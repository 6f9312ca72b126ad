"""A dataset is an index: where each image is, and its class and its split if it has them. It decodes nothing."""

import functools
import itertools
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from dinov2_win.data.datasets.fingerprint import Fingerprint, digest, sample_contents, summarize_listing
from dinov2_win.data.datasets.layout import Group, Split
from dinov2_win.data.source import Source

UNLABELED = -1


class Dataset(ABC):
    """Images in an order that is the same on every system.

    The index is a few flat arrays, since millions of Python objects would take several times the memory.
    """

    def __init__(self, description: str, groups: Sequence[Group], group_ids: np.ndarray) -> None:
        self.description = description
        self.groups = groups
        self.group_ids = group_ids  # each image's position in `groups`
        self.left_out: Counter[str] = Counter()  # what was passed over, such as "blank tiles"

    def __len__(self) -> int:
        return len(self.group_ids)

    @abstractmethod
    def source(self, index: int) -> Source:
        """Return where an image is stored."""

    @abstractmethod
    def file_name(self, index: int) -> str:
        """Return the path of an image's file relative to the dataset's folder, with forward slashes."""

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
        present = (self.groups[group_id] for group_id in np.unique(self.group_ids))
        return sorted({group.class_name for group in present if group.class_name is not None})

    def labels(self, classes: Sequence[str]) -> np.ndarray:
        """Return the position of each image's class in `classes`, or UNLABELED if it is not among them."""
        label_of_class: dict[str | None, int] = {name: label for label, name in enumerate(classes)}
        return np.array([label_of_class.get(group.class_name, UNLABELED) for group in self.groups], int)[self.group_ids]

    def in_split(self, *splits: Split) -> np.ndarray:
        """Return whether each image is in one of `splits`."""
        return np.array([group.split in splits for group in self.groups], bool)[self.group_ids]

    def select(self, wanted: np.ndarray, description: str = "") -> "Dataset":
        """Return the images for which `wanted` is true."""
        return self if wanted.all() else Selection(self, np.flatnonzero(wanted), description)

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """Return a summary that tells whether another dataset holds the same images."""
        classes = self.classes
        label_bytes = self.labels(classes).astype("<i4").tobytes()
        return Fingerprint(
            listing=summarize_listing(self._identity(), len(self), self.source),
            labels=digest(repr(classes).encode() + label_bytes),
            contents=sample_contents(len(self), self.name, self.source),
        )

    def _identity(self) -> bytes | bytearray:
        return _encode("".join(self.names()))


class Listing(Dataset):
    """The files that one source names. They have no classes until `assign` gives them some."""

    has_online_only_files = False

    def __init__(self, description: str, names: Iterable[str]) -> None:
        self._names = bytearray()  # All names, end to end.
        self._name_offsets = array("q", [0])  # Name i lies between offsets i and i + 1.
        for name in names:
            self._names += _encode(name)
            self._name_offsets.append(len(self._names))
        super().__init__(description, [Group()], np.zeros(len(self._name_offsets) - 1, np.int32))

    def assign(self, group_of_each_image: Iterable[Group]) -> None:
        """Set the classes and the splits."""
        ids: dict[Group, int] = {}
        numbers = (ids.setdefault(group, len(ids)) for group in group_of_each_image)
        self.group_ids = np.fromiter(numbers, np.int32, len(self))
        self.groups = list(ids)

    def file_name(self, index: int) -> str:
        start = self._name_offsets[index]
        end = self._name_offsets[index + 1]
        return self._names[start:end].decode(errors="surrogatepass")

    name = file_name  # the same result, and quicker over millions

    def _identity(self) -> bytearray:
        return self._names


class Selection(Dataset):
    """The images of another dataset that `indices` lists."""

    def __init__(self, base: Dataset, indices: np.ndarray, description: str = "") -> None:
        super().__init__(description or base.description, base.groups, base.group_ids[indices])
        self.left_out = base.left_out.copy()
        self.base = base
        self.indices = indices

    def source(self, index: int) -> Source:
        return self.base.source(int(self.indices[index]))

    def file_name(self, index: int) -> str:
        return self.base.file_name(int(self.indices[index]))

    def position(self, index: int) -> dict[str, int]:
        return self.base.position(int(self.indices[index]))


class Concatenation(Dataset):
    """Several sources, one after the other. Each is named as if it were a folder of that name."""

    def __init__(self, parts: dict[str, Dataset]) -> None:
        self._folders = list(parts)
        self._parts = list(parts.values())
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]
        groups: list[Group] = []
        group_ids = []
        for part in self._parts:
            group_ids.append(part.group_ids + len(groups))
            groups += part.groups
        super().__init__(" and ".join(part.description for part in self._parts), groups, np.concatenate(group_ids))
        self.left_out = sum((part.left_out for part in self._parts), Counter())

    def source(self, index: int) -> Source:
        part = bisect_right(self._starts, index) - 1
        return self._parts[part].source(index - self._starts[part])

    def file_name(self, index: int) -> str:
        part = bisect_right(self._starts, index) - 1
        return f"{self._folders[part]}/{self._parts[part].file_name(index - self._starts[part])}"


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
