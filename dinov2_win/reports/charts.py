"""The geometry of the report's line charts, which its template draws as inline SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

_MAX_POINTS = 300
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
    points: list[tuple[float, float]]  # (x, y)
    band: list[tuple[float, float]]  # the outline of the 95% intervals, if there are any
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    latest_value: float
    x_title: str

    @classmethod
    def of(cls, title: str, series: Sequence[Sequence[float]], x_title: str = "step") -> "LineChart":
        """Lay out (step, value) or (step, value, low, high). In a long series, neighboring entries are averaged."""
        groups = np.array_split(np.array(series), min(len(series), _MAX_POINTS))
        table = np.array([group.mean(0) for group in groups]).T
        x_axis = Axis.covering(np.append(table[0], 0), cls.left, cls.right, least_step=1)
        y_axis = Axis.covering(table[1:], cls.bottom, cls.top)
        x = x_axis.place(table[0]).tolist()
        y, *edges = y_axis.place(table[1:]).tolist()
        band = [*zip(x, edges[0]), *reversed(list(zip(x, edges[1])))] if edges else []
        return cls(title, list(zip(x, y)), band, x_axis.ticks(), y_axis.ticks(), series[-1][1], x_title)
