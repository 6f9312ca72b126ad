"""Times candidates side by side, and lays out the figures. Importing this does not import torch."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dinov2_win.system import waiting

if TYPE_CHECKING:
    from dinov2_win.distributed.context import DistContext

Candidates = dict[str, Callable[[], object]]  # ways to do the same work, by name


class Row(NamedTuple):
    """One figure of the benchmark. The fields are the keys of its JSON file."""

    name: str
    value: float
    unit: str


def median_seconds(dist_ctx: "DistContext", candidates: Candidates, rounds: int) -> dict[str, float]:
    """Return each candidate's median time on this rank, after one more round to warm up.

    A machine's speed drifts, so the candidates take turns. All ranks start each turn together.
    """
    from dinov2_win.system import hardware

    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds + 1):
        for name, candidate in candidates.items():
            waiting.heartbeat()
            dist_ctx.barrier()
            start = time.perf_counter()
            candidate()
            hardware.synchronize(dist_ctx.device)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def millisecond_rows(seconds: Mapping[str, float]) -> list[Row]:
    """Return a row for each time."""
    return [Row(name, 1000 * value, "ms") for name, value in seconds.items()]


def speedup_row(name: str, seconds: float, baseline_seconds: float) -> Row:
    """Return a row that says how many times as fast as its baseline a candidate is."""
    return Row(name, baseline_seconds / seconds, "x as fast")


def format_table(title: str, rows: Sequence[Row]) -> str:
    """Return a section of the benchmark as it is printed."""
    lines = [f"  {row.name:<52}{row.value:>10.2f} {row.unit}" for row in rows]
    return "\n".join([title, *lines])
