"""Where a random resized crop falls."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_ASPECT = 4 / 3


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def short_side(self) -> float:
        return min(self.right - self.left, self.bottom - self.top)

    def scaled(self, x: float, y: float) -> "Box":
        return Box(self.left * x, self.top * y, self.right * x, self.bottom * y)


def random_box(rng: np.random.Generator, width: int, height: int, scale: Sequence[float]) -> Box:
    """A box whose share of the area lies in `scale`. If ten attempts do not fit, the largest central one."""
    for u_area, u_aspect, u_left, u_top in rng.random((10, 4)).tolist():
        area = width * height * (scale[0] + u_area * (scale[1] - scale[0]))
        aspect = _ASPECT ** (2 * u_aspect - 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = int(u_left * (width - w + 1)), int(u_top * (height - h + 1))
            break
    else:
        w, h = min(width, round(height * _ASPECT)), min(height, round(width * _ASPECT))
        left, top = (width - w) // 2, (height - h) // 2
    return Box(left, top, left + w, top + h)
