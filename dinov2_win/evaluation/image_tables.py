"""Tables with a row for each image, such as those of features and of predictions."""

import csv
import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.system import files, waiting


def positions(dataset: Dataset, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return a column for each thing that places the images `indices` in their files. Whole files need none."""
    return {key: np.array([dataset.position(index)[key] for index in indices]) for key in dataset.position(0)}


def write_csv(
    path: Path, header: Sequence[str], names: Sequence[str], cells_of: Callable[[int], Sequence[object]]
) -> None:
    """Write the column `file`, with `names`, and beside it the columns `header`, with the `cells_of` each row."""

    def write(file: BinaryIO) -> None:
        # The byte order mark of "utf-8-sig" tells Excel that this is UTF-8.
        text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(["file", *header])
        for row, name in enumerate(names):
            waiting.heartbeat()
            writer.writerow([f"./{name}" if looks_like_a_formula(name) else name, *cells_of(row)])  # the same path
        text.detach()  # The caller closes the file.

    files.write_atomically(path, write)


def looks_like_a_formula(text: str) -> bool:
    """Return whether a spreadsheet would run a cell with this text."""
    return text[0] in "=+-@" or text[0].isspace()
