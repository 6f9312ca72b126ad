"""Where one image is stored, and how to get at its bytes."""

import contextlib
import gzip
import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, cast

import numpy as np

from dinov2_win.data.availability import check_reachable
from dinov2_win.system import files

_GZIP_MAGIC = b"\x1f\x8b"


class Source(NamedTuple):
    """Where one image is: a whole file, `size` bytes at `offset` inside one, or the gray `pixels` themselves."""

    name: str  # For messages.
    path: str = ""
    offset: int = 0
    size: int | None = None
    pixels: np.ndarray | None = None
    container: str = ""  # The dataset's folder or archive. If that is gone too, the image is not at fault.


class UnreadableImage(Exception):
    """One image is corrupt or unsuitable. The message completes "Skipping NAME: ..."."""


def open_file(source: Source) -> BinaryIO:
    """Open the file that holds `source`. It gets a second chance, in case its drive was away for a moment."""
    try:
        return open(source.path, "rb")
    except OSError:
        check_reachable(source.container)
        return files.retry(lambda: open(source.path, "rb"), files.BRIEFLY)


@contextlib.contextmanager
def open_image_bytes(source: Source) -> Iterator[BinaryIO]:
    """Open one image as a file of its own, even if it is a member of an archive."""
    with open_file(source) as file:
        if source.size is None:
            yield file
            return
        file.seek(source.offset)
        member = file.read(source.size)
        if member.startswith(_GZIP_MAGIC):  # Some of ImageNet-22k's images are compressed.
            yield cast(BinaryIO, gzip.GzipFile(fileobj=io.BytesIO(member)))
        else:
            yield io.BytesIO(member)
