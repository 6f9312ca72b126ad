"""A dataset is an index: where each image is, and its class if it has one. It decodes nothing."""

import functools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable

import numpy as np

from dinov2_win.data.fingerprint import Fingerprint, digest, sample_contents, summarize_listing
from dinov2_win.data.source import Source

UNLABELED = -1


class Dataset(ABC):
    """The base of all datasets. A subclass calls `add` for its images, in an order that is the same on every system.

    The index is a few flat arrays, since millions of Python strings would take several times the memory.
    """

    def __init__(self, description: str) -> None:
        self.description = description
        self._names = bytearray()  # All names, end to end.
        self._name_offsets = array("q", [0])  # Name i lies between offsets i and i + 1.
        self._class_ids = array("i")  # One for each image.
        self._id_of_class: dict[str, int] = {}  # In the order in which the classes first appear.

    def __len__(self) -> int:
        return len(self._class_ids)

    @abstractmethod
    def source(self, index: int) -> Source:
        """Return where an image is stored."""

    def add(self, names: Iterable[str], class_name: str | None) -> None:
        """Append images that share a class, or that have none."""
        for name in names:
            self._names += name.encode(errors="surrogatepass")
            self._name_offsets.append(len(self._names))
            self._class_ids.append(self._class_id(class_name))

    def name(self, index: int) -> str:
        """Return an image's path relative to the dataset's folder, with forward slashes."""
        start = self._name_offsets[index]
        end = self._name_offsets[index + 1]
        return self._names[start:end].decode(errors="surrogatepass")

    @property
    def classes(self) -> list[str]:
        """Return the names of the classes, sorted."""
        return sorted(self._id_of_class)

    def labels(self, classes: list[str]) -> np.ndarray:
        """Return the position of each image's class in `classes`, or UNLABELED if it is not among them."""
        label_of_class = {name: label for label, name in enumerate(classes)}
        label_of_id = [label_of_class.get(name, UNLABELED) for name in self._id_of_class]
        label_of_id.append(UNLABELED)  # An id of UNLABELED is -1, which picks this last entry.
        return np.array(label_of_id)[np.frombuffer(self._class_ids, np.int32)]

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """Return a summary that tells whether another dataset holds the same images."""
        classes = self.classes
        label_bytes = self.labels(classes).astype("<i4").tobytes()
        return Fingerprint(
            listing=summarize_listing(self._names, len(self), self.source),
            labels=digest(repr(classes).encode() + label_bytes),
            contents=sample_contents(len(self), self.name, self.source),
        )

    def _class_id(self, class_name: str | None) -> int:
        if class_name is None:
            return UNLABELED
        return self._id_of_class.setdefault(class_name, len(self._id_of_class))
