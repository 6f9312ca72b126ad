"""Counting one file as several images: the frames of a scan or a stack, and the tiles of a large image."""

import dataclasses
import logging
import math

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.cache import cached_scan
from dinov2_win.data.datasets.dataset import Dataset, Selection
from dinov2_win.data.datasets.tile_scan import scan_tiles
from dinov2_win.data.formats import WHOLE_IMAGES_KEPT_BYTES, read_header
from dinov2_win.data.raw_image import Header
from dinov2_win.data.source import Source, UnreadableImage, Window
from dinov2_win.errors import UserError
from dinov2_win.system.progress import Ticker

log = logging.getLogger(__name__)

MAX_TILES = 20_000_000
_CACHED_FROM_PIXELS = 1 << 20  # A smaller image is scanned about as quickly as a cached result is found.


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

    def source(self, index: int) -> Source:
        frame = int(self._frames[index])
        whole = super().source(index)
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

    def source(self, index: int) -> Source:
        whole = super().source(index)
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
        source = images.source(index)
        try:
            kept, ranges[index] = _scan(source, header, settings, channels, ticker)
            if keeps_every_file and not kept:
                kept, _ = _scan(source, header, dataclasses.replace(settings, min_tile_contrast=0), channels, ticker)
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
        header = _header_or_none(images.source(index), channels)
        if header and max(header.width, header.height) > size:
            headers[index] = header
    return headers


def _header_or_none(source: Source, channels: int) -> Header | None:
    try:
        return read_header(source, channels)
    except UnreadableImage:
        return None


def _scan(
    source: Source, header: Header, settings: Data, channels: int, ticker: Ticker
) -> tuple[list[int], list[float]]:
    def scan() -> tuple[list[int], list[float]]:
        return scan_tiles(source, header, settings, channels, ticker)

    if header.width * header.height < _CACHED_FROM_PIXELS:
        return scan()
    details = (source.offset, source.frame, settings.tile_size, settings.min_tile_contrast, channels)
    return cached_scan("tiles", source.path, details, scan)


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
            "%d large images must be decoded whole for each of their tiles, which is slow. Tiled TIFF files, outside "
            "any archive, are read in part.",
            len(slow),
        )
