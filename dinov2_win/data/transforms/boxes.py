"""Where a random resized crop falls in its image. Training and the linear probe both use this."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

MAX_ASPECT = 4 / 3
_ATTEMPTS = 10


class Box(NamedTuple):
    """A rectangle, with its edges in Pillow's order."""

    left: float
    top: float
    right: float
    bottom: float

    @property
    def short_side(self) -> float:
        """Return the smaller of the width and the height."""
        return min(self.right - self.left, self.bottom - self.top)

    def scaled(self, x: float, y: float) -> "Box":
        """Return this box in an image that is `x` times as wide and `y` times as high."""
        return Box(self.left * x, self.top * y, self.right * x, self.bottom * y)


def random_box(rng: np.random.Generator, width: int, height: int, scale: Sequence[float]) -> Box:
    """Draw a box as torchvision's RandomResizedCrop does.

    Its share of the image's area is uniform in `scale`, and its aspect ratio is log-uniform from 3/4 to 4/3. If no
    attempt fits, return the largest central box with such a ratio.
    """
    min_scale, max_scale = scale
    # Each u is uniform from 0 to 1.
    for u_area, u_aspect, u_left, u_top in rng.random((_ATTEMPTS, 4)).tolist():
        area = width * height * (min_scale + u_area * (max_scale - min_scale))
        aspect = MAX_ASPECT ** (2 * u_aspect - 1)
        box_width = round(math.sqrt(area * aspect))
        box_height = round(math.sqrt(area / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            left = int(u_left * (width - box_width + 1))
            top = int(u_top * (height - box_height + 1))
            return Box(left, top, left + box_width, top + box_height)

    box_width = min(width, round(height * MAX_ASPECT))
    box_height = min(height, round(width * MAX_ASPECT))
    left = (width - box_width) // 2
    top = (height - box_height) // 2
    return Box(left, top, left + box_width, top + box_height)
