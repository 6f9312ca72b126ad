"""Time limits that a sleeping computer does not use up, and the signs of life that the launcher watches."""

import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

stop_requested = threading.Event()  # the user or the scheduler wants this process to save and leave
_heartbeats = 0

_LONGEST_GAP_SECONDS = 2.0  # A longer gap between two polls means that the computer slept.


class Deadline:
    """A time limit that counts only time spent awake. Poll it at least once a second.

    The clock is `perf_counter`, since on Windows before Python 3.13 `monotonic` ticks only every 15.6 ms.
    """

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.reset()

    def reset(self) -> None:
        """Start counting from zero."""
        self.waited = 0.0
        self._polled = time.perf_counter()

    def passed(self) -> bool:
        """Update `waited`, and return whether the time is up."""
        now = time.perf_counter()
        self.waited += min(now - self._polled, _LONGEST_GAP_SECONDS)
        self._polled = now
        return self.waited > self.seconds


def call_within(seconds: float, call: Callable[[], T]) -> T:
    """Return the result of a `call` that may hang, or raise TimeoutError and leave it behind on its thread."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()  # unlike an executor's, it cannot keep the process alive
    deadline = Deadline(seconds)
    while not concurrent.futures.wait([outcome], timeout=0.5).done:
        heartbeat()
        if deadline.passed():
            raise TimeoutError(f"no result within {seconds:g} s")
    return outcome.result()


def heartbeat() -> None:
    """Report progress. A job in which no rank does for `parallel.timeout` seconds counts as hung."""
    global _heartbeats
    _heartbeats += 1


def heartbeats() -> int:
    """Return how often this process has reported progress."""
    return _heartbeats
