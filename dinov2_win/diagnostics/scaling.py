"""Measures how well ranks work together: whole steps, and each backend's collectives beside plain Gloo and a copy."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from dinov2_win.config import Config, resolve, with_values
from dinov2_win.diagnostics.measurement import (
    Builder,
    Candidates,
    Row,
    median_seconds,
    median_seconds_in_memory,
    millisecond_rows,
    speedup_row,
)
from dinov2_win.diagnostics.training_step import resident_step
from dinov2_win.distributed.connect import candidate_groups
from dinov2_win.distributed.context import DistContext

_INDEPENDENT = "independent runs"
_ALONE = "one rank alone"

_ELEMENTS = 16 << 20  # 64 MiB in fp32
_PLAIN_GLOO = "all-reduce, plain Gloo, CPU tensor"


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


@contextlib.contextmanager
def _own_run(
    dist_ctx: DistContext, config: Config, micro_batches: int, photos: Path, is_idle: bool = False
) -> Iterator[Callable[[], object] | None]:
    """Yield a step that this rank takes without the others. Unless it fits on all ranks, all yield None."""
    alone = DistContext(dist_ctx.device, local_size=dist_ctx.local_size, device_ranks=dist_ctx.device_ranks)
    built = contextlib.nullcontext(lambda: None) if is_idle else resident_step(alone, config, micro_batches, photos)
    with built as step:
        yield step if all(dist_ctx.all_gather_object(step is not None)) else None


def measure_collectives(dist_ctx: DistContext, rounds: int) -> list[Row]:
    """Time an all-reduce and an all-gather on each backend that works here."""
    tensor = torch.zeros(_ELEMENTS, device=dist_ctx.device)
    shards = list(tensor.chunk(dist_ctx.size))
    own_shard = shards[0].clone()
    cpu_tensor = tensor.cpu()
    copy = tensor.clone()

    groups, plain_gloo = candidate_groups(dist_ctx)
    candidates: Candidates = {
        "plain copy": lambda: copy.copy_(tensor),
        _PLAIN_GLOO: lambda: plain_gloo.allreduce([cpu_tensor]).wait(),
    }
    for backend, group in groups.items():
        candidates[f"all-reduce, {backend}"] = partial(dist.all_reduce, tensor, group=group)
        candidates[f"all-gather, {backend}"] = partial(dist.all_gather, shards, own_shard, group=group)
    seconds = median_seconds(dist_ctx, candidates, rounds)

    all_reduces = [f"all-reduce, {backend}" for backend in groups]
    fastest = min(all_reduces, key=lambda name: seconds[name])
    speedup = speedup_row(f"{fastest} against plain Gloo", seconds[fastest], baseline_seconds=seconds[_PLAIN_GLOO])
    return [*millisecond_rows(seconds), speedup]
