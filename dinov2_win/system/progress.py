"""Showing that a long scan is under way. A short one says nothing."""

import logging
import time

from dinov2_win.system import events, waiting

log = logging.getLogger(__name__)

_FIRST_LINE_SECONDS = 3.0
_SECONDS_BETWEEN_LINES = 10.0


class Ticker:
    """Counts the `things` that an `activity` has dealt with, and now and then logs a line about them."""

    def __init__(self, activity: str, things: str, total: int | None = None) -> None:
        self._activity = activity
        self._things = things
        self._total = total
        self._done = 0
        self._next_line = time.perf_counter() + _FIRST_LINE_SECONDS

    def advance(self, count: int = 1) -> None:
        """Count more things, which is also a sign that this rank has not hung."""
        waiting.heartbeat()
        self._done += count
        now = time.perf_counter()
        if now >= self._next_line and (self._total is None or self._done < self._total):
            self._next_line = now + _SECONDS_BETWEEN_LINES
            of_total = "" if self._total is None else f" of {self._total:,}"
            events.emit(events.Progress(self._activity, self._done, self._total))
            log.info("%s: %s%s %s.", self._activity, f"{self._done:,}", of_total, self._things)
