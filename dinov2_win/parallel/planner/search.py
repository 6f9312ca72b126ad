"""Finding the fastest way to take a step in a given amount of memory. Nothing here touches a device."""

import math
from collections.abc import Iterator, Sequence

import torch

from dinov2_win.parallel.planner.memory import MemoryModel
from dinov2_win.parallel.planner.plan import STRATEGIES, Candidate
from dinov2_win.parallel.planner.speed import Rates, SpeedModel
from dinov2_win.parallel.planner.workload import Workload
from dinov2_win.system.hardware import GIB

HEADROOM = 1.12  # for fragmentation, and the estimate's own error
# The allocator cannot give one stream's free blocks to another. Uploads have a stream of their own, and FSDP several.
_STRANDED_BYTES = {"ddp": GIB // 4, "fsdp_heads": GIB // 2, "fsdp": GIB // 2, "fsdp_full": GIB // 2}
_MOST_TOKENS_TO_JOIN = 1 << 17  # With this many in a pass, its launches no longer matter.


class CandidateSearch:
    """Ranks the candidates that the settings allow, and that fit in `budget` bytes on each rank."""

    def __init__(
        self,
        work: Workload,
        budget: float,
        dtype: torch.dtype,
        device_type: str,
        rates: Rates,
        attention: str = "packed",
    ) -> None:
        self.work = work
        self.memory = MemoryModel(self.work, dtype, device_type, attention)
        self.speed = SpeedModel(self.work, dtype, rates)
        self._config = work.config
        self._budget = budget
        self._device_type = device_type

    def fastest(self) -> Candidate | None:
        """Return the fastest candidate that fits, if there is one."""
        return self.fastest_within(self._budget)

    def fastest_within(self, budget: float) -> Candidate | None:
        """Do the same for another `budget`."""
        return min(self._fitting(budget), key=self.speed.seconds, default=None)

    def smallest(self) -> Candidate:
        """Return the candidate that needs the least memory."""
        most_recomputed = self._recomputed_counts()[-1]
        candidates = (
            Candidate(strategy, most_recomputed, size) for strategy in self._strategies() for size in self._pass_sizes()
        )
        return min(candidates, key=self.need)

    def need(self, candidate: Candidate) -> float:
        """Return the free bytes with which `candidate` is admitted."""
        return HEADROOM * self.memory.peak(candidate) + _STRANDED_BYTES[candidate.strategy]

    def _fitting(self, budget: float) -> Iterator[Candidate]:
        """Yield, for each strategy and size of pass, the candidate that fits with the fewest recomputed blocks."""
        for strategy in self._strategies():
            for size in self._pass_sizes():
                for count in self._recomputed_counts():
                    candidate = Candidate(strategy, count, size)
                    if self.need(candidate) <= budget:
                        yield candidate
                        break

    def _strategies(self) -> list[str]:
        if self.work.ranks == 1:
            return ["ddp"]
        if self._config.parallel.strategy != "auto":
            return [self._config.parallel.strategy]
        equal_work = self._config.micro_batches % self.work.ranks == 0
        return [strategy for strategy in STRATEGIES if equal_work or strategy != "fsdp_full"]

    def _recomputed_counts(self) -> Sequence[int]:
        depth = self.work.arch.depth
        return {None: range(depth + 1), False: [0], True: [depth]}[self._config.train.activation_checkpointing]

    def _pass_sizes(self) -> list[int]:
        """Return the sizes at which a step takes each possible number of passes, smallest first."""
        work = self.work
        if self._config.train.images_per_forward:
            return [self._config.train.images_per_forward]
        split = {math.ceil(work.micro_batch / parts) for parts in range(1, work.micro_batch + 1)}
        if self._device_type == "cpu":  # It has no launches to save.
            return sorted(split)
        counts = {math.ceil(work.micro_batches / passes) for passes in range(1, work.micro_batches + 1)}
        joined = {count * work.micro_batch for count in counts}
        return sorted(split | {size for size in joined if size * work.tokens <= _MOST_TOKENS_TO_JOIN})
