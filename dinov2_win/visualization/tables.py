"""The report's tables of classes: each one's score before and after, and what it is mistaken for."""

from typing import NamedTuple

from dinov2_win.evaluation.outcomes import Outcome, Segmentation

_MOST_ROWS = 40
_MOST_CONFUSED = 16


class ClassRow(NamedTuple):
    """One class's scores, in percent."""

    name: str
    images: int
    before: float | None
    after: float


class ClassTables(NamedTuple):
    """Both tables. Of many classes, they show those that score lowest."""

    measure: str  # such as "accuracy"
    things: str  # what the confusion matrix counts
    total_classes: int
    rows: list[ClassRow]
    confused: list[str]
    confusion: list[list[float]]  # [true, predicted], as shares of each true class

    @classmethod
    def of(cls, outcome: Outcome, before: Outcome | None) -> "ClassTables":
        """Lay out an `outcome`, beside an earlier one or a baseline's."""
        scores = outcome.per_class()
        earlier = {label: own.score for label, own in before.per_class().items()} if before else {}
        lowest_first = sorted(scores, key=lambda label: scores[label].score)
        rows = [
            ClassRow(outcome.classes[label], scores[label].images, earlier.get(label), scores[label].score)
            for label in sorted(lowest_first[:_MOST_ROWS])
        ]
        confused = sorted(lowest_first[:_MOST_CONFUSED])
        measure, things = ("IoU", "pixels") if isinstance(outcome, Segmentation) else ("accuracy", "images")
        names = [outcome.classes[label] for label in confused]
        return cls(measure, things, len(scores), rows, names, outcome.confusion(confused).tolist())
