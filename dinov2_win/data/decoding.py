"""Turning any ordinary image file into upright 8-bit pixels [H, W, C], with the channels that the model takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dinov2_win.data.formats import Detail, read_image
from dinov2_win.data.source import Source, UnreadableImage

_PERCENTILES = (0.1, 99.9)


@dataclass(frozen=True)
class Decoding:
    """What `decode` should make of an image."""

    channels: int = 3
    value_range: Sequence[float] | None = None  # Black and white in a deeper image: one pair, or one for each channel.
    max_pixels: int = 120_000_000


def _full_detail(width: int, height: int) -> float:
    return 1.0


def decode(source: Source, decoding: Decoding, detail: Detail = _full_detail) -> np.ndarray:
    """Return an image as uint8 [H, W, C], or raise `UnreadableImage`.

    `detail` is called once, with the image's full size. A JPEG may come back as much smaller as its answer allows.
    """
    values, alpha = read_channels(source, decoding, detail)
    pixels = values if values.dtype == np.uint8 else _to_8_bits(values, decoding.value_range)
    if alpha is not None:
        over_white = pixels * alpha + 255 * (1 - alpha)
        pixels = over_white.round().astype(np.uint8)

    if pixels.shape[2] == decoding.channels:
        return pixels
    if decoding.channels == 1:
        gray = Image.fromarray(pixels).convert("L")
        return np.asarray(gray)[..., None]
    return pixels.repeat(3, axis=2)


def read_channels(
    source: Source, decoding: Decoding, detail: Detail = _full_detail
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return an image's values as they are stored [H, W, C], and any opacity [H, W, 1] from 0 to 1."""
    values, has_alpha = read_image(source, decoding.channels, decoding.max_pixels, detail)

    alpha = None
    if has_alpha and values.shape[2] != decoding.channels:  # A model that takes every channel gets this one as data.
        opaque = np.iinfo(values.dtype).max if np.issubdtype(values.dtype, np.integer) else 1
        alpha = np.clip(values[..., -1:] / np.float32(opaque), 0, 1)
        values = values[..., :-1]

    channels = values.shape[2]
    is_gray_and_rgb = {channels, decoding.channels} == {1, 3}  # `decode` converts between these.
    if channels != decoding.channels and not is_gray_and_rgb:
        raise UnreadableImage(f"it has {channels} bands, but the model takes {decoding.channels} (student.in_chans)")
    return values, alpha


def value_limits(values: np.ndarray) -> tuple[float, float]:
    """Return the range that holds all values but the outliers, so that a few hot pixels cannot flatten the rest."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        return 0.0, 1.0
    low, high = np.percentile(finite, _PERCENTILES)
    if low == high:
        low = finite.min()
        high = finite.max()
    if low == high:
        high = low + 1
    return float(low), float(high)


def subsample(values: np.ndarray, side: int) -> np.ndarray:
    """Keep evenly spaced rows and columns of an image: from `side` to twice as many of each, if it has enough."""
    height, width = values.shape[:2]
    row_step = max(1, height // side)
    column_step = max(1, width // side)
    return values[::row_step, ::column_step]


def _to_8_bits(values: np.ndarray, value_range: Sequence[float] | None) -> np.ndarray:
    """Map `value_range`, or else the image's own range, onto 0 to 255. NaN becomes black."""
    value_range = value_range or value_limits(subsample(values, side=256))
    limits = np.array(value_range, np.float32).reshape(-1, 2)  # [1 or C, 2]
    if len(limits) not in (1, values.shape[2]):
        limits = limits[:1]
    low, high = limits.T

    # All in place, since the image may be large.
    with np.errstate(all="ignore"):
        scaled = values.astype(np.float32)
        scaled -= low
        scaled *= 255 / (high - low)
        np.nan_to_num(scaled, copy=False)
        scaled.clip(0, 255, out=scaled)
        scaled.round(out=scaled)
        return scaled.astype(np.uint8)
