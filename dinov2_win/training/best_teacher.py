"""The teacher with the best k-NN score. Its file records the score, so that the two cannot disagree."""

import dataclasses
import itertools
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from dinov2_win.errors import UserError
from dinov2_win.system import files
from dinov2_win.training.run_folder import BEST_TEACHER
from dinov2_win.weights.backbone import BackboneWeights, Tensors
from dinov2_win.weights.reading import read_weights
from dinov2_win.weights.writing import write_teacher


class Best(NamedTuple):
    file: str
    top1: float = -1
    step: int = -1  # negative until a teacher has been written


def find_best(folder: Path, basis: str, remembered: Best | None, taken: Collection[str]) -> Best:
    """The best teacher on disk for scores on this `basis`, or else a file name that overwrites nothing.

    A checkpoint may have `remembered` an earlier one, since the file is also written between checkpoints.
    Names that are `taken` belong to other bases.
    """
    if remembered and (folder / remembered.file).exists():
        return _recorded_in(folder / remembered.file, basis) or remembered
    numbered = (BEST_TEACHER.replace(".", f".{number}.") for number in itertools.count(2))
    for name in itertools.filterfalse(taken.__contains__, itertools.chain([BEST_TEACHER], numbered)):
        if not (folder / name).exists():
            break
        if best := _recorded_in(folder / name, basis):
            return best
    return Best(name)


def write_best(folder: Path, basis: str, best: Best, backbone: BackboneWeights, tensors: Tensors) -> bool:
    """Return whether the file could be written."""
    notes = {"knn_basis": basis, "knn_top1": best.top1, "step": best.step}
    with files.best_effort("keep the best teacher"):
        write_teacher(folder / best.file, tensors, dataclasses.replace(backbone, notes=notes))
        return True
    return False


def _recorded_in(path: Path, basis: str) -> Best | None:
    try:
        notes = read_weights(str(path)).notes
    except UserError:  # it is damaged, so any teacher is better
        return Best(path.name)
    return Best(path.name, notes["knn_top1"], notes["step"]) if notes.get("knn_basis") == basis else None
