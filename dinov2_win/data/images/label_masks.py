"""Segmentation masks: from indices, a palette or colors to class numbers, and back.

Whatever a file holds, each pixel first becomes a *code*: its gray value, or its color with the bit `COLOR` set. So the
same mask means the same, however it was saved.
"""

import colorsys
import contextlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, PngImagePlugin
from PIL.ExifTags import Base

from dinov2_win.data.images.formats import opened, pillow_formats, read_image
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage, Window
from dinov2_win.data.images.raw_image import ORIENTATION_TAG, UPRIGHT, check_size, upright
from dinov2_win.data.loading.availability import patient

IGNORED = 255  # the label of the pixels that count in no loss and no score
MAX_CLASSES = 255

NO_DATA = -1  # the code of a gap
COLOR = 1 << 24
EMPTY = ImageRef("an empty mask")  # of an image that is all background

SOFTWARE = "dinov2_win"


class CodedMask(NamedTuple):
    """A mask as it is stored."""

    codes: np.ndarray  # [H, W]
    palette_indices: dict[int, int]  # of the codes, if the file has a palette


@dataclass(frozen=True)
class Legend:
    """What stands for each class in a dataset's masks. Stored models have all fields but the aliases."""

    codes: list[int]
    palette_indices: list[int] | None = None  # if all masks have the same palette
    aliases: dict[int, int] = field(default_factory=dict, repr=False)  # the code that each further one counts as
    titles: list[str] | None = field(default=None, repr=False)  # if annotations have named the classes

    @property
    def names(self) -> list[str]:
        """Return a name for each class: its title, its index, or else its color."""
        if self.titles:
            return self.titles
        if self.palette_indices or not self.has_colors:
            return [str(index) for index in self.palette_indices or self.codes]
        return ["#{:02x}{:02x}{:02x}".format(*color) for color in self._own_colors()]

    def colors(self) -> np.ndarray:
        """Return a color [classes, 3] to show each class in. Indices get black, and then hues far apart."""
        if self.has_colors:
            return self._own_colors()
        hues = [colorsys.hsv_to_rgb(number * 0.618 % 1, 0.8, 255 * (number > 0)) for number in range(len(self.codes))]
        return np.array(hues, np.uint8)

    def labels_of(self, codes: np.ndarray) -> np.ndarray:
        """Return the class number of each code, or IGNORED."""
        labels = {code: label for label, code in enumerate(self.codes)}
        labels |= {alias: labels.get(code, IGNORED) for alias, code in self.aliases.items()}
        known, order = np.array(sorted(labels.items())).T
        places = np.searchsorted(known, codes).clip(max=len(known) - 1)
        return np.where(known[places] == codes, order[places], IGNORED).astype(np.uint8)

    def encode(self, labels: np.ndarray) -> bytes:
        """Return a PNG file of class numbers [H, W], of the same kind as the masks that this legend comes from."""
        if self.palette_indices:
            palette = np.zeros((256, 3), np.uint8)
            palette[self.palette_indices] = self._own_colors()
            image = Image.fromarray(np.array(self.palette_indices, np.uint8)[labels])
            image.putpalette(palette.tobytes())
        elif self.has_colors:
            image = Image.fromarray(self._own_colors()[labels])
        else:
            image = Image.fromarray(np.array(self.codes, np.uint8 if max(self.codes) < 256 else np.uint16)[labels])
        return marked_png(image)

    def stored_values(self) -> list[int]:
        """Return the number by which a file with one band stores each class."""
        return self.palette_indices or (list(range(len(self.codes))) if self.has_colors else self.codes)

    def decode(self, content: bytes) -> np.ndarray:
        """Undo `encode`."""
        image = Image.open(io.BytesIO(content))
        is_color = image.mode in ("P", "RGB")
        return self.labels_of(_codes_of(np.asarray(image.convert("RGB"))) if is_color else np.asarray(image))

    @property
    def has_colors(self) -> bool:
        """Whether the classes go by colors, and not by numbers."""
        return max(self.codes) >= COLOR

    def _own_colors(self) -> np.ndarray:
        return colors_of(self.codes).astype(np.uint8)


