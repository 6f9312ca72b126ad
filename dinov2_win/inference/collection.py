"""Images with their features, and how the tables and the pictures of `audit` and `search` name and show them."""

import functools
from dataclasses import dataclass

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset, as_plain_location
from dinov2_win.data.manifest.csv_file import as_cell, path_as_cell
from dinov2_win.evaluation.features import Features


@dataclass(frozen=True)
class Collection:
    """Those of the `images` that could be read. They go by their rows in `features`."""

    images: Dataset
    features: Features

    def __len__(self) -> int:
        return len(self.features.indices)

    @functools.cached_property
    def paths(self) -> list[str]:
        """Where each row's file is."""
        return [as_plain_location(self.images.location(index)) for index in self.features.indices.tolist()]

    @property
    def labels(self) -> np.ndarray:
        """The number of each row's label, or UNLABELED."""
        return self.images.class_ids[self.features.indices]

    def name(self, row: int) -> str:
        """Return the image's name, with its position if it is a tile or a frame."""
        return self.images.name(int(self.features.indices[row]))

    def label(self, row: int) -> str:
        """Return its label, or nothing."""
        return self.title(int(self.images.class_ids[self.features.indices[row]]))

    def title(self, label: int) -> str:
        """Return the label of this number."""
        return self.images.class_names[label] if label >= 0 else ""

    def cells(self, row: int, column: str = "file") -> dict[str, object]:
        """Return the cells that name an image, in a table's `column` and in others that are called after it."""
        index = int(self.features.indices[row])
        prefix = "" if column == "file" else f"{column}_"
        further = self.images.position(index) | {"label": as_cell(self.label(row))}
        name = path_as_cell(self.images.file_name(index))
        return {column: name} | {prefix + key: value for key, value in further.items()}
