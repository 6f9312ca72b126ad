"""Thumbnails of images, which must lie in a place that the user has chosen."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path

from PIL import Image, ImageOps

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Dataset, as_plain_location
from dinov2_win.data.images.decoding import Decoding, decode
from dinov2_win.data.images.formats import read_header
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage, stamp_of
from dinov2_win.data.listing.file_types import ARCHIVE_EXTENSIONS, extension
from dinov2_win.data.manifest.sources import list_source
from dinov2_win.data.manifest.tables.rows import SPREADSHEET_EXTENSIONS, TEXT_EXTENSIONS
from dinov2_win.reports.image_grids import encode, to_image
from dinov2_win.system import files

_SIDE = 224


def root_of(source: str) -> Path:
    """Return the folder or the file within which a source's images lie. Those of a table are beside it."""
    path = files.full_path(source)
    return (
        path.parent if extension(path.name) in TEXT_EXTENSIONS | SPREADSHEET_EXTENSIONS and not path.is_dir() else path
    )


def is_within(path: Path, roots: Iterable[Path]) -> bool:
    """Return whether a full `path` lies in one of the `roots`, also once links are followed.

    The text is checked first, since merely looking at another computer's path makes Windows log in there.
    """
    around = [root for root in roots if path.is_relative_to(root)]
    return any(_real(path).is_relative_to(_real(root)) for root in around)


def thumbnail(path: Path) -> bytes:
    """Return a small JPEG of an image file or of an archive's member, or raise `UnreadableImage`."""
    ref = _ref_of(path)

    def scale_needed(width: int, height: int) -> float:
        return _SIDE / max(width, height)

    try:
        pixels = decode(ref, Decoding(), scale_needed)
    except UnreadableImage:  # It may have more bands than three.
        pixels = decode(ref, Decoding(channels=read_header(ref, 3).bands), scale_needed)
    return encode(ImageOps.contain(to_image(pixels), (_SIDE, _SIDE), Image.Resampling.BICUBIC), "JPEG")


def _real(path: Path) -> Path:
    return files.full_path(os.path.realpath(path))


def _ref_of(path: Path) -> ImageRef:
    if path.is_file():
        return ImageRef(str(path), str(path))
    archive = next((own for own in path.parents if extension(own.name) in ARCHIVE_EXTENSIONS and own.is_file()), None)
    if archive:
        members, rows = _members_of(archive, stamp_of(archive.stat()))
        if (row := rows.get(as_plain_location(path))) is not None:
            return members.ref(row)
    raise UnreadableImage("it does not exist")


@functools.lru_cache(maxsize=8)
def _members_of(archive: Path, _stamp: object) -> tuple[Dataset, dict[str, int]]:
    members = list_source(str(archive), Data(skip_masks=False))[0].files
    return members, {location: row for row, location in enumerate(members.plain_locations())}