def marked_png(picture: Image.Image | np.ndarray) -> bytes:
    """Return a PNG file that says that it is ours."""
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Software", SOFTWARE)
    content = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(content, "PNG", pnginfo=notes)
    return content.getvalue()


def is_predicted_mask(path: Path) -> bool:
    """Return whether a PNG or a TIFF file says that it is ours."""
    with contextlib.suppress(UnreadableImage), opened(ImageRef(str(path), str(path))) as file:
        image = Image.open(file, formats=["PNG", "TIFF"])
        return (image.info.get("Software") if image.format == "PNG" else image.getexif().get(Base.Software)) == SOFTWARE
    return False


@patient
def read_mask(ref: ImageRef, max_pixels: int) -> CodedMask:
    """Read a mask, or the part of it that a tile covers. Raise `UnreadableImage` if it cannot be read."""
    if ref.drawing:
        window = ref.window or Window(0, 0, ref.drawing.width, ref.drawing.height)
        check_size(window.width, window.height, 1, max_pixels)
        return CodedMask(ref.drawing.draw(*window), {})
    if ref.turn != UPRIGHT:
        stored = read_mask(ref._replace(turn=UPRIGHT, window=None), max_pixels)
        return stored._replace(codes=_in_window(upright(stored.codes[..., None], ref.turn)[..., 0], ref))
    with opened(ref) as file, contextlib.suppress(Image.UnidentifiedImageError):
        image = Image.open(file, formats=pillow_formats())
        if image.mode == "P" and not ref.frame:
            check_size(image.width, image.height, 1, max_pixels)
            return _read_palette_mask(image, ref)

    raw = read_image(ref, 3, max_pixels)
    values = _without_opacity(raw.values) if raw.has_alpha else raw.values
    if values.shape[2] == 3 and values.dtype == np.uint8:
        return CodedMask(_codes_of(values), {})
    is_gap = np.isnan(raw.with_nan(values[..., 0]))
    values = np.where(is_gap[..., None], 0, values)
    if (values != values[..., :1]).any() or (values % 1).any():
        raise UnreadableImage("it holds neither whole numbers nor 8-bit colors")
    gray = values[..., 0].astype(np.int32)
    return CodedMask(np.where(is_gap | (gray < 0) | (gray >= 0xFFFF), NO_DATA, gray), {})


def colors_of(codes: Sequence[int]) -> np.ndarray:
    """Return the red, green and blue [codes, 3] of each code."""
    column = np.array(codes)[:, None]
    return np.where(column >= COLOR, column >> [16, 8, 0] & 0xFF, column)


def _without_opacity(values: np.ndarray) -> np.ndarray:
    """What is transparent is background. If black is drawn on that, the opacity itself is the mask."""
    colors, opacity = values[..., :-1], values[..., -1:]
    if opacity.all():
        return colors
    return np.where(opacity > 0, colors, 0) if colors[opacity[..., 0] > 0].any() else opacity


def _in_window(values: np.ndarray, ref: ImageRef) -> np.ndarray:
    window = ref.window
    return values[window.top : window.bottom, window.left : window.right] if window else values


def _read_palette_mask(image: Image.Image, ref: ImageRef) -> CodedMask:
    palette = np.zeros((256, 3), np.uint8)
    entries = np.reshape(image.getpalette() or [], (-1, 3))
    palette[: len(entries)] = entries
    orientation = UPRIGHT if image.format == "TIFF" else image.getexif().get(ORIENTATION_TAG, UPRIGHT)
    indices = _in_window(upright(np.asarray(image)[..., None], orientation)[..., 0], ref)

    used = np.unique(indices)
    code_of_index = _codes_of(palette)
    if len(set(code_of_index[used])) < len(used):  # The palette does not tell the classes apart, so the indices do.
        code_of_index = np.arange(256, dtype=np.int32)
    return CodedMask(code_of_index[indices], dict(zip(code_of_index[used].tolist(), used.tolist())))


def _codes_of(colors: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colors.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOR | red << 16 | green << 8 | blue)
