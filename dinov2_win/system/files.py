"""Files that survive long paths, virus scanners, full disks, lost drives and power cuts."""

import contextlib
import errno
import functools
import itertools
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

from dinov2_win.errors import RunError, UserError
from dinov2_win.system import drives
from dinov2_win.system.windows import WINDOWS

log = logging.getLogger(__name__)
T = TypeVar("T")
Content = str | bytes | Callable[[BinaryIO], object]

# Seconds for which `retry` keeps trying. The more a failure would cost, the longer.
BRIEFLY = 0.25
A_WHILE = 8.0
A_MINUTE = 60.0

_EXTENDED_PREFIX = "\\\\?\\"  # \\?\
_EXTENDED_SHARE_PREFIX = "\\\\?\\UNC\\"  # \\?\UNC\
_SHARE_PREFIX = "\\\\"  # as in \\server\share
_TRANSIENT_ERRORS = (errno.EACCES, errno.EBUSY, errno.ENOSPC, errno.ENOTEMPTY)


def full_path(path: str | os.PathLike[str]) -> Path:
    r"""Return an absolute path. On Windows it has the \\?\ form, which has no 260-character limit."""
    text = os.path.abspath(os.path.expanduser(path))
    if not WINDOWS or text.startswith(_EXTENDED_PREFIX):
        return Path(text)
    if text.startswith(_SHARE_PREFIX):
        return Path(_EXTENDED_SHARE_PREFIX + text.removeprefix(_SHARE_PREFIX))
    return Path(_EXTENDED_PREFIX + text)


def plain(text: object) -> str:
    """Return `text` with its paths as people write them, without the prefixes that `full_path` adds."""
    return str(text).replace(_EXTENDED_SHARE_PREFIX, _SHARE_PREFIX).replace(_EXTENDED_PREFIX, "")


def retry(action: Callable[[], T], seconds: float = A_WHILE) -> T:
    """Repeat `action` while a file is held open (WinError 5 or 32) or the disk is full, since both often pass."""
    waited = 0.0
    pause = 0.05
    while waited < seconds:
        try:
            return action()
        except OSError as error:
            if error.errno not in _TRANSIENT_ERRORS:
                raise
        time.sleep(pause)
        waited += pause
        pause = min(2 * pause, 1.0)
    return action()


def partial_path(path: Path) -> Path:
    """Return a new name beside `path`, for content that is not yet whole."""
    return path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")


def write_atomically(path: Path, content: Content, seconds: float = A_WHILE) -> None:
    """Write all of `content` to `path`, or else leave what it held. Of two writers at once, the later wins.

    `content` may be a function that writes to an open file, and that can be called again. Failures that may pass are
    retried for `seconds`.
    """
    partial = partial_path(path)

    def write() -> None:
        with partial.open("wb") as file:
            if callable(content):
                _call_writer(content, file)
            elif isinstance(content, str):
                file.write(content.encode(errors="backslashreplace"))
            else:
                file.write(content)
            file.flush()
            os.fsync(file.fileno())

    def write_and_rename() -> None:
        retry(write, seconds)
        retry(lambda: partial.replace(path), seconds)

    try:
        drives.patiently(path, write_and_rename)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {describe(error)}") from error
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_at(path: Path, offset: int, content: memoryview) -> None:
    """Write one part of a file, which begins anew at the `offset` 0. The part then outlasts the loss of its drive."""

    def write() -> None:
        with retry(lambda: path.open("r+b" if offset else "wb")) as file:
            file.seek(offset)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())

    drives.patiently(path, write)


def append_whole(path: Path, record: bytes) -> None:
    """Add all of `record` to the file or none of it, since a torn record would spoil the ones after it."""
    drives.patiently(path, lambda: _append_or_truncate(path, record))


