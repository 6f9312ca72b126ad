"""Measures what load balancing gains on two ranks of unequal speed."""

import contextlib
import multiprocessing
from collections.abc import Iterator

import psutil
import torch

from dinov2_win.config import Config, build_config, find_config, read_settings, with_values
from dinov2_win.data.datasets.specs import BUNDLED_TRAIN
from dinov2_win.diagnostics.measurement import (
    Row,
    format_table,
    median_seconds,
    millisecond_rows,
    speedup_row,
)
from dinov2_win.diagnostics.training_step import build_step_runner, build_train_step
from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.placement import Connection
from dinov2_win.launch.launcher import launch
from dinov2_win.launch.options import Launch
from dinov2_win.system import interrupts
from dinov2_win.training.step_runner import StepRunner

_STEPS_TO_FIND_THE_SPLIT = 8
_ROUNDS = 9


def measure_balancing(dist_ctx: DistContext, config: Config, rounds: int) -> list[Row]:
    """Time two CPU ranks with a core each. The second shares its core with a busy process, which halves its speed."""
    torch.set_num_threads(1)
    process = psutil.Process()
    cores = process.cpu_affinity()
    process.cpu_affinity([cores[0] if dist_ctx.is_main else cores[-1]])

    def build_runner(balance: bool) -> StepRunner:
        train_step = build_train_step(dist_ctx, with_values(config, {"parallel.balance": balance}), micro_batches=3)
        assert train_step is not None, "The demo model fits wherever torch does."
        return build_step_runner(train_step, BUNDLED_TRAIN)

    slowdown = contextlib.nullcontext() if dist_ctx.is_main else _busy_process()
    with slowdown, build_runner(balance=False) as even, build_runner(balance=True) as balanced:
        for _ in range(_STEPS_TO_FIND_THE_SPLIT):
            balanced.step()
        seconds = median_seconds(dist_ctx, {"even split": even.step, "balanced": balanced.step}, rounds)
    speedup = speedup_row("balanced against even", seconds["balanced"], baseline_seconds=seconds["even split"])
    return [*millisecond_rows(seconds), speedup]


@contextlib.contextmanager
def _busy_process() -> Iterator[None]:
    """Keep a child spinning for the length of a block. It inherits this process's core."""
    child = multiprocessing.get_context("spawn").Process(target=_spin, daemon=True)
    interrupts.start_child(child)
    try:
        yield
    finally:
        child.kill()


def _spin() -> None:
    interrupts.become_child()
    while True:
        pass


if __name__ == "__main__":
    demo = build_config(read_settings(find_config("demo")))
    rows, _ = launch(measure_balancing, demo, _ROUNDS, options=Launch(2, connection=Connection("cpu")))
    print(format_table("balance", rows))
