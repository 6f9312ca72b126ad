"""The geometry of the report's line charts, which its template draws as inline SVG."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

_MAX_POINTS = 300
_COLORS = ("#1f5fbf", "#d9730d", "#2a9150", "#c2337c", "#7a4fc9", "#0f9aa8", "#8a6d3b", "#555555")
_TICKS = 5  # at most this many gaps on an axis, before it is widened to round numbers


class Tick(NamedTuple):
    """A mark on an axis."""

    position: float
    label: str


class Axis(NamedTuple):
    """A range between round numbers, laid out from the pixel `start` to the pixel `end`."""

    values: np.ndarray  # of the ticks
    start: float
    end: float

    @classmethod
    def covering(cls, values: np.ndarray, start: float, end: float, least_step: float = 0) -> "Axis":
        """Return the axis whose ticks are 1, 2 or 5 times a power of ten apart."""
        low, high = values.min(), values.max()
        span = max(high - low, abs(high) / 1000) or 1
        unit = 10 ** math.floor(math.log10(span / _TICKS))
        step = max(next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * _TICKS >= span), least_step)
        first = math.floor(low / step)
        return cls(step * np.arange(first, max(math.ceil(high / step), first + 1) + 1), start, end)

    def place(self, values: np.ndarray) -> np.ndarray:
        """Return the pixels at which `values` lie."""
        return np.interp(values, self.values[[0, -1]], [self.start, self.end]).round(1)

    def ticks(self) -> list[Tick]:
        """Return the marks."""
        return [Tick(position, f"{value:,.8g}") for position, value in zip(self.place(self.values), self.values)]


class Line(NamedTuple):
    """One series of a chart."""

    name: str
    points: list[tuple[float, float]]  # (x, y)
    band: list[tuple[float, float]]  # the outline of the 95% intervals, if there are any
    latest_value: float
    color: str


@dataclass(frozen=True)
class LineChart:
    """A metric over a run's steps, or another count. Positions are in SVG pixels, in which y grows downward."""

    # The size of the picture, and the edges of the plot within it.
    width: ClassVar[int] = 340
    height: ClassVar[int] = 200
    left: ClassVar[int] = 52
    right: ClassVar[int] = 316
    top: ClassVar[int] = 10
    bottom: ClassVar[int] = 160

    title: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    x_title: str

    @classmethod
    def of(cls, title: str, series: Sequence[Sequence[float]], x_title: str = "step") -> "LineChart":
        """Lay out (step, value) or (step, value, low, high). In a long series, neighboring entries are averaged."""
        return cls.of_several(title, {"": series}, x_title)

    @classmethod
    def of_several(
        cls, title: str, series: Mapping[str, Sequence[Sequence[float]]], x_title: str = "step"
    ) -> "LineChart":
        """Lay out several such series, by their names. Each keeps its color, even if some before it are empty."""
        tables = {name: _thinned(own) for name, own in series.items() if own}
        steps = np.concatenate([[0], *(table[0] for table in tables.values())])
        x_axis = Axis.covering(steps, cls.left, cls.right, least_step=1)
        y_axis = Axis.covering(np.concatenate([table[1:].ravel() for table in tables.values()]), cls.bottom, cls.top)
        colors = dict(zip(series, itertools.cycle(_COLORS)))
        lines = []
        for name, table in tables.items():
            x = x_axis.place(table[0]).tolist()
            y, *edges = y_axis.place(table[1:]).tolist()
            band = [*zip(x, edges[0]), *reversed(list(zip(x, edges[1])))] if edges else []
            lines.append(Line(name, list(zip(x, y)), band, series[name][-1][1], colors[name]))
        return cls(title, lines, x_axis.ticks(), y_axis.ticks(), x_title)


def _thinned(series: Sequence[Sequence[float]]) -> np.ndarray:
    groups = np.array_split(np.array(series), min(len(series), _MAX_POINTS))
    return np.array([group.mean(0) for group in groups]).T
