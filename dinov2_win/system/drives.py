"""Riding out a network or USB drive that goes away for a while.

A drive that is unmounted leaves an empty folder behind, which takes files as readily as the drive did. So an output
folder is known by a marker file in it, and while that is missing, nothing is written there.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from dinov2_win.errors import RunError
from dinov2_win.system import waiting

log = logging.getLogger(__name__)
T = TypeVar("T")

_seconds_by_marker: dict[Path, float] = {}  # for each guarded folder, how long its writers wait
_reading_seconds = 0.0


class OutputUnreachable(RunError):
    """An output folder has stayed away. Unlike the failure of a single write, that ends the work."""


def wait_until_back(place: object, is_back: Callable[[], bool], seconds: float, yields_to_stop: bool) -> bool:
    """Wait up to `seconds` for the drive of `place`, with signs of life for the launcher. Return whether it is back."""
    if is_back():
        return True
    log.warning("%s is gone. Waiting up to %g s for it (data.wait_seconds).", place, seconds)
    deadline = waiting.Deadline(seconds)
    while not is_back():
        if deadline.passed() or (yields_to_stop and waiting.stop_requested.is_set()):
            return False
        waiting.heartbeat()
        time.sleep(0.1)
    log.info("%s is back.", place)
    return True


@contextlib.contextmanager
def waiting_for_data(seconds: float) -> Iterator[None]:
    """For the length of a block, have whatever reads an image in this process wait up to `seconds` for its drive."""
    global _reading_seconds
    earlier = _reading_seconds
    _reading_seconds = seconds
    try:
        yield
    finally:
        _reading_seconds = earlier


def reading_seconds() -> float:
    """Return the limit that `waiting_for_data` has set, or 0."""
    return _reading_seconds


@contextlib.contextmanager
def guarding(marker: Path, seconds: float) -> Iterator[None]:
    """For the length of a block, have `patiently` wait up to `seconds` for the folder that holds the file `marker`."""
    _seconds_by_marker[marker] = seconds
    try:
        yield
    finally:
        del _seconds_by_marker[marker]


def guards() -> dict[Path, float]:
    """Return the marker and the seconds of each guarded folder, for a process that is to guard them too."""
    return dict(_seconds_by_marker)


def adopt(guarded: dict[Path, float]) -> None:
    """Take on the `guards` of another process, for the rest of this one's life."""
    _seconds_by_marker.update(guarded)


def is_away(path: Path) -> bool:
    """Return whether `path` is in a guarded folder, and its drive is gone."""
    marker = _marker_above(path)
    if marker is None:
        return False
    below = [step for step in (path, *path.parents) if marker.parent in step.parents]
    return not os.path.exists(marker) or any(map(is_broken_link, below))


def is_broken_link(path: Path) -> bool:
    """Return whether `path` is a link or a junction whose target is missing."""
    return os.path.lexists(path) and not os.path.exists(path)


def patiently(path: Path, action: Callable[[], T]) -> T:
    """Call `action`, which uses `path`, once its drive is there. Repeat it if the drive went away meanwhile."""
    marker = _marker_above(path)
    if marker is None:
        return action()
    folder = marker.parent
    # A request to stop does not end this wait, since the run has yet to save.
    while wait_until_back(folder, lambda: not is_away(path), _seconds_by_marker[marker], yields_to_stop=False):
        try:
            return action()
        except OutputUnreachable:
            raise
        except Exception:  # Libraries that write files raise errors of their own.
            if not is_away(path):
                raise
    raise OutputUnreachable(
        f"{folder} is gone: it was moved or renamed, or its drive is disconnected. Once it is back, repeat the "
        "command. A run resumes from its last checkpoint."
    )


def reliably(path: Path, question: Callable[[], T]) -> T:
    """Return the answer to a `question` about the files at `path`. While their drive is away, all seem absent."""
    while True:
        answer = patiently(path, question)
        if not is_away(path):
            return answer


def _marker_above(path: Path) -> Path | None:
    above = [marker for marker in _seconds_by_marker if path.is_relative_to(marker.parent)]
    return max(above, key=lambda marker: len(marker.parts), default=None)
