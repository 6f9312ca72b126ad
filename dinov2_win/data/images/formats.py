"""Reading image file formats, with values as they are stored.

Pillow reads most files. It would lose bits or channels of 16-bit color PNGs and of many TIFFs, so those go to
imagecodecs and tifffile. The decoder is chosen by a file's content, since extensions are often wrong.
"""

import contextlib
import functools
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from dinov2_win.data.images import dicom, tiff
from dinov2_win.data.images.image_ref import ImageRef, Recent, UnreadableImage, file_key, open_image_bytes
from dinov2_win.data.images.raw_image import (
    NEEDS_TRANSPOSE,
    ORIENTATION_TAG,
    UPRIGHT,
    Header,
    RawImage,
    ScanFacts,
    check_size,
    upright,
)
from dinov2_win.data.loading.availability import DataUnreachable, check_file_reachable, patient

WHOLE_IMAGES_KEPT_BYTES = 512 << 20  # by each process, of the images that it has had to decode for one tile

# Pillow only names these, or has another program run them.
_NOT_DECODED = {"EPS", "WMF", "MPEG", "BUFR", "GRIB", "HDF5", "IPTC"}
# The positions of two bytes in a PNG's header.
_PNG_BIT_DEPTH = 24
_PNG_COLOR_TYPE = 25

# Takes an image's upright width and height, and returns the smallest fraction of that resolution which is enough.
Detail = Callable[[int, int], float]

_whole_images: Recent[RawImage] = Recent(WHOLE_IMAGES_KEPT_BYTES, lambda raw: raw.values.nbytes)


def full_detail(width: int, height: int) -> float:
    """Ask for every pixel."""
    return 1.0


@functools.cache
def pillow_formats() -> tuple[str, ...]:
    """Return the formats that Pillow decodes, in the order in which it tries them."""
    Image.preinit()  # the usual ones, which therefore come first
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_DECODED)


@patient
def read_image(ref: ImageRef, channels: int, max_pixels: int, detail: Detail = full_detail) -> RawImage:
    """Read one image, or raise `UnreadableImage`. A JPEG may shrink as far as `detail` allows.

    `channels` is the number that the model takes, which tells a multi-band TIFF from a stack of pictures.
    """
    if ref.window:
        detail(ref.window.width, ref.window.height)
        return _read_window(ref, channels, max_pixels)
    if ref.pixels is not None:
        detail(ref.pixels.shape[1], ref.pixels.shape[0])
        return RawImage(np.atleast_3d(ref.pixels))
    with opened(ref) as file:
        return _read_file(file, ref, channels, max_pixels, detail)


@patient
def read_header(ref: ImageRef, channels: int) -> Header:
    """Return the size and the depth of a whole image, or raise `UnreadableImage`."""
    if ref.pixels is not None:
        height, width, bands = np.atleast_3d(ref.pixels).shape
        return Header(width, height, bands, bits=8 * ref.pixels.itemsize)
    with opened(ref) as file:
        start = _peek(file)
        if dicom.is_dicom(file):
            return dicom.read_header(file, file_key(ref))
        if start.startswith(tiff.MAGIC):
            with tiff.open_tiff(file, file_key(ref), channels, ref.frame) as image:
                return image.header._replace(has_windows=image.has_windows and ref.size is None)
        picture = Image.open(file, formats=pillow_formats())
        is_turned = picture.format != "PNG" or "exif" in picture.info  # A PNG would be decoded to look for more.
        orientation = _orientation(picture) if is_turned else UPRIGHT
        width, height = picture.size[::-1] if orientation in NEEDS_TRANSPOSE else picture.size
        is_deep = picture.mode.startswith("I;16") or (picture.format == "PNG" and start[_PNG_BIT_DEPTH] == 16)
        bits = 16 if is_deep else 32 if picture.mode in ("I", "F") else 8
        return Header(width, height, Image.getmodebands(_plain_mode(picture)), bits, orientation=orientation)


@patient
def read_scan_facts(ref: ImageRef, channels: int) -> ScanFacts:
    """Return how many images a file holds, and whose they are, or raise `UnreadableImage`."""
    if ref.pixels is not None:
        return ScanFacts()
    with opened(ref) as file:
        if dicom.is_dicom(file):
            return dicom.read_scan_facts(file, file_key(ref))
        if not _peek(file).startswith(tiff.MAGIC) or tiff.has_one_page(file):
            return ScanFacts()
    return ScanFacts(read_header(ref, channels).frames)


