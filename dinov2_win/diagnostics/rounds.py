"""Timing rivals side by side. Machines are noisy, so only figures from the same rounds compare."""

import statistics
import time
from collections.abc import Callable, Mapping

from dinov2_win.distributed.context import DistContext
from dinov2_win.system import hardware, waiting


def interleaved(dist_ctx: DistContext, candidates: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each rival's median seconds on this rank, after a round to warm up. All ranks start each turn together."""
    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds + 1):
        for name, rival in candidates.items():
            waiting.heartbeat()
            dist_ctx.barrier()
            start = time.perf_counter()
            rival()
            hardware.synchronize(dist_ctx.device)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(found[1:]) for name, found in seconds.items()}
