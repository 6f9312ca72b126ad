"""Where one image is stored, how to get at its bytes, and keeping what was costly to read of the latest files."""

import contextlib
import gzip
import io
import lzma
import os
import struct
import time
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import BinaryIO, Generic, NamedTuple, TypeVar, cast

import numpy as np

from dinov2_win.data.images.drawings import Drawing
from dinov2_win.data.loading.availability import check_file_reachable, patient
from dinov2_win.system import files

MAX_ZIPPED_BYTES = 2 << 30  # of one member, which is unpacked into memory

_GZIP_MAGIC = b"\x1f\x8b"
_ZIP_HEADER = struct.Struct("<26xHH")  # It ends with the lengths of the two fields between it and the data.


T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the values that were used last, as long as their sizes add up to no more than `limit`, and always one.

    A file's frames and tiles are asked for one by one.
    """

    seconds_saved = 0.0  # by all instances, each time that a value did not have to be made again

    def __init__(self, limit: int, size_of: Callable[[T], int] = lambda _: 1) -> None:
        self._limit = limit
        self._size_of = size_of
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._seconds: dict[Hashable, float] = {}
        self._size = 0

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value of `key`, which is made if it has not been kept."""
        if key in self._values:
            Recent.seconds_saved += self._seconds[key]
        else:
            started = time.perf_counter()
            self._values[key] = make()
            self._seconds[key] = time.perf_counter() - started
            self._size += self._size_of(self._values[key])
        self._values.move_to_end(key)
        while self._size > self._limit and len(self._values) > 1:
            oldest_key, oldest = self._values.popitem(last=False)
            del self._seconds[oldest_key]
            self._size -= self._size_of(oldest)
        return self._values[key]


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


class ImageRef(NamedTuple):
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
    drawing: Drawing | None = None  # of a mask whose file holds shapes


class UnreadableImage(Exception):
    """One image is corrupt or unsuitable. The message completes "Skipping NAME: ..."."""


# What reading a file's bytes can raise, if it is gone or its compressed form is corrupt.
READ_ERRORS = (OSError, EOFError, struct.error, zlib.error, lzma.LZMAError, zipfile.BadZipFile, UnreadableImage)


@patient
def open_file(ref: ImageRef) -> BinaryIO:
    """Open the file that holds `ref`. It gets a second chance, in case its drive was away for a moment."""
    try:
        return open(ref.path, "rb")
    except OSError:
        check_file_reachable(ref.path, ref.container)
        return files.retry(lambda: open(ref.path, "rb"), files.BRIEFLY)


@contextlib.contextmanager
def open_image_bytes(ref: ImageRef) -> Iterator[BinaryIO]:
    """Open one image as a file of its own, even if it is a member of an archive."""
    with open_file(ref) as file:
        if ref.size is None:
            yield file
            return
        if ref.frame:  # Its other frames will be asked for too.
            member = _recent_members.get(file_key(ref), lambda: _read_member(file, ref))
        else:
            member = _read_member(file, ref)
        if member.startswith(_GZIP_MAGIC):  # Some of ImageNet-22k's images are compressed.
            yield cast(BinaryIO, gzip.GzipFile(fileobj=io.BytesIO(member)))
        else:
            yield io.BytesIO(member)


def file_key(ref: ImageRef) -> Hashable:
    """Return what tells an image's file, as it is now, from all others."""
    try:
        return ref.path, ref.offset, ref.size, stamp_of(os.stat(ref.path))
    except OSError:  # Opening it then says why.
        return None


def stamp_of(status: os.stat_result) -> tuple[int, int, int]:
    """Return what changes with a file. One that was copied over another may have kept its time of modification."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_member(file: BinaryIO, ref: ImageRef) -> bytes:
    assert ref.size is not None, "The image lies inside an archive."
    file.seek(ref.offset)
    return _unzip(file, ref.size, ref.zip_entry) if ref.zip_entry else file.read(ref.size)


def _unzip(file: BinaryIO, packed_size: int, entry: ZipEntry) -> bytes:
    """Read the member whose header comes next. `ZipFile` would first read the whole directory, for each image."""
    if entry.size > MAX_ZIPPED_BYTES:
        raise UnreadableImage(f"it unpacks to more than {MAX_ZIPPED_BYTES >> 30} GiB. Take it out of the zip file")
    file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), os.SEEK_CUR)
    info = zipfile.ZipInfo()
    info.compress_type, info.file_size, info.CRC = entry
    info.compress_size = packed_size
    return zipfile.ZipExtFile(file, "r", info).read(entry.size + 1)  # Reading to the end checks the CRC.
