"""Turning any ordinary image file into upright 8-bit pixels [H, W, C], with the channels that the model takes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from dinov2_win.config.schema import Data
from dinov2_win.data.images.formats import Detail, full_detail, read_image
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage
from dinov2_win.data.images.raw_image import RawImage

_PERCENTILES = (0.1, 99.9)
_BAND_VALUES = 1 << 22  # that are converted at a time, so that a large image is never held in floats
_SHRUNK_FROM_PIXELS = 1 << 25
_SHRINKING_MARGIN = 2  # times the resolution that is needed


@dataclass(frozen=True)
class Decoding:
    """What `decode` should make of an image."""

    channels: int = 3
    value_range: Sequence[float] | None = None  # Black and white in a deeper image: one pair, or one for each channel.
    max_pixels: int = Data.max_pixels


def decode(ref: ImageRef, decoding: Decoding, detail: Detail = full_detail) -> np.ndarray:
    """Return an image as uint8 [H, W, C], or raise `UnreadableImage`.

    `detail` is called once, with the image's full size. A JPEG, or a huge image of any format, may come back as much
    smaller as its answer allows.
    """
    fractions: list[float] = []

    def noting_detail(width: int, height: int) -> float:
        if not fractions:  # The file is read again if its drive goes away meanwhile.
            fractions.append(detail(width, height))
        return fractions[0]

    raw = _read_for(ref, decoding, noting_detail)
    if raw.curve and not decoding.value_range:
        raw = raw._replace(values=raw.curve(raw.values))
    height, width, bands = raw.values.shape
    limits = None if raw.values.dtype == np.uint8 else _limits(raw, decoding.value_range or ref.value_range)
    factor = 1
    if height * width > _SHRUNK_FROM_PIXELS:
        factor = max(int(1 / (_SHRINKING_MARGIN * fractions[0])), 1)

    rows = max(_BAND_VALUES // (width * bands * factor), 1) * factor
    parts = [shrunk(_to_pixels(raw, slice(top, top + rows), limits), factor) for top in range(0, height, rows)]
    del raw
    pixels = parts[0] if len(parts) == 1 else np.concatenate(parts)

    if pixels.shape[2] == decoding.channels:
        return pixels
    if decoding.channels == 1:
        gray = Image.fromarray(pixels).convert("L")
        return np.asarray(gray)[..., None]
    return pixels.repeat(3, axis=2)


def gaps_in(ref: ImageRef, channels: int, max_pixels: int) -> np.ndarray:
    """Return where an image has no data in any band, or is transparent, as [H, W]."""
    raw = _read_for(ref, Decoding(channels, max_pixels=max_pixels), full_detail)
    is_gap = np.isnan(raw.with_nan(raw.values[..., :-1] if raw.has_alpha else raw.values)).all(2)
    return is_gap | (raw.values[..., -1] == 0) if raw.has_alpha else is_gap


def sample_values(ref: ImageRef, decoding: Decoding, side: int) -> RawImage:
    """Return an image with a `subsample` of its values as they are stored, without any opacity."""
    raw = _read_for(ref, decoding, full_detail)
    return raw._replace(values=_sample(raw, side).copy())  # A view would keep the whole image alive.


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


def _read_for(ref: ImageRef, decoding: Decoding, detail: Detail) -> RawImage:
    """Read an image, and refuse it if its channels do not suit the model."""
    raw = read_image(ref, decoding.channels, decoding.max_pixels, detail)
    if raw.values.shape[2] == decoding.channels:  # A model that takes every channel gets any opacity as data.
        raw = raw._replace(has_alpha=False)
    channels = raw.values.shape[2] - 1 if raw.has_alpha else raw.values.shape[2]
    is_gray_and_rgb = {channels, decoding.channels} == {1, 3}  # `decode` converts between these.
    if channels != decoding.channels and not is_gray_and_rgb:
        raise UnreadableImage(f"it has {channels} bands, but the model takes {decoding.channels} (student.in_chans)")
    return raw


def _sample(raw: RawImage, side: int) -> np.ndarray:
    values = subsample(raw.values[..., :-1] if raw.has_alpha else raw.values, side)
    return values if values.dtype == np.uint8 else raw.with_nan(values)


def _limits(raw: RawImage, given: Sequence[float] | None) -> np.ndarray:
    """Return black and white [1 or C, 2]: as `given`, or as the file says, or else from the image's own values."""
    sample = _sample(raw, side=256)
    limits = np.array(given or raw.value_range or value_limits(sample), np.float32).reshape(-1, 2)
    return limits if len(limits) == sample.shape[2] else limits[:1]


def _to_pixels(raw: RawImage, rows: slice, limits: np.ndarray | None) -> np.ndarray:
    """Return some rows in 8 bits. Gaps become black, and transparent parts white."""
    stored = raw.values[rows]
    values = stored[..., :-1] if raw.has_alpha else stored
    if limits is None:
        pixels = 255 - values if raw.is_inverted else values
    else:
        black, white = limits.T[::-1] if raw.is_inverted else limits.T
        with np.errstate(all="ignore"):
            scaled = (raw.with_nan(values).astype(np.float32) - black) * (255 / (white - black))
            pixels = np.nan_to_num(scaled).clip(0, 255).round().astype(np.uint8)
    if not raw.has_alpha:
        return pixels
    opaque = np.iinfo(stored.dtype).max if np.issubdtype(stored.dtype, np.integer) else 1
    alpha = np.clip(stored[..., -1:] / np.float32(opaque), 0, 1)
    return (pixels * alpha + 255 * (1 - alpha)).round().astype(np.uint8)


def shrunk(pixels: np.ndarray, factor: int) -> np.ndarray:
    """Return the mean of each square of `factor` x `factor` pixels."""
    if factor == 1:
        return pixels
    return np.dstack([np.asarray(Image.fromarray(plane).reduce(factor)) for plane in np.moveaxis(pixels, 2, 0)])
