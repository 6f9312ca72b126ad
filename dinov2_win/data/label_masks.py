"""Segmentation masks: from indices, a palette or colors to class numbers, and back.

Whatever a file holds, each pixel first becomes a *code*: its gray value, or its color with the bit `_COLOR` set. So the
same mask means the same, however it was saved.
"""

import colorsys
import contextlib
import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin

from dinov2_win.config.schema import Data
from dinov2_win.data.formats import opened, pillow_formats, read_image
from dinov2_win.data.raw_image import ORIENTATION_TAG, UPRIGHT, check_size, upright
from dinov2_win.data.source import Source, UnreadableImage
from dinov2_win.errors import UserError
from dinov2_win.system.progress import Ticker

log = logging.getLogger(__name__)

IGNORED = 255  # the label of the pixels that count in no loss and no score
MAX_CLASSES = 255

_COLOR = 1 << 24
_SOFTWARE = "dinov2_win"


class CodedMask(NamedTuple):
    """A mask as it is stored."""

    codes: np.ndarray  # [H, W]
    palette_indices: dict[int, int]  # of the codes, if the file has a palette


@dataclass(frozen=True)
class Legend:
    """What stands for each class in a dataset's masks. Stored models have these fields."""

    codes: list[int]
    palette_indices: list[int] | None = None  # if all masks have the same palette

    @property
    def names(self) -> list[str]:
        """Return a name for each class: its index, or else its color."""
        if self.palette_indices or not self._has_colors:
            return [str(index) for index in self.palette_indices or self.codes]
        return ["#{:02x}{:02x}{:02x}".format(*color) for color in self._own_colors()]

    def colors(self) -> np.ndarray:
        """Return a color [classes, 3] to show each class in. Indices get black, and then hues far apart."""
        if self._has_colors:
            return self._own_colors()
        hues = [colorsys.hsv_to_rgb(number * 0.618 % 1, 0.8, 255 * (number > 0)) for number in range(len(self.codes))]
        return np.array(hues, np.uint8)

    def labels_of(self, codes: np.ndarray) -> np.ndarray:
        """Return the class number of each code, or IGNORED."""
        order = np.argsort(self.codes)
        known = np.array(self.codes)[order]
        places = np.searchsorted(known, codes).clip(max=len(known) - 1)
        return np.where(known[places] == codes, order[places], IGNORED).astype(np.uint8)

    def encode(self, labels: np.ndarray) -> bytes:
        """Return a PNG file of class numbers [H, W], of the same kind as the masks that this legend comes from."""
        if self.palette_indices:
            palette = np.zeros((256, 3), np.uint8)
            palette[self.palette_indices] = self._own_colors()
            image = Image.fromarray(np.array(self.palette_indices, np.uint8)[labels])
            image.putpalette(palette.tobytes())
        elif self._has_colors:
            image = Image.fromarray(self._own_colors()[labels])
        else:
            image = Image.fromarray(np.array(self.codes, np.uint8 if max(self.codes) < 256 else np.uint16)[labels])
        notes = PngImagePlugin.PngInfo()
        notes.add_text("Software", _SOFTWARE)
        content = io.BytesIO()
        image.save(content, "PNG", pnginfo=notes)
        return content.getvalue()

    def decode(self, content: bytes) -> np.ndarray:
        """Undo `encode`."""
        image = Image.open(io.BytesIO(content))
        is_color = image.mode in ("P", "RGB")
        return self.labels_of(_codes_of(np.asarray(image.convert("RGB"))) if is_color else np.asarray(image))

    @property
    def _has_colors(self) -> bool:
        return max(self.codes) >= _COLOR

    def _own_colors(self) -> np.ndarray:
        codes = np.array(self.codes)[:, None]
        return np.where(codes >= _COLOR, codes >> [16, 8, 0], codes).astype(np.uint8)


def is_predicted_mask(path: Path) -> bool:
    """Return whether `Legend.encode` made a file."""
    with contextlib.suppress(OSError, Image.DecompressionBombError), Image.open(path, formats=["PNG"]) as image:
        return image.info.get("Software") == _SOFTWARE
    return False


