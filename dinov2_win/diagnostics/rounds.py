"""Timing rivals side by side. Machines are noisy, so only figures from the same rounds compare."""

import statistics
import time
from collections.abc import Callable, Mapping

from dinov2_win.distributed.context import World
from dinov2_win.system import hardware, waiting


def interleaved(world: World, rivals: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each rival's median seconds on this rank, after a round to warm up. All ranks start each turn together."""
    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(rounds + 1):
        for name, rival in rivals.items():
            waiting.beat()
            world.barrier()
            start = time.perf_counter()
            rival()
            hardware.synchronize(world.device)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(found[1:]) for name, found in seconds.items()}
