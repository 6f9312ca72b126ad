"""What a run remembers of its scores and of its best teacher, and what it tells the user about them."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dinov2_win.evaluation.scores import (
    Classification,
    Gain,
    Outcome,
    Segmentation,
    describe,
    describe_balance,
    describe_sample,
)
from dinov2_win.storage.exports.writing import write_teacher
from dinov2_win.storage.reading import read_weights
from dinov2_win.storage.run_folder import BEST_TEACHER
from dinov2_win.storage.tensor_files import DamagedWeights
from dinov2_win.system import files
from dinov2_win.training.train_state import TeacherWeights

_COLLAPSED_SPREAD = 0.02
_GRACE_PERIOD = 0.2  # of a run: fresh weights give all images nearly the same features, and need time to part them
# The scores that need labels, by their names among the metrics.
KNN = "knn_top1"
WHOLE_KNN = "knn_all_top1"  # with all images, at the start and the end of a run whose other scores take a sample
VOTERS = {KNN: "knn_voters", WHOLE_KNN: "knn_all_voters"}
_SCORES: dict[str, tuple[str, type[Outcome]]] = {
    KNN: ("k-NN", Classification),
    WHOLE_KNN: ("k-NN", Classification),
    "miou": ("mIoU", Segmentation),
}


@dataclass
class History:
    """The scores on one set of images at one size. Checkpoints store these fields, under these names."""

    best_file: str = BEST_TEACHER
    first_step: int = 0
    first: dict[str, float] | None = None
    latest: dict[str, float] | None = None
    best_score: float = -1
    best_step: int = -1  # negative until a best teacher has been written
    latest_step: int | None = None
    # Of the method's other models, by the name of the metric: the title, the score, and that with its interval.
    references: dict[str, tuple[str, float, str]] = field(default_factory=dict)
    first_outcomes: dict[str, str] = field(default_factory=dict)  # packed, by the name of the score
    latest_outcomes: dict[str, str] = field(default_factory=dict)
    own_size: int = 0  # of the weights that the run began with, if it scores at another
    own_size_outcomes: dict[str, str] = field(default_factory=dict)  # of those weights at that size

    def add(self, step: int, scores: dict[str, float], outcomes: Mapping[str, Outcome]) -> None:
        """Record the scores of `step`, and the outcomes that they come from."""
        self.latest = scores
        self.latest_step = step
        self.latest_outcomes = {name: outcome.pack() for name, outcome in outcomes.items()}
        if self.first is None:
            self.first = scores
            self.first_step = step
            self.first_outcomes = self.latest_outcomes

    def outcomes(self) -> dict[str, tuple[Outcome, Outcome | None]]:
        """Return each score's latest outcome, with its first if that is another."""
        earlier = self.first_outcomes if self.first_step != self.latest_step else {}
        has_whole = WHOLE_KNN in self.latest_outcomes and WHOLE_KNN in self.first_outcomes
        return {
            name: (kind.unpack(self.latest_outcomes[name]), kind.unpack(earlier[name]) if name in earlier else None)
            for name, (_, kind) in _SCORES.items()
            if name in self.latest_outcomes and name != (KNN if has_whole else WHOLE_KNN)
        }

    def verdict(self, total_steps: int, image_size: int, best_by: str) -> list[str]:
        """Say in a few sentences whether training has helped."""
        if not self.first or not self.latest:
            return ["No score has been taken."]
        if not _SCORES.keys() & self.latest.keys():
            first_rank, latest_rank = (scores["effective_rank"] for scores in (self.first, self.latest))
            return [
                f"The effective rank went from {first_rank:.1f} to {latest_rank:.1f}.",
                "That and the pictures are hints, not proof: give --val-data for a k-NN score.",
            ]
        start = f"at step {self.first_step}" if self.first_step else "before"
        end = "after" if self.latest_step in (None, total_steps) else f"at step {self.latest_step}"
        outcomes = self.outcomes()
        headlines = []
        details = []
        for name in outcomes or [KNN]:
            word, kind = _SCORES[name]
            change = f"{word} went from {self.first[name]:.2f}% {start} to {self.latest[name]:.2f}% {end}"
            latest, first = outcomes.get(name, (None, None))
            headlines.append(f"{change}. That is {Gain.of(latest, first)}." if latest and first else f"{change}.")
            if latest:
                before = f", against {first.interval()}" if first else ""
                voters = self.latest.get(VOTERS.get(name, ""))
                details.append(
                    f"On {describe_sample(latest, image_size)}{f', with {voters:,} voting' if voters else ''}, the 95% "
                    f"interval of {word} is {latest.interval()}{before}. {describe_balance(latest, first)}".strip()
                )
            if latest and name in self.own_size_outcomes:
                own = kind.unpack(self.own_size_outcomes[name])
                start = describe(own, self.own_size)
                headlines.append(f"At its own size, the start has {start}. Against that: {Gain.of(latest, own)}.")
        details += [f"The {title} has {description}." for title, _, description in self.references.values()]
        if self.best_step >= 0:
            score = f"{self.best_score:.2f}%{' mIoU' if best_by == 'miou' else ''}"
            details.append(
                f"The best saved teacher has {score}, at step {self.best_step}: {self.best_file}. It was chosen by "
                "that score, so expect a little less."
            )
        return headlines + details

    def warnings(self, progress: float) -> list[str]:
        """Return what is worrying about the latest scores, at `progress` from 0 to 1 through the run."""
        if not self.first or not self.latest:
            return []
        warnings = []
        for name, (latest, first) in self.outcomes().items():
            if first:
                has_fallen = Gain.of(latest, first).interval.high < 0
            else:  # Without the start's outcome, the fall must exceed the whole interval of the latest score.
                has_fallen = round(latest.interval().high, 6) < round(self.first[name], 6)
            if has_fallen:
                warnings.append(
                    f"{_SCORES[name][0]} is below its start ({self.first[name]:.2f}%), by more than noise. If it stays "
                    "there, lower optim.backbone_lr_mult or optim.base_lr."
                )

        spread = self.latest["eval_spread"]
        least_spread = self.first["eval_spread"] / 10
        if progress >= _GRACE_PERIOD and self.first["eval_spread"] >= _COLLAPSED_SPREAD:  # or it has nothing to lose
            least_spread = max(least_spread, _COLLAPSED_SPREAD)
        is_healthy = spread >= least_spread  # false for NaN, too
        if not is_healthy:
            warnings.append(
                f"The features have collapsed: images all look alike to the teacher (spread {spread:.4f}). "
                "Try a lower optim.base_lr, or a larger batch."
            )
        return warnings


class BestTeacher(NamedTuple):
    """A file in the run's folder, and the teacher in it. Score and step are negative until one has been written."""

    file: str
    score: float = -1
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
    notes = teacher.backbone.notes | {"history_key": history_key, "knn_top1": best.score, "step": best.step}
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
