"""Reading gray, RGB and multi-band TIFF files through tifffile, whole or by window."""

import contextlib
import functools
import itertools
import math
import os
import struct
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from dinov2_win.data.images.image_ref import Recent, Window
from dinov2_win.data.images.raw_image import (
    NEEDS_TRANSPOSE,
    ORIENTATION_TAG,
    UPRIGHT,
    Header,
    RawImage,
    check_size,
    upright,
)

if TYPE_CHECKING:
    import tifffile

MAGIC = (b"II*", b"MM\0*", b"II+", b"MM\0+")

_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
GDAL_NODATA_TAG = 42113
_MAX_SEGMENT_PIXELS = 1 << 24  # A larger strip or tile is as good as the whole image.
_READ_AHEAD_BYTES = 16 << 20
_TAG_BYTES = 12
_MOST_UNNAMED_BANDS = 16  # More pages on an axis without a name are slices, unless the model takes as many bands.


class _Layout(NamedTuple):
    """How a file's pages make up its images."""

    pages: np.ndarray  # [frames, pages of each]: their numbers in the file
    whole_shape: tuple[int, ...] | None = None  # of an image whose rows are the pages


_recent_layouts: Recent[_Layout] = Recent(64)  # Finding one may take a look at every page.


@contextlib.contextmanager
def open_tiff(file: BinaryIO, key: Hashable, channels: int, frame: int = 0) -> Iterator["TiffImage"]:
    """Open one frame of the TIFF that `key` stands for. The model's `channels` tell a multi-band image from a stack."""
    import tifffile

    with tifffile.TiffFile(file, name="image.tif") as tiff:
        read = functools.partial(_read_layout, tiff, channels)
        yield TiffImage(tiff, _recent_layouts.get((key, channels), read) if frame else read(), frame)


def geo_tags(file: BinaryIO) -> list[Any]:
    """Return a file's tags on its scale, its position and its coordinate system."""
    import tifffile

    with tifffile.TiffFile(file, name="image.tif") as tiff:
        return [
            (tag.code, tag.dtype, tag.count, tag.value, True) for tag in tiff.pages.first.tags if tag.code in _GEO_TAGS
        ]


def has_one_page(file: BinaryIO) -> bool:
    """Return whether a classic TIFF's first directory is its last. That is a hundred times as quick as opening it."""
    start = file.read(8)
    if not start.startswith(MAGIC[:2]):
        return False
    order = "<" if start.startswith(b"II") else ">"
    file.seek(struct.unpack(f"{order}I", start[4:])[0])
    (tags,) = struct.unpack(f"{order}H", file.read(2))
    file.seek(_TAG_BYTES * tags, os.SEEK_CUR)
    return not any(file.read(4))


