"""The files that `audit`, `search` and `compare` write. This module does not import torch."""

from collections.abc import Callable, Mapping
from pathlib import Path

from dinov2_win.system import outputs

REPORT = "report.html"
DUPLICATES = "duplicates.csv"
SUSPECT_LABELS = "suspect_labels.csv"
STRAYS = "strays.csv"
LABEL_NEXT = "label_next.csv"
NEIGHBORS = "neighbors.npz"
MATCHES = "matches.csv"
SCORES = "scores.csv"

OF_AUDIT = (DUPLICATES, SUSPECT_LABELS, STRAYS, LABEL_NEXT, NEIGHBORS, REPORT)
OF_SEARCH = (MATCHES, REPORT)
OF_COMPARE = (SCORES, REPORT)

_UNEDITED = outputs.Kind("an earlier result without any edits", outputs.has_receipt, "Choose another --output-dir.")


def check_replaceable(folder: Path, names: tuple[str, ...]) -> None:
    """Refuse a folder in which any of these files is the user's own. People work through such lists, and mark them."""
    for name in names:
        outputs.check_replaceable(folder / name, _UNEDITED)


def publish(folder: Path, writers: Mapping[str, Callable[[Path], None]]) -> None:
    """Write each file by its name. None replaces an earlier one until all are whole."""
    with outputs.staging(folder, "findings") as stage:
        for name, write in writers.items():
            write(stage / name)
            outputs.keep_receipt(stage / name)
        check_replaceable(folder, tuple(writers))
        outputs.move_into_place([stage / name for name in writers], folder)
