"""Telling images whose drive has gone away from damaged ones, and waiting for them."""

import collections
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from dinov2_win.data.listing import online_only
from dinov2_win.data.loading.worker_pool import WorkerPool
from dinov2_win.errors import RunError
from dinov2_win.system import drives

log = logging.getLogger(__name__)

Job = TypeVar("Job")
Result = TypeVar("Result")


class DataUnreachable(RunError):
    """A whole folder or archive is gone, or a file cannot be downloaded, which says nothing about the images."""

    def __init__(self, message: str, container: str = "") -> None:
        super().__init__(message)
        self.container = container


def check_reachable(container: str) -> None:
    """Raise `DataUnreachable` if a dataset's folder or archive is gone. An empty name means that it has neither."""
    if not container or _is_reachable(container):
        return
    if online_only.is_online_only(container):
        raise DataUnreachable(online_only.describe(container), container)
    raise DataUnreachable(f"{container} is gone: it was moved or renamed, or its drive is disconnected.", container)


def check_file_reachable(path: str, container: str) -> None:
    """Raise `DataUnreachable` if a file in `container`, which could not be read, is not at fault itself."""
    check_reachable(container)
    if os.path.islink(path):
        check_reachable(os.path.dirname(os.path.realpath(path)))
    if online_only.is_online_only(path):
        check_reachable(path)


def map_patiently(
    workers: WorkerPool, function: Callable[[Job, np.ndarray], Result], jobs: Iterable[Job], seconds: float
) -> Iterator[tuple[Job, Result, np.ndarray]]:
    """Yield what `workers.map` does, but wait up to `seconds` for data that has gone away, and repeat the lost jobs."""
    remaining = iter(jobs)
    unfinished: collections.deque[Job] = collections.deque()

    def unfinished_then_remaining() -> Iterator[Job]:
        yield from list(unfinished)
        for job in remaining:
            unfinished.append(job)
            yield job

    while True:
        try:
            for item in workers.map(function, unfinished_then_remaining()):
                unfinished.popleft()
                yield item
        except DataUnreachable as error:
            _wait_for(error.container, seconds)
        else:
            return


def _wait_for(container: str, seconds: float) -> None:
    """Return once `container` is back. Raise if the time runs out first, or if the user stops the run."""
    if online_only.is_online_only(container):
        log.warning("%s", online_only.describe(container))
    if not drives.wait_until_back(container, lambda: _is_reachable(container), seconds, yields_to_stop=True):
        check_reachable(container)


def _is_reachable(container: str) -> bool:
    """Return whether a file or folder is there. An empty folder does not count, since an unmounted drive leaves one."""
    if os.path.isfile(container):
        return not online_only.is_out_of_reach(container)
    try:
        with os.scandir(container) as entries:
            return any(entries)
    except OSError:
        return False
