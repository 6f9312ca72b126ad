"""Sharing a step's micro-batches among the ranks, so that a faster card takes more of them."""

import logging
import statistics
from collections.abc import Sequence

log = logging.getLogger(__name__)

# A measurement of the ranks' speeds lasts at least this many steps and this many seconds.
_WINDOW_STEPS = 4
_WINDOW_SECONDS = 3.0
_MIN_SPEED_RATIO = 1.2  # ranks that are closer in speed get an even split, which keeps runs repeatable
_MIN_GAIN = 1.1  # a new split must be this much faster than the present one


def best_split(micro_batches: int, costs: Sequence[float]) -> list[int]:
    """Return the counts that finish soonest, given each rank's seconds for one micro-batch. Each gets at least one."""
    counts = [1] * len(costs)
    for _ in range(micro_batches - len(costs)):
        finish_times = [(count + 1) * cost for count, cost in zip(counts, costs, strict=True)]
        counts[finish_times.index(min(finish_times))] += 1
    return counts


class LoadBalancer:
    """Keeps the number of micro-batches of each rank. All ranks give it the same numbers, and so get the same split."""

    def __init__(self, micro_batches: int, ranks: int, enabled: bool) -> None:
        self._even_counts = best_split(micro_batches, [1.0] * ranks)
        self.counts = self._even_counts
        self._enabled = enabled and micro_batches > ranks > 1
        self._window: list[list[float]] = []  # for each recent step, each rank's seconds for one micro-batch
        self._window_seconds = 0.0

    def micro_batch_ids(self, rank: int) -> range:
        """Return which of a step's micro-batches `rank` takes."""
        first = sum(self.counts[:rank])
        return range(first, first + self.counts[rank])

    def observe(self, seconds_by_rank: Sequence[float], step_seconds: float) -> None:
        """Take in how long each rank worked on its micro-batches in one step, and now and then change the split."""
        if not self._enabled:
            return
        self._window.append([seconds / count for seconds, count in zip(seconds_by_rank, self.counts, strict=True)])
        self._window_seconds += step_seconds
        if len(self._window) < _WINDOW_STEPS or self._window_seconds < _WINDOW_SECONDS:
            return

        costs = [statistics.median(rank_costs) for rank_costs in zip(*self._window)]
        self._window = []
        self._window_seconds = 0.0
        counts = self._choose_counts(costs)
        if counts != self.counts:
            log.info("By their measured speed, the ranks now take %s micro-batches of each step.", counts)
            self.counts = counts

    def _choose_counts(self, costs: list[float]) -> list[int]:
        if max(costs) < _MIN_SPEED_RATIO * min(costs):
            return self._even_counts
        best = best_split(sum(self.counts), costs)
        is_worthwhile = slowest_rank(self.counts, costs) > _MIN_GAIN * slowest_rank(best, costs)
        return best if is_worthwhile else self.counts


def slowest_rank(counts: list[int], costs: list[float]) -> float:
    """Return how long the step takes that gives each rank its count of micro-batches."""
    return max(count * cost for count, cost in zip(counts, costs, strict=True))
