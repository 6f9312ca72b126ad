"""Every ordinary image file decodes to the pixels that a viewer shows, and a corrupt one is refused."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import picture
from PIL import Image, ImageOps

from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage

IMAGE = picture(0, (48, 40), (60, 60, 60))
RAMP = np.linspace(0, 1, 64 * 64).reshape(64, 64)
EXIF_ORIENTATION = 274


def read(path, **decoding):
    """Return a file's pixels as signed integers, which can be subtracted."""
    return decode(ImageRef(path.name, str(path)), Decoding(**decoding)).astype(int)


MODES_OF_FORMAT = {
    "jpg": ["RGB", "L", "CMYK"],
    "png": ["RGB", "P", "RGBA", "LA"],
    "webp": ["RGB"],
    "bmp": ["RGB", "P"],
    "tif": ["RGB", "CMYK", "P", "RGBA", "1"],
}


@pytest.mark.parametrize(
    ("suffix", "mode"), [(suffix, mode) for suffix, modes in MODES_OF_FORMAT.items() for mode in modes]
)
def test_each_format_and_color_model_decodes(suffix, mode, tmp_path):
    stored = IMAGE.convert(mode)
    path = tmp_path / f"a.{suffix}"
    stored.save(path)
    assert np.abs(read(path) - np.asarray(stored.convert("RGB"))).mean() < 6


def test_transparency_shows_white(tmp_path):
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert read(tmp_path / "a.png").min() == 255


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_images_are_turned_upright(suffix, orientation, tmp_path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = orientation
    path = tmp_path / f"a.{suffix}"
    IMAGE.save(path, exif=exif)
    with Image.open(path) as image:
        assert np.array_equal(read(path), np.asarray(ImageOps.exif_transpose(image)))


@pytest.mark.parametrize(
    ("suffix", "values"),
    [
        ("png", (RAMP * 65535).astype(np.uint16)),
        ("png", np.dstack([RAMP * 4095] * 3).astype(np.uint16)),
        ("tif", (RAMP * 4095).astype(np.uint16)),
        ("tif", (RAMP * 2000 - 1000).astype(np.int16)),
        ("tif", (RAMP * 1e-3).astype(np.float32)),
        ("tif", np.where(RAMP == 0, np.nan, RAMP).astype(np.float32)),
    ],
    ids=["16-bit", "12-bit RGB", "12-bit", "signed", "float", "float with NaN"],
)
def test_deep_images_keep_their_contrast(suffix, values, tmp_path):
    path = tmp_path / f"a.{suffix}"
    imagecodecs.imwrite(path, values)
    assert np.abs(read(path)[..., 0] - 255 * RAMP).max() <= 1.5


def test_the_user_can_fix_the_value_range(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", (RAMP * 4095).astype(np.uint16), compression="lzw")
    assert read(tmp_path / "a.tif", value_range=[0, 8190]).max() in (127, 128)


@pytest.mark.parametrize("planarconfig", ["contig", "separate", None], ids=["interleaved", "planes", "pages"])
def test_tiff_channels_are_read_in_any_arrangement(planarconfig, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (20, 30, 5), np.uint8)
    stored = pixels if planarconfig == "contig" else np.moveaxis(pixels, 2, 0)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", planarconfig=planarconfig)

    assert np.array_equal(read(tmp_path / "a.tif", channels=5), pixels)
    with pytest.raises(UnreadableImage, match=r"5 bands.*in_chans"):
        read(tmp_path / "a.tif")


def test_a_fourth_band_is_no_transparency(tmp_path):
    color = np.asarray(IMAGE)
    near_infrared = np.zeros_like(color[..., :1])
    tifffile.imwrite(tmp_path / "a.tif", np.dstack([color, near_infrared]), photometric="rgb", extrasamples=[0])
    with pytest.raises(UnreadableImage, match="4 bands"):
        read(tmp_path / "a.tif")


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    path = tmp_path / "a.png"
    IMAGE.save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 100_000, 100_000)  # The width and the height.
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))  # The header's checksum.
    path.write_bytes(content)

    with pytest.raises(UnreadableImage, match="max_pixels"):
        read(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif"])
@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.6])
def test_a_file_cut_short_is_unreadable(suffix, kept_fraction, tmp_path):
    path = tmp_path / f"a.{suffix}"
    picture(0, (200, 200)).save(path)
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])

    with pytest.raises(UnreadableImage):
        read(path)


def test_a_large_jpeg_is_decoded_no_finer_than_needed(tmp_path):
    picture(0, (1600, 1200)).save(tmp_path / "a.jpg")
    source = ImageRef("a.jpg", str(tmp_path / "a.jpg"))

    pixels = decode(source, Decoding(), detail=lambda width, height: 0.2)

    assert pixels.shape == (300, 400, 3)  # A quarter is JPEG's coarsest scale that is at least 0.2.
