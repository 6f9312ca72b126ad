"""Files that OneDrive, Dropbox or Google Drive show in a folder, but download only when they are read."""

import logging
import os
from collections.abc import Sequence

from dinov2_win.errors import UserError
from dinov2_win.system.windows import WINDOWS

log = logging.getLogger(__name__)

ADVICE = 'Go online and start OneDrive or its like, and choose "Always keep on this device" for the folder.'

_NOT_ON_THIS_DEVICE = 0x1000 | 0x400000  # FILE_ATTRIBUTE_OFFLINE and FILE_ATTRIBUTE_RECALL_ON_DATA_ACCESS
_FILES_TRIED = 3  # One file that fails may be at fault itself.


def is_online_only(file: str | os.DirEntry[str]) -> bool:
    """Return whether a file has yet to be downloaded. For a folder's entry, Windows has said so with the listing."""
    try:
        return bool(_attributes(file) & _NOT_ON_THIS_DEVICE)
    except OSError:
        return False


def is_out_of_reach(path: str) -> bool:
    """Return whether a file is online-only, and an attempt to download it fails."""
    if not is_online_only(path):
        return False
    try:
        with open(path, "rb") as file:
            file.read(1)
    except OSError:
        return True
    return False


def describe(path: str) -> str:
    """Say why a file that is out of reach cannot be read, and what to do."""
    return f"{path} is an online-only file, and cannot be downloaded now. {ADVICE}"


def require(file: str | os.DirEntry[str]) -> None:
    """Refuse a file that is out of reach, where listing a dataset has to read it."""
    if is_online_only(file) and is_out_of_reach(os.fspath(file)):
        raise UserError(describe(os.fspath(file)))


def report(paths: Sequence[str], place: str) -> None:
    """Refuse a dataset whose online-only files, at `paths`, are out of reach. Otherwise say that they are slow."""
    if not paths:
        return
    finding = f"{place} has online-only files, {len(paths):,} in all, such as {paths[0]}."
    if all(map(is_out_of_reach, paths[:_FILES_TRIED])):
        raise UserError(f"{finding} They cannot be downloaded now. {ADVICE}")
    log.warning("%s Each is downloaded when it is first read, which is slow and takes disk space.", finding)


def _attributes(file: str | os.DirEntry[str]) -> int:
    if not WINDOWS:
        return 0
    status = os.stat(file) if isinstance(file, str) else file.stat()
    return getattr(status, "st_file_attributes", 0)
