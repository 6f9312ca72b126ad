"""A report: one HTML file that needs no scripts, no other files and no network. Its layout is in report.html.jinja."""

import platform
from collections import Counter
from dataclasses import dataclass, field

import jinja2
import torch

from dinov2_win import __version__
from dinov2_win.distributed.context import DistContext
from dinov2_win.system import files, hardware
from dinov2_win.visualization.charts import LineChart
from dinov2_win.visualization.samples import NeighborRow
from dinov2_win.visualization.tables import ClassTables

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("dinov2_win", "visualization"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


@dataclass
class Page:
    """What a report shows. Pictures are JPEG files in base 64, by their captions. Empty parts are left out."""

    title: str
    verdict: list[str]  # a paragraph each
    facts: dict[str, list[str]]  # lines on the dataset and the hardware, by their headings
    models: tuple[str, str] = ("Before", "After")
    charts: list[LineChart] = field(default_factory=list)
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
