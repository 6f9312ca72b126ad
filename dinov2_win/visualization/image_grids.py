"""Making pictures from pixels, and laying them out in rows."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

_GAP = 4  # pixels between pictures


def to_image(pixels: np.ndarray) -> Image.Image:
    """Make an RGB picture of uint8 pixels [H, W, C]: of the first three channels, or if there are fewer, the first."""
    shown = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]
    return Image.fromarray(shown).convert("RGB")


def enlarge(picture: Image.Image, factor: int) -> Image.Image:
    """Turn each pixel into a square with sides of `factor`."""
    return picture.resize((picture.width * factor, picture.height * factor), Image.Resampling.NEAREST)


def image_grid(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """Lay out `rows` on white. Each column is as wide as its widest picture, and each row as high as its highest."""
    column_widths = [0] * max(len(row) for row in rows)
    for row in rows:
        for column, picture in enumerate(row):
            column_widths[column] = max(column_widths[column], picture.width + _GAP)
    row_heights = [max(picture.height for picture in row) + _GAP for row in rows]

    grid = Image.new("RGB", (sum(column_widths) - _GAP, sum(row_heights) - _GAP), "white")
    for row_number, row in enumerate(rows):
        top = sum(row_heights[:row_number])
        for column, picture in enumerate(row):
            left = sum(column_widths[:column])
            grid.paste(picture, (left, top))
    return grid


def encode(picture: Image.Image, file_format: str) -> bytes:
    """Return the content of a "PNG" or "JPEG" file."""
    buffer = io.BytesIO()
    picture.save(buffer, file_format, quality=90)
    return buffer.getvalue()


def as_text(picture: Image.Image) -> str:
    """Return a JPEG file in base 64, as a page embeds it."""
    return base64.b64encode(encode(picture, "JPEG")).decode()