def read_mask(source: Source, max_pixels: int) -> CodedMask:
    """Read a mask, or the part of it that a tile covers. Raise `UnreadableImage` if it cannot be read."""
    with opened(source) as file, contextlib.suppress(Image.UnidentifiedImageError):
        image = Image.open(file, formats=pillow_formats())
        if image.mode == "P":
            check_size(image.width, image.height, 1, max_pixels)
            return _read_palette_mask(image, source)

    raw = read_image(source, 3, max_pixels)
    values = raw.values[..., :-1] if raw.has_alpha else raw.values
    if values.shape[2] == 3 and values.dtype == np.uint8:
        return CodedMask(_codes_of(values), {})
    if (values != values[..., :1]).any() or (values % 1).any():
        raise UnreadableImage("it holds neither whole numbers nor 8-bit colors")
    gray = values[..., 0].astype(np.int32)
    return CodedMask(np.where((gray < 0) | (gray >= 0xFFFF), IGNORED, gray), {})


def read_legend(masks: Sequence[Source], settings: Data) -> Legend:
    """Find the classes in `masks`. Those that cannot be read are reported when they are needed."""
    ticker = Ticker("Reading masks", "files", len(masks))
    codes: set[int] = set()
    palette_entries: set[tuple[int, int | None]] = set()
    for source in masks:
        ticker.advance()
        with contextlib.suppress(UnreadableImage):
            mask = read_mask(source, settings.max_pixels)
            own_codes = np.unique(mask.codes).tolist()
            codes.update(own_codes)
            palette_entries.update((code, mask.palette_indices.get(code)) for code in own_codes)
        if len(codes) > MAX_CLASSES + 1:
            raise UserError(
                f"The masks have over {MAX_CLASSES} different values, up to {source.name}. Each class needs one exact "
                "value or color, which JPEG and smooth resizing do not keep."
            )

    index_of = {code: index for code, index in palette_entries if index is not None}
    has_one_palette = len(palette_entries) == len(codes) == len(set(index_of.values()))
    names = index_of if has_one_palette else {code: code for code in codes}
    ignored = _usual_ignored(set(names.values())) if settings.ignore_label is None else settings.ignore_label
    ordered = sorted((code for code in codes if names[code] != ignored), key=names.__getitem__)
    if not 2 <= len(ordered) <= MAX_CLASSES:
        raise UserError(f"The masks have {len(ordered)} classes that can be read, and need from 2 to {MAX_CLASSES}.")
    legend = Legend(ordered, [index_of[code] for code in ordered] if has_one_palette else None)
    ignoring = f" Pixels of {ignored} are ignored (data.ignore_label)." if ignored in names.values() else ""
    log.info("The masks have %d classes: %s.%s", len(ordered), ", ".join(legend.names[:30]), ignoring)
    return legend


def _usual_ignored(values: set[int]) -> int | None:
    """Among indices, 255 is to be ignored. Among colors it is white, and so it is among evenly spaced grays."""
    steps = np.diff(sorted(values))
    is_white = len(steps) and (max(values) >= _COLOR or (steps.min() > 1 and np.ptp(steps) <= 3))
    return None if is_white else IGNORED


def _read_palette_mask(image: Image.Image, source: Source) -> CodedMask:
    palette = np.zeros((256, 3), np.uint8)
    entries = np.reshape(image.getpalette() or [], (-1, 3))
    palette[: len(entries)] = entries
    orientation = UPRIGHT if image.format == "TIFF" else image.getexif().get(ORIENTATION_TAG, UPRIGHT)
    indices = upright(np.asarray(image)[..., None], orientation)[..., 0]
    if window := source.window:
        indices = indices[window.top : window.bottom, window.left : window.right]

    used = np.unique(indices)
    code_of_index = _codes_of(palette)
    if len(set(code_of_index[used])) < len(used):  # The palette does not tell the classes apart, so the indices do.
        code_of_index = np.arange(256, dtype=np.int32)
    return CodedMask(code_of_index[indices], dict(zip(code_of_index[used].tolist(), used.tolist())))


def _codes_of(colors: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colors.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, _COLOR | red << 16 | green << 8 | blue)
