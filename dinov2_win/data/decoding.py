"""Any ordinary image file as upright 8-bit pixels [H, W, channels]."""

import contextlib
import gzip
import io
import logging
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, cast

import numpy as np
from PIL import Image

from dinov2_win.data.availability import DataUnreachable, check_reachable
from dinov2_win.system import files

EXTENSIONS = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm"}
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_ORIENTATION_TAG = 274
_PERCENTILES = (0.1, 99.9)


class Source(NamedTuple):
    """Where one image is: a file, `size` bytes inside one, or `pixels` themselves."""

    name: str
    path: str = ""
    offset: int = 0
    size: int | None = None
    pixels: np.ndarray | None = None
    container: str = ""  # the dataset's folder or archive: if that is gone too, the image is not at fault


@dataclass(frozen=True)
class Decoding:
    channels: int = 3
    value_range: Sequence[float] | None = None  # low, high; once, or for each channel
    max_pixels: int = 120_000_000


class UnreadableImage(Exception):
    pass


# Given an image's upright width and height, the smallest fraction of that resolution which is enough.
Detail = Callable[[int, int], float]


def decode(source: Source, decoding: Decoding, detail: Detail | None = None) -> np.ndarray:
    """A JPEG may come back smaller, if `detail` allows. `detail` is called exactly once."""
    bands, alpha = read_channels(source, decoding, detail)
    pixels = bands if bands.dtype == np.uint8 else _stretch(bands, decoding.value_range)
    if alpha is not None:  # over white
        pixels = (pixels * alpha + 255 * (1 - alpha)).round().astype(np.uint8)
    if pixels.shape[2] == decoding.channels:
        return pixels
    if decoding.channels == 1:
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    return pixels.repeat(3, axis=2)


