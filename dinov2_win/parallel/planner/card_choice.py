"""What each card adds to a run, and which cards it is better without. Nothing here touches a device."""

from collections.abc import Sequence
from typing import NamedTuple

from dinov2_win.config import Config, with_values
from dinov2_win.parallel.load_balancer import best_split, slowest_rank
from dinov2_win.parallel.planner.rates import Machine
from dinov2_win.parallel.planner.search import CandidateSearch
from dinov2_win.parallel.planner.speed import Rates
from dinov2_win.parallel.planner.workload import Workload
from dinov2_win.system import hardware

_CLEARLY_FASTER = 1.05  # Fewer cards must be this much faster, since the forecast is rough.

Ranks = tuple[int, ...]


class LeftOpen(NamedTuple):
    """Which settings of a run follow from its cards, and so would be others on other cards."""

    precision: bool = False
    global_batch: bool = False

    @classmethod
    def of(cls, asked: Config, is_resumed: bool = False) -> "LeftOpen":
        """Return what a config leaves open. A resumed run has its batch already."""
        return cls(asked.train.precision == "auto", asked.train.global_batch_size is None and not is_resumed)


class CardChoice:
    """Forecasts the speed of `work` in `precision` on all cards of a machine, and on fewer."""

    def __init__(self, machine: Machine, work: Workload, precision: str, left_open: LeftOpen) -> None:
        self._machine = machine
        self._work = work
        self._precision = precision
        self._left_open = left_open
        self._all = tuple(range(len(machine.cards)))
        self.speeds = {ranks: self._images_per_second(ranks) for ranks in self._worth_trying()}  # 0 if it cannot run

    def gain(self) -> float | None:
        """Return how many times as fast all cards are as the best one alone, or None if either cannot run."""
        alone = max(speed for ranks, speed in self.speeds.items() if len(ranks) == 1)
        return self.speeds[self._all] / alone if alone and self.speeds[self._all] else None

    def ranks_to_leave_out(self) -> list[int]:
        """Return the ranks whose cards would slow the run or stop it."""
        fastest = max(self.speeds.values())
        largest_first = sorted(self.speeds, key=len, reverse=True)
        kept = next(ranks for ranks in largest_first if _CLEARLY_FASTER * self.speeds[ranks] >= fastest)
        return [rank for rank in self._all if rank not in kept]

    def harm(self) -> str:
        """Say what those cards would do to the run."""
        if self.speeds[self._all]:
            return f"the run would be about {self.speeds[self._all] / max(self.speeds.values()):.0%} as fast"
        if self._work.config.micro_batches < len(self._all):
            return "a step would not have work for every card"
        return "the run would not fit in video memory"

    def _worth_trying(self) -> list[Ranks]:
        """Return, for each number of cards, the fastest ones, those with the most memory, and the best connected."""
        cards = self._machine.cards
        flops = self._machine.flops(self._precision)
        free_gib = [round(card.free_bytes / hardware.GIB, 0) for card in cards]
        merits = [flops, free_gib, self._machine.slot_speeds()]
        orders = [sorted(self._all, key=lambda rank: -merit[rank]) for merit in merits]
        best_few = [tuple(sorted(order[: last + 1])) for order in orders for last in self._all]
        return list(dict.fromkeys(best_few))

    def _images_per_second(self, ranks: Ranks) -> float:
        machine = self._machine.only(ranks)
        config = self._work.config
        if self._left_open.global_batch:
            config = with_values(config, {"train.global_batch_size": config.train.batch_size_per_gpu * len(ranks)})
        if config.micro_batches < len(ranks):
            return 0
        precision = self._precision
        if self._left_open.precision:
            precision = hardware.common_precision([card.best_precision for card in machine.cards])

        work = self._work.on_other_ranks(config, len(ranks))
        rates = Rates(_effective_flops(work, machine.flops(precision)), machine.link_bytes_per_second)
        search = CandidateSearch(work, machine.least_free_bytes, hardware.DTYPES[precision], "cuda", rates)
        fastest = search.fastest()
        return config.global_batch / search.speed.seconds(fastest) if fastest else 0


def _effective_flops(work: Workload, flops: Sequence[float]) -> float:
    """Return the speed of equal cards that would be as fast as these, among which the balancer divides the work."""
    if not work.config.parallel.balance:
        return min(flops)
    costs = [1 / own for own in flops]
    return work.micro_batches / slowest_rank(best_split(work.config.micro_batches, costs), costs)