class TiffImage:
    """One plane of a file, with all its channels, whether they are interleaved or each has a plane or a page."""

    def __init__(self, tiff: "tifffile.TiffFile", layout: _Layout, frame: int) -> None:
        from tifffile import COMPRESSION, PHOTOMETRIC

        self._tiff = tiff
        self._first = page = tiff.pages.first
        self._frames = len(layout.pages)
        self._orientation = int(page.tags.valueof(ORIENTATION_TAG, UPRIGHT))
        self._is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample > 8
        is_direct = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and page.bitspersample >= 8
        self.is_plain = is_direct or self._is_inverted  # Pillow knows palettes, CMYK and the like better.

        self._rows_are_pages = layout.whole_shape is not None
        self._page_numbers = layout.pages[frame if self._frames > 1 else 0].tolist()
        self.first_page_number = self._page_numbers[0]
        planes, _, height, width, samples = page.shaped
        bands = len(self._page_numbers) * planes * samples
        self._shape = layout.whole_shape or (height, width, bands)

        is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG  # as in slides
        has_small_parts = page.is_final or math.prod(self._segment_shape()) <= _MAX_SEGMENT_PIXELS
        is_as_stored = self._orientation == UPRIGHT and not self._rows_are_pages and page.imagedepth == 1
        self.has_windows = (is_direct or is_jpeg) and has_small_parts and is_as_stored

    @property
    def header(self) -> Header:
        """Return the image's size and depth."""
        height, width, bands = self._shape
        if self._orientation in NEEDS_TRANSPOSE:
            width, height = height, width
        return Header(
            width, height, bands, self._first.bitspersample, self._frames, self.has_windows, self._orientation
        )

    def read(self, max_pixels: int) -> RawImage:
        """Read the whole image."""
        height, width, bands = self._shape
        check_size(width, height, bands, max_pixels)
        if self._rows_are_pages:
            values = self._tiff.series[0].asarray(maxworkers=1)
        else:
            planes = np.empty((len(self._page_numbers), *self._first.shaped), self._first.dtype)
            for page, out in zip(self._pages(), planes):
                page.asarray(out=out, squeeze=False, maxworkers=1, buffersize=_READ_AHEAD_BYTES)
            values = _channels_last(planes[:, :, 0])
        if self._is_inverted:
            np.subtract(values.max(), values, out=values)
        return self._raw(upright(values, self._orientation))

    def read_window(self, window: Window) -> RawImage:
        """Read a part of an image that `has_windows`, and decode only the strips or tiles that it touches."""
        planes, *_, samples = self._first.shaped
        values = np.zeros((len(self._page_numbers), planes, window.height, window.width, samples), self._first.dtype)
        copy_window = self._copy_rows if self._first.is_final else self._copy_segments
        for page, of_page in zip(self._pages(), values):
            for plane, out in enumerate(of_page):
                copy_window(page, plane, window, out)
        return self._raw(_channels_last(values))

    def _copy_rows(self, page: Any, plane: int, window: Window, out: np.ndarray) -> None:
        """Uncompressed values lie one after the other, however long the strips are."""
        height, width, _ = self._shape
        file = self._tiff.filehandle
        stored_type = out.dtype.newbyteorder(self._tiff.byteorder)
        for y, row in enumerate(out, start=window.top):
            file.seek(page.dataoffsets[0] + ((plane * height + y) * width + window.left) * row[0].nbytes)
            row[:] = np.frombuffer(file.read(row.nbytes), stored_type).reshape(row.shape)

    def _copy_segments(self, page: Any, plane: int, window: Window, out: np.ndarray) -> None:
        height, width, _ = self._shape
        segment_height, segment_width = self._segment_shape()
        rows = range(window.top // segment_height, math.ceil(window.bottom / segment_height))
        columns = range(window.left // segment_width, math.ceil(window.right / segment_width))
        file = self._tiff.filehandle
        for row, column in itertools.product(rows, columns):
            number = (plane * math.ceil(height / segment_height) + row) * math.ceil(width / segment_width) + column
            top = row * segment_height - window.top
            left = column * segment_width - window.left
            target = out[max(top, 0) : top + segment_height, max(left, 0) : left + segment_width]
            if not page.databytecounts[number]:  # A sparse file leaves out what is empty.
                target[:] = self._first.nodata
                continue
            file.seek(page.dataoffsets[number])
            encoded = file.read(page.databytecounts[number])
            (segment,), *_ = page.keyframe.decode(
                encoded, number, jpegtables=page.jpegtables, jpegheader=page.keyframe.jpegheader
            )
            target[:] = segment[max(-top, 0) :, max(-left, 0) :][: target.shape[0], : target.shape[1]]

    def _pages(self) -> list[Any]:
        return [self._tiff.pages[number] for number in self._page_numbers]

    def _segment_shape(self) -> tuple[int, int]:
        page = self._first
        return (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, page.imagewidth)

    def _raw(self, values: np.ndarray) -> RawImage:
        has_alpha = values.shape[2] in (2, 4) and any(self._first.extrasamples)
        # tifffile's own `nodata` is 0 both without the tag, and for a value that was rounded out of range.
        text = str(self._first.tags.valueof(GDAL_NODATA_TAG, ""))
        nodata = None
        with contextlib.suppress(ValueError):
            nodata = float(text.replace(",", "."))
        return RawImage(values, has_alpha, nodata)


def _read_layout(tiff: "tifffile.TiffFile", channels: int) -> _Layout:
    """In tifffile's names of axes, C is channels, S a pixel's samples, Z slices, T times, and Q is unknown.

    Pages are also channels if their number fits a multi-band model. Slices and times never become red, green and blue.
    """
    series = tiff.series[0]
    axes, shape = series.axes, series.shape
    only_first = np.zeros((1, 1), int)
    if axes == "QYX" and shape[0] > shape[2]:  # [H, W, C], saved without a word on its axes, becomes H pages of W x C.
        return _Layout(only_first, shape)
    leading = axes[: len(axes) - len(tiff.pages.first.shape)]
    counts = shape[: len(leading)]
    if not leading and len(tiff.series) > 1 and all(own.shape == shape for own in tiff.series):  # written one by one
        return _Layout(np.array([[own.keyframe.index] for own in tiff.series]))
    if not leading or len(series.pages) < math.prod(counts):
        return _Layout(only_first)

    pages = np.array([page.index if page else 0 for page in series.pages]).reshape(counts)
    if "S" in axes:
        return _Layout(pages.reshape(-1, 1))
    if "C" in leading:
        return _Layout(np.moveaxis(pages, leading.index("C"), -1).reshape(-1, counts[leading.index("C")]))
    fits = counts == (channels,) and not (leading in "ZT" and channels == 3)
    are_bands = fits or (leading == "Q" and (counts[0] <= _MOST_UNNAMED_BANDS or channels not in (1, 3)))
    return _Layout(pages.reshape((1, -1) if are_bands else (-1, 1)))


def _channels_last(planes: np.ndarray) -> np.ndarray:
    """Turn [pages, planes, H, W, samples] into [H, W, C]. Only one of those three is ever above 1, so it is a view."""
    return planes.transpose(2, 3, 0, 1, 4).reshape(*planes.shape[2:4], -1)
