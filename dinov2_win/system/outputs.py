"""How commands write their results without costing the user a file. This module does not import torch.

The rule is that a command replaces only a file whose content shows it to be an earlier output of the same kind.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import shutil
import socket
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import psutil

from dinov2_win.errors import UserError
from dinov2_win.system import drives, files, waiting

log = logging.getLogger(__name__)

MARKER_PREFIX = ".writing-"  # of the file by which a command knows its output folder

_PARTIAL_FILE = re.compile(r"(.+)\.[0-9a-f]{8}\.partial")  # as `files.partial_path` names it
_SECONDS_TO_LET_GO = 2  # which a command that was just killed may need


class Kind(NamedTuple):
    """One kind of file that a command writes."""

    name: str  # It completes "This file is not ...".
    recognizes: Callable[[Path], bool]
    advice: str = "Choose another --output."


def keep_receipt(path: Path) -> None:
    """Note that we wrote this very content, for files that users edit, and that must then not be replaced."""
    with contextlib.suppress(OSError):
        receipt = drives.patiently(path, lambda: _receipt(path))
        receipt.parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def has_receipt(path: Path) -> bool:
    """Return whether a file is just as we wrote it."""
    return _receipt(path).exists()


def may_replace(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    """Return whether the file `path` is absent, empty, or an earlier output, which `is_ours` decides."""

    def is_free() -> bool:
        return not path.exists() or (path.is_file() and (not path.stat().st_size or is_ours(path)))

    try:
        return drives.reliably(path, is_free)
    except OSError as error:
        raise UserError(f"Cannot tell whether {path} may be replaced: {files.describe(error)}") from error


def check_replaceable(path: Path, kind: Kind) -> None:
    """Refuse to write `path` if that would replace anything but an earlier output of this `kind`."""
    if not may_replace(path, kind.recognizes):
        raise UserError(f"{path} exists, and is not {kind.name}: this command did not write it. {kind.advice}")


@contextlib.contextmanager
def guarded(folder: Path, seconds: float) -> Iterator[None]:
    """Have a block, and the ranks that it launches, wait up to `seconds` for the drive of an output folder.

    The marker names this machine and this process, so that a later command can remove one that a kill has left.
    """
    prefix = f"{MARKER_PREFIX}{zlib.crc32(socket.gethostname().encode()):08x}-"
    for leftover in folder.glob(f"{prefix}*"):
        with contextlib.suppress(OSError, ValueError):
            if not psutil.pid_exists(int(leftover.name.removeprefix(prefix))):
                leftover.unlink()
    marker = folder / f"{prefix}{os.getpid()}"
    files.write_atomically(marker, "")
    try:
        with drives.guarding(marker, seconds):
            yield
    finally:
        with contextlib.suppress(OSError):  # The drive may be gone.
            files.retry(marker.unlink, files.BRIEFLY)


@contextlib.contextmanager
def claimed(path: Path, kind: Kind) -> Iterator[None]:
    """Hold the output file `path` for this command, from the check that it may be replaced until it is written."""
    with locked(path):
        check_replaceable(path, kind)
        yield


@contextlib.contextmanager
def locked(path: Path, waits: bool = False) -> Iterator[None]:
    """Keep other commands from writing `path`, and remove what a killed one left of it.

    If another command holds it, this one is refused unless it `waits`. A process that dies lets go.
    """
    lock_file = path.with_name(f".{path.name.lstrip('.')}.lock")
    lock = filelock.FileLock(lock_file)
    acquire = functools.partial(drives.patiently, lock_file, lambda: _acquire(lock))  # A lock would make its folder.
    if not acquire():
        if not waits:
            raise UserError(f"Another command is writing {path}. Wait for it to end, or choose another output.")
        log.info("Waiting for another command that is writing to %s.", path.parent)
        while not acquire():
            waiting.heartbeat()
    try:
        remove_partial_files([path])
        yield
    finally:
        with contextlib.suppress(OSError):  # On Windows this fails, and releasing the lock removes the file.
            lock_file.unlink()
        lock.release()


@contextlib.contextmanager
def staging(folder: Path, command: str) -> Iterator[Path]:
    """Yield a hidden place in `folder` for files that belong together, to `move_into_place` once all are whole.

    Several runs of `command` in one folder take turns.
    """
    stage = folder / f".{command}.partial"  # On Windows, files from a temporary folder would stay private.
    with locked(folder / command, waits=True):
        shutil.rmtree(stage, ignore_errors=True)  # A killed command may have left it.
        try:
            yield files.writable_folder(stage)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def move_into_place(staged: Iterable[Path], folder: Path) -> None:
    """Move files or whole folders into `folder`, in this order. That takes no room on the disk."""
    targets = {path: folder / path.name for path in staged}
    remove_partial_files(targets.values())
    for path, target in targets.items():
        try:
            drives.patiently(folder, functools.partial(_move, path, target))
        except OSError as error:
            raise UserError(f"Cannot write {target}: {files.describe(error)}") from error


def remove_partial_files(paths: Iterable[Path]) -> None:
    """Remove what a kill left of earlier attempts to write `paths`. Nobody else may be writing them."""
    names_by_folder = defaultdict(set)
    for path in paths:
        names_by_folder[path.parent].add(path.name)
    for folder, names in names_by_folder.items():
        for leftover in folder.glob("*.partial"):
            match = _PARTIAL_FILE.fullmatch(leftover.name)
            if match and match[1] in names:
                with files.best_effort(f"remove {leftover}"):
                    leftover.unlink()


def _move(path: Path, target: Path) -> None:
    files.retry(lambda: path.replace(target))


def _receipt(path: Path) -> Path:
    with path.open("rb") as file:
        return files.cache_folder() / "manifests" / hashlib.file_digest(file, "sha256").hexdigest()[:32]


def _acquire(lock: filelock.BaseFileLock) -> bool:
    """Return False if another command holds `lock`."""
    try:
        lock.acquire(timeout=_SECONDS_TO_LET_GO)
    except filelock.Timeout:
        return False
    except (OSError, NotImplementedError) as error:  # Some network drives have no locks, and must stay usable.
        log.debug("Going on without %s: %s", lock.lock_file, error)
    return True
