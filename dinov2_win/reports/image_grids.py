"""Making pictures from pixels, and laying them out in rows."""

import base64
import io
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from dinov2_win.system import outputs

_GAP = 4  # pixels between pictures
_SIGNATURE = "Drawn by dinov2_win"
_NEARLY_WHITE = 245  # which a gap is, on average, even in a JPEG file


def to_image(pixels: np.ndarray) -> Image.Image:
    """Make an RGB picture of uint8 pixels [H, W, C]: of the first three channels, or if there are fewer, the first."""
    shown = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return Image.fromarray(shown).convert("RGB")


def enlarge(picture: Image.Image, factor: int) -> Image.Image:
    """Turn each pixel into a square with sides of `factor`."""
    return picture.resize((picture.width * factor, picture.height * factor), Image.Resampling.NEAREST)


def image_grid(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """Lay out `rows` on white. Each column is as wide as its widest picture, and each row as high as its highest."""
    columns = itertools.zip_longest(*rows)
    column_widths = [max(picture.width for picture in column if picture) + _GAP for column in columns]
    row_heights = [max(picture.height for picture in row) + _GAP for row in rows]

    grid = Image.new("RGB", (sum(column_widths) - _GAP, sum(row_heights) - _GAP), "white")
    for row_number, row in enumerate(rows):
        top = sum(row_heights[:row_number])
        for column, picture in enumerate(row):
            left = sum(column_widths[:column])
            grid.paste(picture, (left, top))
    return grid


def encode(picture: Image.Image, file_format: str) -> bytes:
    """Return the content of a "PNG" or "JPEG" file, with a comment by which it is known as ours."""
    notes = PngImagePlugin.PngInfo()
    notes.add_text("comment", _SIGNATURE)
    buffer = io.BytesIO()
    picture.save(buffer, file_format, quality=90, comment=_SIGNATURE, pnginfo=notes)
    return buffer.getvalue()


def as_text(picture: Image.Image) -> str:
    """Return a JPEG file in base 64, as a page embeds it."""
    return base64.b64encode(encode(picture, "JPEG")).decode()


def _is_our_picture(path: Path) -> bool:
    try:
        image = Image.open(path, formats=["PNG", "JPEG"])
    except (Image.UnidentifiedImageError, Image.DecompressionBombError):
        return False
    with image:
        if image.info.get("comment") in (_SIGNATURE, _SIGNATURE.encode()):
            return True
        # Earlier releases wrote no comment, nor any of the metadata that cameras and editors do.
        is_bare = image.mode == "RGB" and all(str(key).startswith("jfif") for key in image.info)
        return is_bare and _has_gap(image)


def _has_gap(image: Image.Image) -> bool:
    """Return whether a white stripe, just as wide as those of `image_grid`, runs through the whole picture."""
    image.draft("L", None)  # JPEG keeps brightness sharper than color.
    gray = np.asarray(image.convert("L"))
    stripe = bytes([False, *[True] * _GAP, False])
    return any(stripe in (gray.mean(axis) > _NEARLY_WHITE).tobytes() for axis in (0, 1))


PICTURE = outputs.Kind("one of our pictures", _is_our_picture)
