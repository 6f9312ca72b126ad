"""Tables with a row for each image, such as those of features and of predictions."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.evaluation.outcomes import NO_PREDICTION
from dinov2_win.evaluation.predictors import Ranking
from dinov2_win.system import files, waiting

_FORMULA = re.compile(r"(?![+-]?[\d.]+$)[=+\-@\s]")  # what a spreadsheet would run; a plain number is none


def positions(dataset: Dataset, indices: np.ndarray) -> dict[str, np.ndarray]:
    """Return a column for each thing that places the images `indices` in their files. Whole files need none."""
    return {key: np.array([dataset.position(index)[key] for index in indices]) for key in dataset.position(0)}


def write_csv(
    path: Path,
    dataset: Dataset,
    indices: np.ndarray,
    header: Sequence[str],
    cells_of: Callable[[int], Iterable[object]],
) -> None:
    """Write the file and the position of each of the images `indices`, and then the `cells_of` its row."""

    def write(file: BinaryIO) -> None:
        # The byte order mark of "utf-8-sig" tells Excel that this is UTF-8.
        text = io.TextIOWrapper(file, "utf-8-sig", errors="backslashreplace", newline="")
        writer = csv.writer(text)
        writer.writerow(["file", *dataset.position(0), *header])
        for row, index in enumerate(indices):
            waiting.heartbeat()
            name = dataset.file_name(index)
            same_path = f"./{name}" if _FORMULA.match(name) else name
            writer.writerow([same_path, *dataset.position(index).values(), *cells_of(row)])
        text.detach()  # The caller closes the file.

    files.write_atomically(path, write)


def write_predictions(
    path: Path,
    dataset: Dataset,
    indices: np.ndarray,
    ranking: Ranking,
    classes: Sequence[str],
    true_labels: np.ndarray | None = None,
) -> None:
    """Write each image's likeliest class and its probability, and where it is known, its true class."""
    names = {label: f"'{name}" if _FORMULA.match(name) else name for label, name in enumerate(classes)}
    names[NO_PREDICTION] = ""
    labels = ranking.classes[:, 0].tolist()
    probabilities = ranking.probabilities.tolist()

    def cells_of(row: int) -> list[str]:
        truth = [] if true_labels is None else [names[true_labels[row]]]
        return [names[labels[row]], f"{probabilities[row]:.6f}", *truth]

    header = ["label", "probability"] if true_labels is None else ["label", "probability", "true_label"]
    write_csv(path, dataset, indices, header, cells_of)
