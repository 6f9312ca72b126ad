"""Going through a large image once, a block at a time, to find the tiles that show something."""

import math

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.decoding import value_limits
from dinov2_win.data.formats import read_image
from dinov2_win.data.raw_image import Header, RawImage
from dinov2_win.data.source import Source, Window
from dinov2_win.system.progress import Ticker

_BLOCK_BYTES = 48 << 20
_BLOCK_HEIGHT = 1024  # A few of a TIFF's own tiles, so that few of those are decoded twice.
_ROWS_OF_A_TILE = 64  # that are looked at, at least
_SAMPLED_SIDE = 512  # for the range of the values
_MIN_DATA_SHARE = 0.5


def scan_tiles(
    source: Source, header: Header, settings: Data, channels: int, ticker: Ticker
) -> tuple[list[int], list[float]]:
    """Return the numbers of the tiles to keep, counted row by row, and the values that are black and white.

    A tile is left out if most of it is no-data or transparent, or if each band spans too little of its own range.
    """
    size = settings.tile_size
    grid = (math.ceil(header.height / size), math.ceil(header.width / size))
    spans = np.zeros((*grid, max(header.bands, 3)), np.float32)
    data_shares = np.zeros(grid)
    step = max(1, max(header.width, header.height) // _SAMPLED_SIDE)
    samples = []
    for block in _blocks(header, size):
        raw = read_image(source._replace(window=block), channels, settings.max_pixels)
        sample = _with_gaps(raw, raw.values[::step, ::step])
        samples.append(sample[sample.any(axis=2)])  # A border of zeros is a gap, even where no tag says so.
        for top in range(0, block.height, size):
            band = _with_gaps(raw, raw.values[top : top + size : max(1, size // _ROWS_OF_A_TILE)])
            starts = np.arange(0, block.width, size)
            tiles = ((block.top + top) // size, (block.left + starts) // size)
            spans[(*tiles, slice(band.shape[2]))], data_shares[tiles] = _measure(band, starts)
            ticker.advance(len(starts))

    values = np.concatenate(samples)  # [pixels, C]
    stated = raw.value_range or ((0, 255) if raw.values.dtype == np.uint8 else None)
    low, high = stated or value_limits(values)
    band_spans = np.array([np.ptp(stated or value_limits(band)) for band in values.T])
    has_contrast = (spans[..., : len(band_spans)] >= settings.min_tile_contrast * band_spans).any(axis=2)
    return np.flatnonzero(has_contrast & (data_shares >= _MIN_DATA_SHARE)).tolist(), [low, high]


def _blocks(header: Header, size: int) -> list[Window]:
    """Cover the image with windows that each hold whole tiles."""
    height = max(_BLOCK_HEIGHT // size, 1) * size
    bytes_per_column = height * header.nbytes / (header.width * header.height)
    width = max(int(_BLOCK_BYTES / bytes_per_column) // size, 1) * size
    if not header.has_windows:  # It is decoded whole in any case.
        width, height = header.width, header.height
    return [
        Window(left, top, min(width, header.width - left), min(height, header.height - top))
        for top in range(0, header.height, height)
        for left in range(0, header.width, width)
    ]


def _with_gaps(raw: RawImage, values: np.ndarray) -> np.ndarray:
    """Return a part of the image's `values` without any opacity, and with NaN where there is no data."""
    values = raw.with_nan(values)
    if not raw.has_alpha:
        return values
    return np.where(values[..., -1:] == 0, np.float32("nan"), values[..., :-1])


def _measure(band: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for the tiles of a `band` [rows, W, C], the span of each channel and the share that has data."""
    highest = np.fmax.reduceat(np.fmax.reduce(band), starts).astype(float)  # [tiles, C]; fmax passes over NaN.
    lowest = np.fmin.reduceat(np.fmin.reduce(band), starts)
    with np.errstate(invalid="ignore"):
        spans = np.nan_to_num(highest - lowest)
    if band.dtype.kind != "f":
        return spans, np.ones(len(starts))
    has_data = np.isfinite(band).any(axis=2).mean(axis=0)  # [W]
    return spans, np.add.reduceat(has_data, starts) / np.diff([*starts, len(has_data)])
