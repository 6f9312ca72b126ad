"""Counting one file as several images: the frames of a scan or a stack, and the tiles of a large image."""

import contextlib
import dataclasses
import logging
import math

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.cache import cached_scan
from dinov2_win.data.datasets.dataset import Dataset, Selection
from dinov2_win.data.images.decoding import value_limits
from dinov2_win.data.images.formats import WHOLE_IMAGES_KEPT_BYTES, read_header, read_image
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage, Window
from dinov2_win.data.images.raw_image import Header, RawImage
from dinov2_win.errors import UserError
from dinov2_win.system.progress import Ticker

log = logging.getLogger(__name__)

MAX_TILES = 20_000_000
_CACHED_FROM_PIXELS = 1 << 20  # A smaller image is scanned about as quickly as a cached result is found.

_BLOCK_BYTES = 48 << 20
_BLOCK_HEIGHT = 1024  # A few of a TIFF's own tiles, so that few of those are decoded twice.
_ROWS_OF_A_TILE = 64  # that are looked at, at least
_SAMPLED_SIDE = 512  # for the range of the values
_MIN_DATA_SHARE = 0.5


def cut_into_pieces(
    files: Dataset, frame_counts: np.ndarray, settings: Data, channels: int, keeps_every_file: bool = False
) -> Dataset:
    """Return the images in `files`, for a model with this many `channels`.

    With `keeps_every_file`, an image keeps its blank tiles if it has no others: calm water may be a class.
    """
    frames = Frames(files, frame_counts) if (frame_counts > 1).any() else files
    images = _with_tiles(frames, settings, channels, keeps_every_file) if settings.tile_size else frames
    if not len(images):
        raise UserError(
            f"{files.description} has only {images.blank_tiles:,} blank or no-data tiles. To keep the blank ones, set "
            "data.min_tile_contrast=0."
        )
    return images


class Frames(Selection):
    """Each frame of the files that have several."""

    def __init__(self, files: Dataset, frame_counts: np.ndarray) -> None:
        super().__init__(files, np.repeat(np.arange(len(files)), frame_counts))
        self._frames = np.arange(len(self)) - np.repeat(frame_counts.cumsum() - frame_counts, frame_counts)

    def ref(self, index: int) -> ImageRef:
        frame = int(self._frames[index])
        whole = super().ref(index)
        return whole._replace(name=f"frame {frame} of {whole.name}", frame=frame)

    def position(self, index: int) -> dict[str, int]:
        return {"frame": int(self._frames[index])}


class Tiles(Selection):
    """Windows on larger images. An image that fits in one tile stays whole."""

    def __init__(
        self, images: Dataset, indices: np.ndarray, windows: np.ndarray, ranges: dict[int, list[float]]
    ) -> None:
        super().__init__(images, indices)
        self._windows = windows  # [tiles, 4], as the fields of `Window`. A width of 0 stands for the whole image.
        self._ranges = ranges  # of the deep images' values, so that all tiles of one are stretched alike

    def ref(self, index: int) -> ImageRef:
        whole = super().ref(index)
        window = Window(*self._windows[index].tolist())
        if not window.width:
            return whole
        name = f"the tile at ({window.left}, {window.top}) of {whole.name}"
        return whole._replace(name=name, window=window, value_range=self._ranges.get(int(self.indices[index])))

    def position(self, index: int) -> dict[str, int]:
        left, top = self._windows[index, :2].tolist()
        return super().position(index) | {"x": left, "y": top}

    def _identity(self) -> bytes:
        indices = self.indices.astype("<i8").tobytes()
        windows = self._windows.astype("<i4").tobytes()
        return bytes(self.base._identity()) + indices + windows


