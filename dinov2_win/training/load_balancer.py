"""Sharing a step's micro-batches among the ranks, by their measured speed."""

import logging
import statistics
from collections.abc import Sequence

log = logging.getLogger(__name__)

_WINDOW_STEPS, _WINDOW_SECONDS = 4, 3.0  # what one measurement takes, at least
_ALIKE = 1.2  # ranks closer in speed than this get an even split, which keeps runs repeatable
_WORTHWHILE = 1.1


def split(micro_batches: int, costs: Sequence[float]) -> list[int]:
    """Counts, at least one each, that finish soonest given each rank's seconds for one micro-batch."""
    counts = [1] * len(costs)
    for _ in range(micro_batches - len(costs)):
        counts[min(range(len(costs)), key=lambda rank: (counts[rank] + 1) * costs[rank])] += 1
    return counts


class LoadBalancer:
    """All ranks feed it the same numbers, and so reach the same split."""

    def __init__(self, micro_batches: int, ranks: int, enabled: bool) -> None:
        self.counts = self._even = split(micro_batches, [1.0] * ranks)
        self._enabled = enabled and micro_batches > ranks > 1
        self._window: list[list[float]] = []
        self._seconds = 0.0

    def share(self, rank: int) -> range:
        return range(sum(self.counts[:rank]), sum(self.counts[: rank + 1]))

    def observe(self, work: Sequence[float], step_seconds: float) -> None:
        """`work` is the time that each rank's share took it."""
        if not self._enabled:
            return
        self._window.append([seconds / count for seconds, count in zip(work, self.counts)])
        self._seconds += step_seconds
        if len(self._window) < _WINDOW_STEPS or self._seconds < _WINDOW_SECONDS:
            return
        costs = [statistics.median(column) for column in zip(*self._window)]
        self._window, self._seconds = [], 0.0
        best = split(sum(self.counts), costs)
        now, then = (max(count * cost for count, cost in zip(counts, costs)) for counts in (self.counts, best))
        wanted = self._even if max(costs) < _ALIKE * min(costs) else best if now > _WORTHWHILE * then else self.counts
        if wanted != self.counts:
            log.info("By their measured speed, the ranks now take %s micro-batches of each step.", wanted)
            self.counts = wanted
