"""Tables with a row for each image, such as those of features and of predictions."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.manifest.csv_file import as_cell, path_as_cell
from dinov2_win.evaluation.answers import Answers
from dinov2_win.system import files, waiting


def positions(dataset: Dataset, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return a column for each thing that places the images `indices` in their files. Whole files need none."""
    return {key: np.array([dataset.position(index)[key] for index in indices]) for key in dataset.position(0)}


def write_csv(
    path: Path,
    dataset: Dataset,
    indices: np.ndarray,
    header: Sequence[str],
    cells_of: Callable[[int], Iterable[object]],
    left_out: Sequence[tuple[str, str]] = (),
) -> None:
    """Write the file and the position of each of the images `indices`, and then the `cells_of` its row.

    Files that are `left_out` follow, each with its reason in a further column.
    """
    columns = [*dataset.position(0), *header]
    no_reason = [""] if left_out else []

    def write(file: BinaryIO) -> None:
        # The byte order mark of "utf-8-sig" tells Excel that this is UTF-8.
        text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(["file", *columns, *(["left_out"] if left_out else [])])
        for row, index in enumerate(indices):
            waiting.heartbeat()
            name = path_as_cell(dataset.file_name(index))
            writer.writerow([name, *dataset.position(index).values(), *cells_of(row), *no_reason])
        writer.writerows([path_as_cell(name), *[""] * len(columns), as_cell(reason)] for name, reason in left_out)
        text.detach()  # The caller closes the file.

    files.write_atomically(path, write)


def write_predictions(
    path: Path,
    dataset: Dataset,
    indices: np.ndarray,
    answers: Answers,
    truth: Sequence[str] = (),
    left_out: Sequence[tuple[str, str]] = (),
) -> None:
    """Write each image's label with its figures, and where it is known, its true label."""
    columns = [column.tolist() for column in answers.columns.values()]

    def cells_of(row: int) -> list[str]:
        figures = [f"{column[row]:.6f}" for column in columns]
        return [as_cell(answers.labels[row]), *figures, *map(as_cell, truth[row : row + 1])]

    header = ["label", *answers.columns, *(["true_label"] if truth else [])]
    write_csv(path, dataset, indices, header, cells_of, left_out)