def read_channels(
    source: Source, decoding: Decoding, detail: Detail | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The values as stored [H, W, bands], and any opacity [H, W, 1] from 0 to 1."""
    if source.pixels is not None:
        values, has_alpha = source.pixels[..., None], False
    else:
        values, has_alpha, detail = _read_source(source, decoding, detail)
    if detail:
        detail(values.shape[1], values.shape[0])
    alpha = None
    if has_alpha and values.shape[2] != decoding.channels:
        opaque = np.iinfo(values.dtype).max if values.dtype.kind in "iu" else 1
        values, alpha = values[..., :-1], np.clip(values[..., -1:] / np.float32(opaque), 0, 1)
    count = values.shape[2]
    if count != decoding.channels and {count, decoding.channels} != {1, 3}:
        raise UnreadableImage(f"it has {count} bands, but the model takes {decoding.channels} (student.in_chans)")
    return values, alpha


def value_limits(values: np.ndarray) -> tuple[float, float]:
    """The range that holds all but the outliers: hot pixels must not flatten the rest."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if not finite.size:
        return 0.0, 1.0
    low, high = np.percentile(finite, _PERCENTILES)
    if low == high:
        low, high = finite.min(), finite.max()
    return float(low), float(high if high > low else low + 1)


def thinned(values: np.ndarray, side: int) -> np.ndarray:
    """Every nth row and column, leaving between `side` and twice as many."""
    return values[:: max(1, values.shape[0] // side), :: max(1, values.shape[1] // side)]


def _stretch(values: np.ndarray, value_range: Sequence[float] | None) -> np.ndarray:
    limits = np.array(value_range or value_limits(thinned(values, 256)), np.float32).reshape(-1, 2)
    if len(limits) not in (1, values.shape[2]):
        limits = limits[:1]
    with np.errstate(all="ignore"):
        scaled = values.astype(np.float32)
        scaled -= limits[:, 0]
        scaled *= 255 / (limits[:, 1] - limits[:, 0])
        return np.nan_to_num(scaled, copy=False).clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def _read_source(source: Source, decoding: Decoding, detail: Detail | None) -> tuple[np.ndarray, bool, Detail | None]:
    try:
        with _decoders_without_guards(), _open(source) as file:
            return _read(file, decoding, detail)
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("it is empty, or not an image") from error
    except DataUnreachable:
        raise
    except Exception as error:  # decoders raise nearly anything on damaged input
        check_reachable(source.container)
        raise UnreadableImage(str(error) or type(error).__name__) from error


@contextlib.contextmanager
def _decoders_without_guards() -> Iterator[None]:
    """Lift Pillow's size limit and silence the decoders, since we report both kinds of trouble ourselves.

    These settings belong to the whole process, which may be the caller's, so they last only while we decode.
    """
    tiff_log = logging.getLogger("tifffile")
    limit, silent = Image.MAX_IMAGE_PIXELS, tiff_log.disabled
    Image.MAX_IMAGE_PIXELS, tiff_log.disabled = None, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, tiff_log.disabled = limit, silent


def open_file(source: Source) -> BinaryIO:
    """Open the file that holds `source`. It gets a second chance, in case its drive was away for a moment."""
    try:
        return open(source.path, "rb")
    except OSError:
        check_reachable(source.container)
        return files.retry(lambda: open(source.path, "rb"), files.BRIEFLY)


@contextlib.contextmanager
def _open(source: Source) -> Iterator[BinaryIO]:
    with open_file(source) as file:
        if source.size is None:
            yield file
            return
        file.seek(source.offset)
        member = io.BytesIO(file.read(source.size))
        zipped = member.getbuffer()[:2] == b"\x1f\x8b"  # as some of ImageNet-22k's are
        yield cast(BinaryIO, gzip.GzipFile(fileobj=member)) if zipped else member


def _read(file: BinaryIO, decoding: Decoding, detail: Detail | None) -> tuple[np.ndarray, bool, Detail | None]:
    """Upright values, whether the last band is opacity, and `detail` if it is still to be called."""
    header = file.read(26)
    file.seek(0)
    if header[:2] in (b"II", b"MM") and (found := _read_tiff(file, decoding)):
        return *found, detail
    file.seek(0)
    image: Image.Image = Image.open(file, formats=_FORMATS)
    _check_size(*image.size, 1, decoding)
    orientation = 1
    if image.format != "TIFF":  # Pillow turns those itself
        with contextlib.suppress(Exception):  # broken EXIF data spoils no pixel
            orientation = int(image.getexif().get(_ORIENTATION_TAG, 1))
    if image.format == "PNG" and header[24] == 16 and header[25] != 0:  # Pillow would drop the low byte
        import imagecodecs

        file.seek(0)
        values = imagecodecs.png_decode(file.read())
        return _upright(values, orientation), values.shape[2] in (2, 4), detail
    if detail and image.format in ("JPEG", "MPO"):
        fraction = detail(*image.size[:: -1 if orientation > 4 else 1])
        image.draft(None, (math.ceil(image.width * fraction), math.ceil(image.height * fraction)))
        detail = None
    if not image.mode.startswith(("I", "F")):
        mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    return _upright(np.atleast_3d(np.asarray(image)), orientation), image.mode == "RGBA", detail


def _read_tiff(file: BinaryIO, decoding: Decoding) -> tuple[np.ndarray, bool] | None:
    """None for palette, CMYK and other colour models, which Pillow knows better."""
    import tifffile

    with tifffile.TiffFile(file, name="image.tif") as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        kinds = tifffile.PHOTOMETRIC
        deep = page.bitspersample > 8
        if page.bitspersample < 8 or page.photometric not in (kinds.MINISBLACK, kinds.RGB, kinds.MINISWHITE):
            return None
        if page.photometric == kinds.MINISWHITE and not deep:
            return None
        # Pages are bands where the file says so or their number fits. Of other stacks, the first page counts.
        paged = len(series.shape) == 3 and "S" not in series.axes
        paged = paged and (series.axes[0] in "CQ" or series.shape[0] == decoding.channels)
        shape, axes = (series.shape, series.axes) if paged else (page.shape, page.axes)
        bands_first = len(shape) == 3 and (shape[0] <= shape[2] if paged else axes[0] == "S")
        height, width, count = (*shape[1:], shape[0]) if bands_first else (*shape, 1)[:3]
        _check_size(width, height, count, decoding)
        values = (series if paged else page).asarray(maxworkers=1)
        values = np.moveaxis(values, 0, 2) if bands_first else np.atleast_3d(values)
        if deep and page.nodata:
            values = np.where(values == page.nodata, np.float32("nan"), values)
        if page.photometric == kinds.MINISWHITE:
            values = values.max() - values
        has_alpha = count in (2, 4) and any(page.extrasamples)
        return _upright(values, int(page.tags.valueof(_ORIENTATION_TAG, 1))), has_alpha


def _check_size(width: int, height: int, bands: int, decoding: Decoding) -> None:
    """From the header, before any memory is spent. Four bands count as one image."""
    if width * height * max(bands, 4) > 4 * decoding.max_pixels:
        raise UnreadableImage(f"{width} x {height} pixels exceed data.max_pixels ({decoding.max_pixels:,})")
    if not width * height:
        raise UnreadableImage("it has no pixels")


def _upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        values = values.transpose(1, 0, 2)
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
