"""Resizing pixels, and reducing a large image to the resolution that its random crops can use.

The reduction is part of a run's recipe, and happens whether or not its result is cached.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from PIL import Image

from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.images.pixel_cache import cached_pixels
from dinov2_win.data.transforms.boxes import MAX_ASPECT, Box
from dinov2_win.system.disk_cache import DiskCache

# Stored runs repeat only while these stay as they are.
_REDUCED_FROM_PIXELS = 1 << 19  # Ordinary small photos are cropped as they are, as in the original.
_MOST_FRACTION = 0.75  # of the resolution; a slighter reduction is not worth resampling twice


class Resolution(NamedTuple):
    """The least that an image must keep, in pixels."""

    area: float
    short_side: float

    @classmethod
    def for_crops(cls, sizes_and_least_scales: Iterable[tuple[int, float]], margin: float) -> "Resolution":
        """Return that at which the smallest and thinnest `random_box` has `margin` times its crop's size."""
        sides = [(margin * size, scale) for size, scale in sizes_and_least_scales]
        return cls(max(MAX_ASPECT * side**2 / scale for side, scale in sides), max(side for side, _ in sides))

    def fraction_of(self, width: int, height: int) -> float:
        """Return the share of an image's resolution that this is."""
        return max(math.sqrt(self.area / (width * height)), self.short_side / min(width, height))


def cached_reduction(ref: ImageRef, decoding: Decoding, needed: Resolution, cache: DiskCache | None) -> np.ndarray:
    """Return `decode_reduced`, from the `cache` if it is there."""
    return cached_pixels(cache, [ref], (decoding, needed), lambda: decode_reduced(ref, decoding, needed))


def decode_reduced(ref: ImageRef, decoding: Decoding, needed: Resolution) -> np.ndarray:
    """Return an image as `decode` does, but a large one at the `needed` resolution."""
    full_sizes = []

    def detail(width: int, height: int) -> float:
        full_sizes.append(width * height)
        return needed.fraction_of(width, height)

    pixels = decode(ref, decoding, detail)
    return reduce(pixels, needed, full_pixels=full_sizes[0])


def reduce(pixels: np.ndarray, needed: Resolution, full_pixels: int) -> np.ndarray:
    """Resize [H, W, C] to the `needed` resolution, if its file has many pixels, and it has clearly more than that."""
    height, width = pixels.shape[:2]
    fraction = needed.fraction_of(width, height)
    if full_pixels <= _REDUCED_FROM_PIXELS or fraction > _MOST_FRACTION:
        return pixels
    return resize(pixels, (math.ceil(fraction * width), math.ceil(fraction * height)))


def resize(pixels: np.ndarray, size: tuple[int, int], box: Box | None = None) -> np.ndarray:
    """Resize [H, W, C], or its part inside `box`, to `size` (width, height) with Pillow's bicubic interpolation."""
    if pixels.shape[2] == 3:  # Pillow takes RGB at once, and any other channels one at a time.
        return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC, box))
    planes = np.moveaxis(pixels, 2, 0)
    return np.dstack([np.asarray(Image.fromarray(own).resize(size, Image.Resampling.BICUBIC, box)) for own in planes])
