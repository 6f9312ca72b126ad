"""What the readers of all file formats return."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from dinov2_win.data.images.image_ref import UnreadableImage

# The EXIF orientations, by what turns an image upright.
ORIENTATION_TAG = 274
UPRIGHT = 1
NEEDS_TRANSPOSE = (5, 6, 7, 8)
_NEEDS_VERTICAL_FLIP = (3, 4, 7, 8)
_NEEDS_HORIZONTAL_FLIP = (2, 3, 6, 7)

_HUGE = 1e38


class Header(NamedTuple):
    """What a file says of its upright image, before any pixel is read."""

    width: int
    height: int
    bands: int
    bits: int  # for each value
    frames: int = 1
    has_windows: bool = False  # Whether a part can be read without the rest.
    orientation: int = UPRIGHT  # by which the stored pixels are turned

    @property
    def nbytes(self) -> int:
        """Return the size of the decoded image."""
        return self.width * self.height * self.bands * max(self.bits // 8, 1)


class ScanFacts(NamedTuple):
    """How many images a file holds, and for DICOM whose they are. The scan's cache stores the fields in order."""

    frames: int = 1
    patient: str = ""
    study: str = ""
    series: str = ""


class RawImage(NamedTuple):
    """An upright image, with the number type and the channels of its file."""

    values: np.ndarray  # [H, W, channels]
    has_alpha: bool = False  # Whether the last channel is opacity.
    nodata: float | None = None  # The value that marks a gap.
    value_range: Sequence[float] | None = None  # What the file itself says is black and white.
    is_inverted: bool = False  # Whether high values are dark.
    curve: Callable[[np.ndarray], np.ndarray] | None = None  # What a viewer applies, before `value_range`.

    def with_nan(self, values: np.ndarray) -> np.ndarray:
        """Return a part of this image's `values`, with NaN in the gaps."""
        if self.nodata is None:
            return values
        if abs(self.nodata) > _HUGE:  # Programs write the largest float in rounded forms.
            return np.where(np.abs(values) > _HUGE, np.float32("nan"), values)
        return np.where(values == self.nodata, np.float32("nan"), values)


def check_size(width: int, height: int, channels: int, max_pixels: int) -> None:
    """Refuse an image by its header, before any memory is spent. Beyond four channels, the limit shrinks in step."""
    if width * height * max(channels, 4) > 4 * max_pixels:
        raise UnreadableImage(
            f"{width} x {height} pixels exceed data.max_pixels ({max_pixels:,}). With data.tile_size, a tiled TIFF of "
            "any size is read in parts"
        )
    if width == 0 or height == 0:
        raise UnreadableImage("it has no pixels")


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Turn [H, W, C] as an EXIF orientation says."""
    if orientation in NEEDS_TRANSPOSE:
        values = values.transpose(1, 0, 2)
    if orientation in _NEEDS_VERTICAL_FLIP:
        values = values[::-1]
    if orientation in _NEEDS_HORIZONTAL_FLIP:
        values = values[:, ::-1]
    return values