def _with_tiles(images: Dataset, settings: Data, channels: int, keeps_every_file: bool) -> Dataset:
    size = settings.tile_size
    headers = _headers_of_large_images(images, size, channels)
    total = sum(_tile_count(header, size) for header in headers.values())
    if total > MAX_TILES:
        raise UserError(
            f"{images.description} makes {total:,} tiles, and the limit is {MAX_TILES:,}. Raise data.tile_size."
        )
    _warn_of_slow_files(list(headers.values()))

    ticker = Ticker("Looking for blank tiles", "tiles", total)
    windows = {}
    ranges = {}
    unreadable = 0
    for index, header in headers.items():
        ref = images.ref(index)
        try:
            kept, ranges[index] = _scan(ref, header, settings, channels, ticker)
            if keeps_every_file and not kept:
                kept, _ = _scan(ref, header, dataclasses.replace(settings, min_tile_contrast=0), channels, ticker)
        except UnreadableImage:  # It stays whole, and is reported like any other when it is read.
            unreadable += _tile_count(header, size)
        else:
            windows[index] = _windows(np.array(kept, int), header, size)

    counts = np.ones(len(images), int)
    counts[list(windows)] = [len(of_image) for of_image in windows.values()]
    indices = np.repeat(np.arange(len(images)), counts)
    all_windows = np.zeros((len(indices), 4), np.int32)
    all_windows[np.isin(indices, list(windows))] = np.concatenate([np.zeros((0, 4)), *windows.values()])
    tiles = Tiles(images, indices, all_windows, ranges)
    tiles.blank_tiles = total - unreadable - sum(map(len, windows.values()))
    if len(tiles) and tiles.blank_tiles > total / 2:
        log.warning(
            "Most tiles of %s are left out as blank or no-data. See data.min_tile_contrast.", images.description
        )
    return tiles


def _headers_of_large_images(images: Dataset, size: int, channels: int) -> dict[int, Header]:
    headers = {}
    ticker = Ticker("Measuring", "images", len(images))
    for index in range(len(images)):
        ticker.advance()
        with contextlib.suppress(UnreadableImage):
            header = read_header(images.ref(index), channels)
            if max(header.width, header.height) > size:
                headers[index] = header
    return headers


def _scan(
    ref: ImageRef, header: Header, settings: Data, channels: int, ticker: Ticker
) -> tuple[list[int], list[float]]:
    def scan() -> tuple[list[int], list[float]]:
        return scan_tiles(ref, header, settings, channels, ticker)

    if header.width * header.height < _CACHED_FROM_PIXELS or not ref.path:
        return scan()
    details = (ref.offset, ref.frame, settings.tile_size, settings.min_tile_contrast, channels)
    return cached_scan("tiles", ref.path, details, scan)


def value_range_of(ref: ImageRef, header: Header, settings: Data, channels: int) -> list[float]:
    """Return black and white in a large image, as its tiles would have them."""
    settings = dataclasses.replace(settings, tile_size=settings.tile_size or _BLOCK_HEIGHT)
    return _scan(ref, header, settings, channels, Ticker(f"Measuring {ref.name}", "tiles"))[1]


def _tile_count(header: Header, size: int) -> int:
    return math.ceil(header.width / size) * math.ceil(header.height / size)


def _windows(tile_numbers: np.ndarray, header: Header, size: int) -> np.ndarray:
    """Tiles are numbered row by row. Those at the right and the bottom move inward, so that they are whole."""
    width = min(size, header.width)
    height = min(size, header.height)
    rows, columns = np.divmod(tile_numbers, math.ceil(header.width / size))
    lefts = np.minimum(columns * size, header.width - width)
    tops = np.minimum(rows * size, header.height - height)
    return np.stack([lefts, tops, np.full_like(lefts, width), np.full_like(lefts, height)], axis=1)


def _warn_of_slow_files(headers: list[Header]) -> None:
    slow = [header for header in headers if not header.has_windows]
    if sum(header.nbytes for header in slow) > WHOLE_IMAGES_KEPT_BYTES:
        log.warning(
            "%d large images must be decoded whole for each tile until that is cached, which is slow. Tiled TIFF "
            "files, outside any archive, are read in part.",
            len(slow),
        )


def scan_tiles(
    ref: ImageRef, header: Header, settings: Data, channels: int, ticker: Ticker
) -> tuple[list[int], list[float]]:
    """Return the numbers of the tiles to keep, counted row by row, and the values that are black and white.

    The image is read once, a block at a time.
    A tile is left out if most of it is no-data or transparent, or if each band spans too little of its own range.
    """
    size = settings.tile_size
    grid = (math.ceil(header.height / size), math.ceil(header.width / size))
    spans = np.zeros((*grid, max(header.bands, 3)), np.float32)
    data_shares = np.zeros(grid)
    step = max(1, max(header.width, header.height) // _SAMPLED_SIDE)
    samples = []
    for block in _blocks(header, size):
        raw = read_image(ref._replace(window=block), channels, settings.max_pixels)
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