@patient
def geo_tags_of(ref: ImageRef) -> list[Any]:
    """Return the tags that place a GeoTIFF on the map, as tifffile writes them. Other images have none."""
    if ref.pixels is not None:
        return []
    with opened(ref) as file:
        return tiff.geo_tags(file) if _peek(file).startswith(tiff.MAGIC) and not dicom.is_dicom(file) else []


@contextlib.contextmanager
def opened(ref: ImageRef) -> Iterator[BinaryIO]:
    """Open an image's bytes for a decoder, and turn whatever that raises into `UnreadableImage`."""
    try:
        with _decoders_without_guards(), open_image_bytes(ref) as file:
            yield file
    except Image.UnidentifiedImageError as error:
        raise UnreadableImage("it is empty, or not an image") from error
    except DataUnreachable:
        raise
    except Exception as error:  # Decoders raise nearly anything on corrupt input.
        check_file_reachable(ref.path, ref.container)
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


def _read_window(ref: ImageRef, channels: int, max_pixels: int) -> RawImage:
    window = ref.window
    assert window is not None, "The source is a tile."
    if ref.pixels is not None:
        return RawImage(np.atleast_3d(ref.pixels)[window.top : window.bottom, window.left : window.right])
    if ref.size is None:
        with opened(ref) as file:
            if _peek(file).startswith(tiff.MAGIC) and not dicom.is_dicom(file):
                with tiff.open_tiff(file, file_key(ref), channels, ref.frame) as image:
                    if image.has_windows:
                        return image.read_window(window)

    def read_whole() -> RawImage:
        return read_image(ref._replace(window=None), channels, max_pixels)

    whole = _whole_images.get((file_key(ref), ref.frame, channels), read_whole)
    return whole._replace(values=whole.values[window.top : window.bottom, window.left : window.right])


def _read_file(file: BinaryIO, ref: ImageRef, channels: int, max_pixels: int, detail: Detail) -> RawImage:
    start = _peek(file)
    raw = None
    page_number = 0
    if dicom.is_dicom(file):  # first, since a DICOM file's preamble may be a TIFF's header
        raw = dicom.read_frame(file, file_key(ref), ref.frame, max_pixels)
    elif start.startswith(tiff.MAGIC):
        with tiff.open_tiff(file, file_key(ref), channels, ref.frame) as tiff_image:
            raw = tiff_image.read(max_pixels) if tiff_image.is_plain else None
            page_number = tiff_image.first_page_number

    if raw is None:
        file.seek(0)
        image = Image.open(file, formats=pillow_formats())
        if page_number:
            image.seek(page_number)
        check_size(image.width, image.height, channels=1, max_pixels=max_pixels)
        orientation = _orientation(image)
        if image.format in ("JPEG", "MPO"):
            return _read_jpeg(image, orientation, detail)
        if image.format == "PNG" and start[_PNG_BIT_DEPTH] == 16 and start[_PNG_COLOR_TYPE] != 0:  # 0 is gray.
            raw = _read_16_bit_png(file, orientation)
        else:
            raw = _read_with_pillow(image, orientation)

    height, width = raw.values.shape[:2]
    detail(width, height)
    return raw


def _peek(file: BinaryIO) -> bytes:
    start = file.read(_PNG_COLOR_TYPE + 1)
    file.seek(0)
    return start


def _read_jpeg(image: Image.Image, orientation: int, detail: Detail) -> RawImage:
    """Decode at a half, a quarter or an eighth of the resolution if that is enough, which is much faster."""
    if orientation in NEEDS_TRANSPOSE:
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
    return RawImage(upright(values, orientation), has_alpha=mode == "RGBA")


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
    return RawImage(upright(values, orientation), has_alpha=values.shape[2] in (2, 4))


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns those itself.
        return UPRIGHT
    try:
        return int(image.getexif().get(ORIENTATION_TAG, UPRIGHT))
    except Exception:  # Broken EXIF data spoils no pixel.
        return UPRIGHT
