"""Reading image file formats, with values as they are stored.

Pillow reads most files. It would lose bits or channels of 16-bit color PNGs and of many TIFFs, so those go to
imagecodecs and tifffile.
"""

import contextlib
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np
from PIL import Image

from dinov2_win.data.availability import DataUnreachable, check_reachable
from dinov2_win.data.source import Source, UnreadableImage, open_image_bytes

if TYPE_CHECKING:
    import tifffile

EXTENSIONS = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm"}
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_TIFF_MAGIC = (b"II", b"MM")

# The positions of two bytes in a PNG's header.
_PNG_BIT_DEPTH = 24
_PNG_COLOR_TYPE = 25

# The EXIF orientations, by what turns an image upright.
_ORIENTATION_TAG = 274
_UPRIGHT = 1
_NEEDS_TRANSPOSE = (5, 6, 7, 8)
_NEEDS_VERTICAL_FLIP = (3, 4, 7, 8)
_NEEDS_HORIZONTAL_FLIP = (2, 3, 6, 7)

# Takes an image's upright width and height, and returns the smallest fraction of that resolution which is enough.
Detail = Callable[[int, int], float]


class RawImage(NamedTuple):
    """An upright image, with the number type and the channels of its file."""

    values: np.ndarray  # [H, W, channels]
    has_alpha: bool  # Whether the last channel is opacity.


def read_image(source: Source, channels: int, max_pixels: int, detail: Detail) -> RawImage:
    """Read one image, or raise `UnreadableImage`. `detail` is called once, and a JPEG may shrink as far as it allows.

    `channels` is the number that the model takes, which tells a multi-band TIFF from a stack of pictures.
    """
    if source.pixels is not None:
        height, width = source.pixels.shape
        detail(width, height)
        return RawImage(source.pixels[..., None], has_alpha=False)
    try:
        with _decoders_without_guards(), open_image_bytes(source) as file:
            return _read_file(file, channels, max_pixels, detail)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("it is empty, or not an image") from error
    except DataUnreachable:
        raise
    except Exception as error:  # Decoders raise nearly anything on corrupt input.
        check_reachable(source.container)
        raise UnreadableImage(str(error) or type(error).__name__) from error


@contextlib.contextmanager
def _decoders_without_guards() -> Iterator[None]:
    """Lift Pillow's size limit and silence the decoders, since we report both kinds of trouble ourselves.

    These settings belong to the whole process, which may be the caller's, so they last only while we decode.
    """
    tiff_log = logging.getLogger("tifffile")
    previous_limit = Image.MAX_IMAGE_PIXELS
    was_disabled = tiff_log.disabled
    Image.MAX_IMAGE_PIXELS = None
    tiff_log.disabled = True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous_limit
        tiff_log.disabled = was_disabled


def _read_file(file: BinaryIO, channels: int, max_pixels: int, detail: Detail) -> RawImage:
    """Choose the decoder by the file's content, since extensions are often wrong."""
    header = file.read(_PNG_COLOR_TYPE + 1)
    file.seek(0)
    raw = _read_tiff(file, channels, max_pixels) if header.startswith(_TIFF_MAGIC) else None

    if raw is None:
        file.seek(0)
        image = Image.open(file, formats=_PILLOW_FORMATS)
        _check_size(image.width, image.height, channels=1, max_pixels=max_pixels)
        orientation = _orientation(image)
        if image.format in ("JPEG", "MPO"):
            return _read_jpeg(image, orientation, detail)
        if image.format == "PNG" and header[_PNG_BIT_DEPTH] == 16 and header[_PNG_COLOR_TYPE] != 0:  # 0 is gray.
            raw = _read_16_bit_png(file, orientation)
        else:
            raw = _read_with_pillow(image, orientation)

    height, width = raw.values.shape[:2]
    detail(width, height)
    return raw


def _read_jpeg(image: Image.Image, orientation: int, detail: Detail) -> RawImage:
    """Decode at a half, a quarter or an eighth of the resolution if that is enough, which is much faster."""
    if orientation in _NEEDS_TRANSPOSE:
        fraction = detail(image.height, image.width)
    else:
        fraction = detail(image.width, image.height)
    image.draft(None, (math.ceil(image.width * fraction), math.ceil(image.height * fraction)))
    return _read_with_pillow(image, orientation)


