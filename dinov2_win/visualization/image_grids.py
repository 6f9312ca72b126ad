"""Laying pictures out in rows."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

_GAP = 4


def to_image(pixels: np.ndarray) -> Image.Image:
    """uint8 [H, W, C]. Of several bands, the first three stand for red, green and blue."""
    return Image.fromarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]).convert("RGB")


def image_grid(rows: Sequence[Sequence[Image.Image]]) -> Image.Image:
    """Each column is as wide as its widest picture, and each row as high as its highest."""
    widths = [max(row[i].width for row in rows if i < len(row)) + _GAP for i in range(max(map(len, rows)))]
    heights = [max(picture.height for picture in row) + _GAP for row in rows]
    page = Image.new("RGB", (sum(widths) - _GAP, sum(heights) - _GAP), "white")
    for r, row in enumerate(rows):
        for c, picture in enumerate(row):
            page.paste(picture, (sum(widths[:c]), sum(heights[:r])))
    return page


def encoded(image: Image.Image, kind: str = "PNG") -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=90)
    return buffer.getvalue()
