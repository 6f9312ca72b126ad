"""Measures how well several ranks work together: their efficiency, and what load balancing gains."""

import contextlib
import multiprocessing
import statistics
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from dinov2_win.config import Config, with_values
from dinov2_win.data.specs import BUNDLED_TRAIN
from dinov2_win.diagnostics.measurement import Candidates, Row, median_seconds, millisecond_rows, speedup_row
from dinov2_win.diagnostics.training_step import build_step_runner, build_train_step, on_resident_batch
from dinov2_win.distributed.context import DistContext
from dinov2_win.system import interrupts
from dinov2_win.training.step_runner import StepRunner

_STEPS_TO_FIND_THE_SPLIT = 8


def measure_scaling(dist_ctx: DistContext, config: Config, photos: Path, strategy: str, rounds: int) -> list[Row]:
    """Time one job on all ranks, against as many independent runs side by side, and against one of those alone."""
    if dist_ctx.device.type == "cpu":
        torch.set_num_threads(1)
    independent_step = on_resident_batch(build_train_step(DistContext(dist_ctx.device), config), photos)
    joint_step = on_resident_batch(build_train_step(dist_ctx, config, strategy=strategy), photos)

    def step_on_main_rank() -> None:
        if dist_ctx.is_main:
            independent_step()

    candidates: Candidates = {"independent runs": independent_step, "one job": joint_step}
    if dist_ctx.device.type == "cuda":  # ranks may share a card, and then runs side by side slow each other down
        candidates["one rank alone"] = step_on_main_rank
    seconds_by_rank = dist_ctx.all_gather_object(median_seconds(dist_ctx, candidates, rounds))
    independent_seconds = statistics.mean(times["independent runs"] for times in seconds_by_rank)
    seconds = seconds_by_rank[0] | {"independent runs": independent_seconds}

    rows = millisecond_rows(seconds)
    rows.append(Row("efficiency", independent_seconds / seconds["one job"], "x"))
    if "one rank alone" in seconds:
        speedup = dist_ctx.size * seconds["one rank alone"] / seconds["one job"]
        rows.append(Row("images/s against one rank's", speedup, "x"))
    return [row._replace(name=f"{strategy}, {row.name}") for row in rows]


def measure_balancing(dist_ctx: DistContext, config: Config, rounds: int) -> list[Row]:
    """Time two CPU ranks with a core each. The second shares its core with a busy process, which halves its speed."""
    torch.set_num_threads(1)
    process = psutil.Process()
    cores = process.cpu_affinity()
    process.cpu_affinity([cores[0] if dist_ctx.is_main else cores[-1]])

    def build_runner(balance: bool) -> StepRunner:
        train_step = build_train_step(dist_ctx, with_values(config, {"parallel.balance": balance}), grad_accum_steps=3)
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
