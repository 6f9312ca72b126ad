"""Measures how well several ranks work together: their efficiency, and what load balancing gains."""

import contextlib
import multiprocessing
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil
import torch

from dinov2_win.config import Config, resolve, with_values
from dinov2_win.data.datasets.specs import BUNDLED_TRAIN
from dinov2_win.diagnostics.measurement import (
    Builder,
    Row,
    median_seconds,
    median_seconds_in_memory,
    millisecond_rows,
    speedup_row,
)
from dinov2_win.diagnostics.training_step import build_step_runner, build_train_step, resident_step
from dinov2_win.distributed.context import DistContext
from dinov2_win.system import interrupts
from dinov2_win.training.step_runner import StepRunner

_STEPS_TO_FIND_THE_SPLIT = 8
_INDEPENDENT = "independent runs"
_ALONE = "one rank alone"


def measure_scaling(dist_ctx: DistContext, config: Config, photos: Path, rounds: int) -> list[Row]:
    """Time one job on all ranks under each strategy, against independent runs that each have one rank's images."""
    on_gpu = dist_ctx.device.type == "cuda"
    if not on_gpu:
        torch.set_num_threads(1)
    micro_batches = max(1, resolve(config).micro_batches // dist_ctx.size)
    strategies = ("ddp", "fsdp_heads", "fsdp", "auto") if on_gpu else ("ddp", "fsdp")

    builders: dict[str, Builder] = {_INDEPENDENT: partial(_own_run, dist_ctx, config, micro_batches, photos)}
    if on_gpu:  # ranks may share a card, and then runs side by side slow each other down
        builders[_ALONE] = partial(_own_run, dist_ctx, config, micro_batches, photos, is_idle=not dist_ctx.is_main)
    for strategy in strategies:
        with_strategy = with_values(config, {"parallel.strategy": strategy})
        builders[f"{strategy}, one job"] = partial(resident_step, dist_ctx, with_strategy, micro_batches, photos)
    seconds_by_rank = dist_ctx.all_gather_object(median_seconds_in_memory(dist_ctx, builders, rounds))

    seconds = seconds_by_rank[0]
    if _INDEPENDENT not in seconds:  # One rank cannot hold the model, so there is nothing to compare with.
        return millisecond_rows(seconds)
    seconds[_INDEPENDENT] = statistics.mean(times[_INDEPENDENT] for times in seconds_by_rank)
    rows = millisecond_rows(seconds)
    for strategy in strategies:
        job_seconds = seconds.get(f"{strategy}, one job")
        if job_seconds:
            rows.append(Row(f"{strategy}, efficiency", seconds[_INDEPENDENT] / job_seconds, "x"))
        if job_seconds and _ALONE in seconds:
            speedup = dist_ctx.size * seconds[_ALONE] / job_seconds
            rows.append(Row(f"{strategy}, images/s against one rank's", speedup, "x"))
    return rows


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
def _own_run(
    dist_ctx: DistContext, config: Config, micro_batches: int, photos: Path, is_idle: bool = False
) -> Iterator[Callable[[], object] | None]:
    """Yield a step that this rank takes without the others. Unless it fits on all ranks, all yield None."""
    alone = DistContext(dist_ctx.device, local_size=dist_ctx.local_size, device_ranks=dist_ctx.device_ranks)
    built = contextlib.nullcontext(lambda: None) if is_idle else resident_step(alone, config, micro_batches, photos)
    with built as step:
        yield step if all(dist_ctx.all_gather_object(step is not None)) else None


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
