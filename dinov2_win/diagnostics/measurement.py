"""Times candidates side by side, and lays out the figures. Importing this does not import torch."""

import contextlib
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from dinov2_win.system import waiting

if TYPE_CHECKING:
    from dinov2_win.distributed.context import DistContext

Candidates = dict[str, Callable[[], object]]  # ways to do the same work, by name
# Makes a candidate, which holds memory until the block ends. It yields None for one that would not fit.
Builder = Callable[[], contextlib.AbstractContextManager[Callable[[], object] | None]]


class Row(NamedTuple):
    """One figure of the benchmark. The fields are the keys of its JSON file."""

    name: str
    value: float
    unit: str
    projected: bool = False  # whether it rests on the times of simulated cards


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


def median_seconds_in_memory(dist_ctx: "DistContext", builders: Mapping[str, Builder], rounds: int) -> dict[str, float]:
    """Return `median_seconds` of the candidates that fit. A GPU holds one at a time, since each may fill it."""
    from dinov2_win.system import hardware

    def measure(names: list[str]) -> dict[str, float]:
        with contextlib.ExitStack() as stack:
            built = {name: stack.enter_context(builders[name]()) for name in names}
            return median_seconds(dist_ctx, {name: call for name, call in built.items() if call}, rounds)

    groups = [[name] for name in builders] if dist_ctx.device.type == "cuda" else [list(builders)]
    seconds: dict[str, float] = {}
    for names in groups:
        seconds |= measure(names)
        hardware.release_memory(dist_ctx.device)
    return seconds


def millisecond_rows(seconds: Mapping[str, float]) -> list[Row]:
    """Return a row for each time."""
    return [Row(name, 1000 * value, "ms") for name, value in seconds.items()]


def speedup_row(name: str, seconds: float, baseline_seconds: float) -> Row:
    """Return a row that says how many times as fast as its baseline a candidate is."""
    return Row(name, baseline_seconds / seconds, "x as fast")


def format_table(title: str, rows: Sequence[Row]) -> str:
    """Return a section of the benchmark as it is printed."""
    lines = [f"  {row.name:<52}{row.value:>10.2f} {row.unit}{', projected' * row.projected}" for row in rows]
    return "\n".join([title, *lines])