def _read_with_pillow(image: Image.Image, orientation: int) -> RawImage:
    mode = _plain_mode(image)
    if image.mode != mode:
        image = image.convert(mode)
    values = np.atleast_3d(np.asarray(image))
    return RawImage(_upright(values, orientation), has_alpha=mode == "RGBA")


def _plain_mode(image: Image.Image) -> str:
    """Return the Pillow mode that keeps an image's content, without a palette or an unusual color model."""
    if image.mode.startswith(("I", "F")):  # Gray, with more than 8 bits.
        return image.mode
    if image.has_transparency_data:
        return "RGBA"
    return "L" if image.mode in ("1", "L") else "RGB"


def _read_16_bit_png(file: BinaryIO, orientation: int) -> RawImage:
    import imagecodecs

    file.seek(0)
    values = imagecodecs.png_decode(file.read())
    return RawImage(_upright(values, orientation), has_alpha=values.shape[2] in (2, 4))


def _read_tiff(file: BinaryIO, channels: int, max_pixels: int) -> RawImage | None:
    """Read a gray, RGB or multi-band TIFF. Return None for palettes, CMYK and the like, which Pillow knows better."""
    import tifffile

    with tifffile.TiffFile(file, name="image.tif") as tiff:
        page = tiff.pages.first
        is_deep = page.bitspersample > 8
        is_inverted = page.photometric == tifffile.PHOTOMETRIC.MINISWHITE
        is_plain = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
        if page.bitspersample < 8 or not (is_plain or (is_inverted and is_deep)):
            return None

        values = _read_tiff_values(tiff, channels, max_pixels)
        if is_deep and page.nodata:
            values = np.where(values == page.nodata, np.float32("nan"), values)
        if is_inverted:
            values = values.max() - values
        has_alpha = values.shape[2] in (2, 4) and any(page.extrasamples)
        orientation = int(page.tags.valueof(_ORIENTATION_TAG, _UPRIGHT))
        return RawImage(_upright(values, orientation), has_alpha)


def _read_tiff_values(tiff: "tifffile.TiffFile", channels: int, max_pixels: int) -> np.ndarray:
    """Return [H, W, channels], whether the file interleaves its channels or gives each a plane or a page.

    In tifffile's names for axes, S is the samples of a pixel, C is channels, and Q is unknown.
    """
    page = tiff.pages.first
    series = tiff.series[0]

    # Pages are channels if the file says so, or if their number fits. Of any other stack, only the first page counts.
    is_stack = len(series.shape) == 3 and "S" not in series.axes
    pages_are_channels = is_stack and (series.axes[0] in "CQ" or series.shape[0] == channels)
    if pages_are_channels:
        shape = series.shape
        channels_first = shape[0] <= shape[2]
    else:
        shape = page.shape
        channels_first = len(shape) == 3 and page.axes[0] == "S"

    if channels_first:
        stored_channels, height, width = shape
    else:
        height, width = shape[:2]
        stored_channels = shape[2] if len(shape) > 2 else 1
    _check_size(width, height, stored_channels, max_pixels)

    values = series.asarray(maxworkers=1) if pages_are_channels else page.asarray(maxworkers=1)
    return np.moveaxis(values, 0, 2) if channels_first else np.atleast_3d(values)


def _check_size(width: int, height: int, channels: int, max_pixels: int) -> None:
    """Refuse an image by its header, before any memory is spent. Beyond four channels, the limit shrinks in step."""
    if width * height * max(channels, 4) > 4 * max_pixels:
        raise UnreadableImage(f"{width} x {height} pixels exceed data.max_pixels ({max_pixels:,})")
    if width == 0 or height == 0:
        raise UnreadableImage("it has no pixels")


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns those itself.
        return _UPRIGHT
    try:
        return int(image.getexif().get(_ORIENTATION_TAG, _UPRIGHT))
    except Exception:  # Broken EXIF data spoils no pixel.
        return _UPRIGHT


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in _NEEDS_TRANSPOSE:
        values = values.transpose(1, 0, 2)
    if orientation in _NEEDS_VERTICAL_FLIP:
        values = values[::-1]
    if orientation in _NEEDS_HORIZONTAL_FLIP:
        values = values[:, ::-1]
    return values
