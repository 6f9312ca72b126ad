"""A report: one HTML file that needs no scripts, no other files and no network. Its layout is in report.html.jinja."""

import platform
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import jinja2
import torch

from dinov2_win import __version__
from dinov2_win.distributed.context import DistContext
from dinov2_win.evaluation.scores import Outcome
from dinov2_win.reports.charts import LineChart
from dinov2_win.reports.samples import NeighborRow, Thumbnail
from dinov2_win.system import files, hardware

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dinov2_win", "reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)

_MOST_ROWS = 40
_MOST_CONFUSED = 16


class ClassRow(NamedTuple):
    """One class's scores, in percent."""

    name: str
    images: int
    before: float | None
    after: float


class ClassTables(NamedTuple):
    """Each class's score before and after, and what it is mistaken for. Of many, they show those that score lowest."""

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
        names = [outcome.classes[label] for label in confused]
        return cls(outcome.measure, outcome.counted, len(scores), rows, names, outcome.confusion(confused).tolist())


class Table(NamedTuple):
    """A table of texts."""

    heading: str
    columns: list[str]
    rows: list[list[str]]

    def without_empty_columns(self) -> "Table":
        """Return it without the columns in which no row has anything."""
        kept = [place for place in range(len(self.columns)) if any(row[place] for row in self.rows)]
        columns, *rows = ([row[place] for place in kept] for row in (self.columns, *self.rows))
        return Table(self.heading, columns, rows)


@dataclass
class Page:
    """What a report shows. Pictures are JPEG files in base 64, by their captions. Empty parts are left out."""

    title: str
    verdict: list[str]  # a paragraph each
    facts: dict[str, list[str]]  # lines on the dataset and the hardware, by their headings
    models: tuple[str, str] = ("Before", "After")
    tables: list[Table] = field(default_factory=list)
    charts: list[LineChart] = field(default_factory=list)
    curve: LineChart | None = None  # the score against the number of labels
    galleries: dict[str, list[Thumbnail]] = field(default_factory=dict)  # by their headings
    remarks: dict[str, str] = field(default_factory=dict)  # on some of those
    classes: list[ClassTables] = field(default_factory=list)
    neighbors: dict[str, list[NeighborRow]] = field(default_factory=dict)
    pictures: dict[str, dict[str, str]] = field(default_factory=dict)  # by the heading of their section
    settings: str = ""
    warnings: list[str] = field(default_factory=list)  # on whatever bears on the scores

    def render(self) -> str:
        """Return the HTML."""
        facts = {heading: [files.plain(line) for line in lines] for heading, lines in self.facts.items()}
        return _TEMPLATES.get_template("report.html.jinja").render(vars(self) | {"facts": facts})


def describe_hardware(dist_ctx: DistContext) -> list[str]:
    """Return lines on the devices and the software. Every rank must call this."""
    names = dist_ctx.all_gather_object(hardware.device_name(dist_ctx.device))
    devices = ", ".join(f"{count} x {name}" if count > 1 else name for name, count in Counter(names).items())
    return [devices, f"{platform.system()}, torch {torch.__version__}, dinov2_win {__version__}"]
