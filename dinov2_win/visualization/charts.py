"""The geometry of the report's line charts, which its template draws as inline SVG."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

_MAX_POINTS = 300


@dataclass(frozen=True)
class LineChart:
    """A metric over the steps of a run. Positions are in SVG pixels, in which y grows downward."""

    # The size of the picture, and the edges of the plot within it.
    width: ClassVar[int] = 340
    height: ClassVar[int] = 170
    left: ClassVar[int] = 52
    right: ClassVar[int] = 330
    top: ClassVar[int] = 10
    bottom: ClassVar[int] = 148

    title: str
    points: list[tuple[float, float]]  # (x, y)
    first_step: float
    last_step: float
    lowest_value: float
    highest_value: float
    latest_value: float

    @classmethod
    def of(cls, title: str, series: list[tuple[float, float]]) -> "LineChart":
        """Lay out a series of (step, value). In a long one, neighboring entries are averaged."""
        groups = np.array_split(np.array(series), min(len(series), _MAX_POINTS))
        steps, values = np.array([group.mean(0) for group in groups]).T
        x = _rescale(steps, cls.left, cls.right)
        y = _rescale(values, cls.bottom, cls.top)
        _, latest_value = series[-1]
        return cls(
            title=title,
            points=list(zip(x, y)),
            first_step=steps.min(),
            last_step=steps.max(),
            lowest_value=values.min(),
            highest_value=values.max(),
            latest_value=latest_value,
        )


def _rescale(values: np.ndarray, start: float, end: float) -> np.ndarray:
    """Map the lowest value to `start` and the highest to `end`. If all are equal, they map to `start`."""
    span = values.max() - values.min()
    fractions = (values - values.min()) / (span if span > 0 else 1)
    return start + fractions * (end - start)
