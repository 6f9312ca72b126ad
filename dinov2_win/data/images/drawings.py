"""Masks that are given as shapes, and are drawn when they are read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

BACKGROUND = "background"
UNLABELED_AREA = "__ignore__"  # as LabelMe calls what counts in no score


class Shape(NamedTuple):
    """An area of one class: a polygon, or else runs of pixels."""

    label: str
    points: Sequence[float] = ()  # x and y in turn, where the first pixel reaches from 0 to 1
    runs: Sequence[int] = ()  # down the columns, outside and inside in turn

    @property
    def area(self) -> float:
        """The number of its pixels."""
        x, y = np.reshape(self.points, (-1, 2)).T
        return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 + sum(self.runs[1::2])


class Drawing(NamedTuple):
    """The shapes on one image, each with the code of its class."""

    width: int
    height: int
    shapes: Sequence[tuple[int, Shape]]

    def draw(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        """Return the codes [height, width] in a window. Small shapes lie on top, so that a spot on a leaf shows."""
        codes = np.zeros((height, width), np.int32)
        for code, shape in sorted(self.shapes, key=lambda own: -own[1].area):
            if shape.runs:
                is_inside = np.repeat(np.arange(len(shape.runs)) % 2 == 1, shape.runs).reshape(self.width, -1).T
                is_inside = is_inside[top : top + height, left : left + width]
                codes[: len(is_inside), : is_inside.shape[1]][is_inside] = code
            else:
                _fill(codes, np.reshape(shape.points, (-1, 2)) - (left, top), code)
        return codes


def _fill(codes: np.ndarray, corners: np.ndarray, code: int) -> None:
    """Paint the pixels whose centers lie in a polygon. Pillow would add its outline, which swells small spots."""
    corners = corners - 0.5  # Whole numbers are now centers.
    left, top = np.ceil(corners.min(0)).clip(0, codes.shape[::-1]).astype(int)
    right, bottom = np.ceil(corners.max(0)).clip(0, codes.shape[::-1]).astype(int)
    (x0, y0), (x1, y1) = corners.T, np.roll(corners, 1, axis=0).T
    y = np.arange(top, bottom)[:, None]
    rows, edges = np.nonzero((y0 <= y) != (y1 <= y))
    x = x0[edges] + (top + rows - y0[edges]) * (x1 - x0)[edges] / (y1 - y0)[edges]

    # A pixel is inside if an odd number of edges cross its row to its left.
    crossings = np.zeros((bottom - top, right - left + 1), bool)
    np.logical_xor.at(crossings, (rows, np.ceil(x).clip(left, right).astype(int) - left), True)
    codes[top:bottom, left:right][np.logical_xor.accumulate(crossings, axis=1)[:, :-1]] = code
