"""Where one image is stored, and how to get at its bytes."""

import contextlib
import gzip
import io
import lzma
import os
import struct
import zipfile
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, cast

import numpy as np

from dinov2_win.data.availability import check_file_reachable
from dinov2_win.data.recent import Recent
from dinov2_win.system import files

MAX_ZIPPED_BYTES = 2 << 30  # of one member, which is unpacked into memory

_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields between it and the data.

_recent_members: Recent[bytes] = Recent(256 << 20, len)


class ZipEntry(NamedTuple):
    """What a zip file's directory says of a member, besides its place."""

    method: int
    size: int  # when it is unpacked
    crc: int


class Window(NamedTuple):
    """A rectangle in an upright image, in pixels."""

    left: int
    top: int
    width: int
    height: int

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def bottom(self) -> int:
        return self.top + self.height


class Source(NamedTuple):
    """Where one image is: a whole file, `size` bytes at `offset` inside one, or the `pixels` themselves."""

    name: str  # For messages.
    path: str = ""
    offset: int = 0
    size: int | None = None
    pixels: np.ndarray | None = None
    container: str = ""  # A folder or archive that holds it. If that is gone too, the image is not at fault.
    zip_entry: ZipEntry | None = None
    frame: int = 0  # of a DICOM file or a TIFF stack
    turn: int = 1  # The EXIF orientation of a mask's photo, if the mask needs it too.
    window: Window | None = None  # for a tile
    value_range: Sequence[float] | None = None  # Black and white in the whole image that a tile is from.


class UnreadableImage(Exception):
    """One image is corrupt or unsuitable. The message completes "Skipping NAME: ..."."""


# What reading a file's bytes can raise, if it is gone or its compressed form is corrupt.
READ_ERRORS = (OSError, EOFError, struct.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile, UnreadableImage)


def open_file(source: Source) -> BinaryIO:
    """Open the file that holds `source`. It gets a second chance, in case its drive was away for a moment."""
    try:
        return open(source.path, "rb")
    except OSError:
        check_file_reachable(source.path, source.container)
        return files.retry(lambda: open(source.path, "rb"), files.BRIEFLY)


@contextlib.contextmanager
def open_image_bytes(source: Source) -> Iterator[BinaryIO]:
    """Open one image as a file of its own, even if it is a member of an archive."""
    with open_file(source) as file:
        if source.size is None:
            yield file
            return
        if source.frame:  # Its other frames will be asked for too.
            member = _recent_members.get(file_key(source), lambda: _read_member(file, source))
        else:
            member = _read_member(file, source)
        if member.startswith(_GZIP_MAGIC):  # Some of ImageNet-22k's images are compressed.
            yield cast(BinaryIO, gzip.GzipFile(fileobj=io.BytesIO(member)))
        else:
            yield io.BytesIO(member)


def file_key(source: Source) -> Hashable:
    """Return what tells an image's file, as it is now, from all others."""
    try:
        return source.path, source.offset, source.size, os.stat(source.path).st_mtime_ns
    except OSError:  # Opening it then says why.
        return None


def _read_member(file: BinaryIO, source: Source) -> bytes:
    assert source.size is not None, "The image lies inside an archive."
    file.seek(source.offset)
    return _unzip(file, source.size, source.zip_entry) if source.zip_entry else file.read(source.size)


def _unzip(file: BinaryIO, packed_size: int, entry: ZipEntry) -> bytes:
    """Read the member whose header comes next. `ZipFile` would first read the whole directory, for each image."""
    if entry.size > MAX_ZIPPED_BYTES:
        raise UnreadableImage(f"it unpacks to more than {MAX_ZIPPED_BYTES >> 30} GiB. Take it out of the zip file")
    file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), os.SEEK_CUR)
    info = zipfile.ZipInfo()
    info.compress_type, info.file_size, info.CRC = entry
    info.compress_size = packed_size
    return zipfile.ZipExtFile(file, "r", info).read(entry.size + 1)  # Reading to the end checks the CRC.
