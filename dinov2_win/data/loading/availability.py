"""Telling images whose drive has gone away from damaged ones, and waiting for them."""

import collections
import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import ParamSpec, TypeVar

import numpy as np

from dinov2_win.data.listing import online_only
from dinov2_win.data.loading.worker_pool import WorkerPool
from dinov2_win.errors import RunError
from dinov2_win.system import drives

log = logging.getLogger(__name__)

Job = TypeVar("Job")
Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")


class DataUnreachable(RunError):
    """A whole folder or archive is gone, or a file cannot be downloaded, which says nothing about the images."""

    def __init__(self, message: str, container: str = "") -> None:
        super().__init__(message)
        self.container = container
        self.is_final = False  # whether it has been waited for in vain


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


def read_patiently(read: Callable[[], Result], seconds: float) -> Result:
    """Return what `read` does, but wait up to `seconds` for data that has gone away, and then call it again."""
    while True:
        try:
            return read()
        except DataUnreachable as error:
            _wait_out(error, seconds)


def patient(read: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Have a function that reads a dataset's file wait as long as `drives.waiting_for_data` says.

    Ranks wait so. Their workers do not, and leave that to `map_patiently`.
    """

    @functools.wraps(read)
    def waiting_read(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        return read_patiently(lambda: read(*arguments, **keywords), drives.reading_seconds())

    return waiting_read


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
            _wait_out(error, seconds)
        else:
            return


def _wait_out(error: DataUnreachable, seconds: float) -> None:
    """Return once the data is back. Raise `error` if the time runs out first, or if the user stops the run."""
    if error.is_final or not seconds:
        raise error
    container = error.container
    if online_only.is_online_only(container):
        log.warning("%s", online_only.describe(container))
    if not drives.wait_until_back(container, lambda: _is_reachable(container), seconds, yields_to_stop=True):
        error.is_final = True
        raise error


def _is_reachable(container: str) -> bool:
    """Return whether a file or folder is there. An empty folder does not count, since an unmounted drive leaves one."""
    if os.path.isfile(container):
        return not online_only.is_out_of_reach(container)
    try:
        with os.scandir(container) as entries:
            return any(entries)
    except OSError:
        return False