def _append_or_truncate(path: Path, record: bytes) -> None:
    with retry(lambda: path.open("ab", buffering=0), BRIEFLY) as file:
        length = file.seek(0, os.SEEK_END)
        try:
            while record:
                written = file.write(record)
                record = record[written:]
        except OSError:
            file.truncate(length)
            raise


def set_aside(folder: Path, paths: Sequence[Path]) -> Path:
    """Move all of `paths`, or none, from `folder` to a new subfolder `earlier-<n>`, and return that."""
    return drives.patiently(folder, lambda: _move_to_new_subfolder(folder, paths))


def _move_to_new_subfolder(folder: Path, paths: Sequence[Path]) -> Path:
    candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
    target = next(candidate for candidate in candidates if not candidate.exists())
    moved = []
    try:
        target.mkdir()
        for path in paths:
            destination = target / path.relative_to(folder)
            destination.parent.mkdir(parents=True, exist_ok=True)
            retry(functools.partial(path.rename, destination))
            moved.append((destination, path))
    except OSError as error:
        for destination, path in moved:
            destination.rename(path)
        raise UserError(f"Cannot move the earlier work in {folder} aside: {describe(error)}") from error
    return target


def _call_writer(writer: Callable[[BinaryIO], object], file: BinaryIO) -> None:
    try:
        writer(file)
    except RuntimeError as error:  # `torch.save` hides a full disk behind its own failure to finish
        if isinstance(error.__context__, OSError):
            raise error.__context__ from None
        raise


def describe(error: OSError) -> str:
    """Return the cause of `error` in words, with advice if we have any."""
    advice = {
        errno.ENOSPC: "Free some disk space.",
        errno.EFBIG: "This drive does not take files so large.",
        errno.EACCES: "Another program may hold it open, or you lack permission.",
    }
    return f"{error.strerror or error}. {advice.get(error.errno or 0, '')}".strip()


@contextlib.contextmanager
def best_effort(what: str) -> Iterator[None]:
    """Log a failure to do `what` and carry on, for writes and cleanup that are no reason to stop a run."""
    try:
        yield
    except drives.OutputUnreachable:
        raise
    except (OSError, RunError) as error:
        log.warning("Could not %s, carrying on: %s", what, error)


def make_folder(folder: Path) -> None:
    """Create a folder and its parents if need be, but not in the place of an output folder whose drive is away."""
    drives.patiently(folder, lambda: folder.mkdir(parents=True, exist_ok=True))


def writable_folder(path: str | os.PathLike[str]) -> Path:
    """Create a folder if need be, check that it takes a file, and return its full path."""
    folder = full_path(path)
    probe = folder / f".probe-{os.getpid()}"
    try:
        make_folder(folder)
        drives.patiently(probe, lambda: probe.write_bytes(b"probe"))
    except OSError as error:
        if link := next(filter(drives.is_broken_link, (folder, *folder.parents)), None):
            raise UserError(f"{link} is a link to a place that is gone. Connect its drive.") from error
        raise UserError(f"Cannot write to the folder {folder}: {describe(error)} Choose another.") from error
    finally:
        with contextlib.suppress(OSError):
            probe.unlink()
    return folder


def writable_file(path: str, suffixes: tuple[str, ...]) -> Path:
    """Check an output file's name and folder before the work begins, and return its full path."""
    file = full_path(path)
    if file.suffix.lower() not in suffixes or file.is_dir():
        raise UserError(f"The output {path} must be a file whose name ends in {' or '.join(suffixes)}.")
    return writable_folder(file.parent) / file.name


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a temporary folder with an ASCII path: on Windows, torch's file store cannot open others."""
    parent = tempfile.gettempdir()
    if WINDOWS and not parent.isascii():
        parent = os.environ.get("PUBLIC", parent)
    return tempfile.TemporaryDirectory(prefix="dinov2_win-", dir=parent, ignore_cleanup_errors=True)


def cache_folder() -> Path:
    """Return the folder for what the project can download or compute again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dinov2_win")
