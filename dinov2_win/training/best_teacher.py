"""The teacher with the best score. Its file records the score, so that the two cannot disagree."""

import dataclasses
import itertools
from pathlib import Path
from typing import NamedTuple

from dinov2_win.system import files
from dinov2_win.training.run_folder import BEST_TEACHER
from dinov2_win.training.train_state import TeacherWeights
from dinov2_win.weights.reading import read_weights
from dinov2_win.weights.tensor_files import DamagedWeights
from dinov2_win.weights.writing import write_teacher


class BestTeacher(NamedTuple):
    """A file in the run's folder, and the teacher in it. Score and step are negative until one has been written."""

    file: str
    top1: float = -1
    step: int = -1


def find_best(folder: Path, history_key: str, remembered: dict[str, BestTeacher]) -> BestTeacher:
    """Return the best teacher on disk for the scores of `history_key`, or else a name that overwrites nothing.

    `remembered` is what the checkpoint knows, by key. A file may be newer, since it is written between checkpoints.
    """
    own = remembered.get(history_key)
    if own and (folder / own.file).exists():
        return _recorded_in(folder / own.file, history_key) or own

    taken = {best.file for other_key, best in remembered.items() if other_key != history_key}
    numbered = (BEST_TEACHER.replace(".", f".{number}.") for number in itertools.count(2))
    for name in itertools.chain([BEST_TEACHER], numbered):
        if name in taken:
            continue
        if not (folder / name).exists():
            break
        recorded = _recorded_in(folder / name, history_key)
        if recorded:
            return recorded
    return BestTeacher(name)


def write_best(folder: Path, history_key: str, best: BestTeacher, teacher: TeacherWeights) -> bool:
    """Write `teacher` with its score, and return whether that worked."""
    notes = teacher.backbone.notes | {"history_key": history_key, "knn_top1": best.top1, "step": best.step}
    with files.best_effort("keep the best teacher"):
        write_teacher(folder / best.file, teacher.tensors, dataclasses.replace(teacher.backbone, notes=notes))
        return True
    return False


def _recorded_in(path: Path, history_key: str) -> BestTeacher | None:
    try:
        notes = read_weights(str(path)).notes
    except DamagedWeights:  # Any teacher is better. A file that merely cannot be opened is an error.
        return BestTeacher(path.name)
    if notes.get("history_key") != history_key:
        return None
    return BestTeacher(path.name, notes["knn_top1"], notes["step"])
