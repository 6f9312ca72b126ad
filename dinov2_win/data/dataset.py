"""A dataset is an index: where each image is, and its class if it has one. It is a few flat arrays, however large."""

import functools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable

import numpy as np

from dinov2_win.data.decoding import Source
from dinov2_win.data.fingerprint import Fingerprint, digest, sample_contents, summarize_listing

UNLABELED = -1


class Dataset(ABC):
    """Subclasses `add` their images in an order that is the same on every system."""

    def __init__(self, description: str) -> None:
        self.description = description
        self._names, self._ends, self._labels = bytearray(), array("q", [0]), array("i")
        self._class_numbers: dict[str, int] = {}

    @abstractmethod
    def source(self, index: int) -> Source: ...

    def add(self, names: Iterable[str], class_name: str | None) -> None:
        for name in names:
            self._names += name.encode(errors="surrogatepass")
            self._ends.append(len(self._names))
            numbers = self._class_numbers
            self._labels.append(UNLABELED if class_name is None else numbers.setdefault(class_name, len(numbers)))

    def __len__(self) -> int:
        return len(self._labels)

    def name(self, index: int) -> str:
        """Relative to the dataset's folder, with forward slashes."""
        return self._names[self._ends[index] : self._ends[index + 1]].decode(errors="surrogatepass")

    @property
    def classes(self) -> list[str]:
        return sorted(self._class_numbers)

    def labels(self, classes: list[str]) -> np.ndarray:
        """Each image's position in `classes`, matched by name; UNLABELLED where it has none."""
        positions = {name: position for position, name in enumerate(classes)}
        lookup = np.array([*(positions.get(name, UNLABELED) for name in self._class_numbers), UNLABELED])
        return lookup[np.frombuffer(self._labels, np.int32)]

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        classes = self.classes
        return Fingerprint(
            listing=summarize_listing(self._names, len(self), self.source),
            labels=digest(repr(classes).encode() + self.labels(classes).astype("<i4").tobytes()),
            contents=sample_contents(len(self), self.name, self.source),
        )
