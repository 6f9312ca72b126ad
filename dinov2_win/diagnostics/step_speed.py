"""Measures the training step on one rank: as a run takes it, and in each other way that works here."""

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from dinov2_win.config import Config, resolve, with_values
from dinov2_win.data.datasets.specs import BUNDLED_TRAIN
from dinov2_win.data.transforms.views import dinov2_views
from dinov2_win.diagnostics.measurement import Row, median_seconds, median_seconds_in_memory, millisecond_rows
from dinov2_win.diagnostics.training_step import build_step_runner, build_train_step, on_resident_batches, resident_step
from dinov2_win.distributed.context import DistContext
from dinov2_win.kernels.attention import KERNELS, why_unusable
from dinov2_win.kernels.cpu_tuning import onednn_linear
from dinov2_win.parallel.planner.accelerators import why_no_compile
from dinov2_win.parallel.planner.workload import Workload
from dinov2_win.system import gpus, hardware

_WHOLE = "whole step, from small images"
_FROM_FILES = "whole step, from JPEG files"
_RESIDENT = "resident batches"

_BUS_COPIES = ("Memcpy HtoD", "Memcpy DtoH")


def measure_step_speed(dist_ctx: DistContext, config: Config, photos: Path, rounds: int) -> list[Row]:
    """Time a step of the whole global batch, and compare its arithmetic with that of a large matrix product."""
    micro_batches = resolve(config).micro_batches
    dtype = hardware.DTYPES[dist_ctx.precision(config.train.precision)]
    eager = with_values(config, {"train.compile": False})
    rows = _measure_planned_step(dist_ctx, eager, micro_batches, photos, rounds)
    hardware.release_memory(dist_ctx.device)

    builders = {
        f"{_RESIDENT}, {name}": partial(resident_step, dist_ctx, with_values(eager, settings), micro_batches, photos)
        for name, settings in _usable_variants(config, dist_ctx.device, dtype).items()
    }
    side = 8192 if dist_ctx.device.type == "cuda" else 3072
    product = {"product": partial(_matrix_product, side, dist_ctx.device, dtype)}
    seconds = median_seconds_in_memory(dist_ctx, builders | product, rounds)
    product_rate = 2 * side**3 / seconds.pop("product")  # FLOP/s
    rows += [*millisecond_rows(seconds), Row("large matrix product", product_rate / 1e9, "GFLOP/s")]

    resident = next((row for row in rows if row.name == _RESIDENT), None)
    if resident and config.adapt.trains_everything and config.method_name == "dinov2":  # which `_needed_flops` assumes
        step_rate = _needed_flops(Workload(resolve(config), ranks=1)) / (resident.value / 1000)
        rows.append(Row("the step's share of that rate", 100 * step_rate / product_rate, "%"))
    return rows


def _measure_planned_step(
    dist_ctx: DistContext, config: Config, micro_batches: int, photos: Path, rounds: int
) -> list[Row]:
    """Time the planner's step with and without loading. Small images spare the workers, but not the GPU."""
    train_step = build_train_step(dist_ctx, config, micro_batches)
    if train_step is None:
        return []
    images = train_step.config.global_batch

    def time_steps(name: str, step: Callable[[], object]) -> float:
        # One after the other, as in a run: each step prepares the next, and the workers get no pause to catch up in.
        return median_seconds(dist_ctx, {name: step}, rounds)[name]

    seconds = {_RESIDENT: time_steps(_RESIDENT, on_resident_batches(train_step, photos))}
    with build_step_runner(train_step, photos) as runner:
        seconds[_FROM_FILES] = time_steps(_FROM_FILES, runner.step)
    if dist_ctx.device.type != "cuda":
        return millisecond_rows(seconds)

    with build_step_runner(train_step, BUNDLED_TRAIN) as runner:
        seconds[_WHOLE] = time_steps(_WHOLE, runner.step)
        activity = measure_activity(runner.step, dist_ctx.device)
    rows = [*millisecond_rows(seconds), Row(f"{_WHOLE}, for each 32", 1000 * seconds[_WHOLE] * 32 / images, "ms")]
    if activity.launches:  # A torch build may lack the profiler for CUDA.
        rows.append(Row("launches for each image in it", activity.launches / images, "launches"))
        rows.append(Row("share of it in which the card is busy", 100 * activity.busy_seconds / seconds[_WHOLE], "%"))
    return rows


def _usable_variants(config: Config, device: torch.device, dtype: torch.dtype) -> dict[str, dict[str, object]]:
    """Return the settings for each other way to take a step on this device."""
    variants: dict[str, dict[str, object]] = {"all blocks recomputed": {"train.activation_checkpointing": True}}
    if device.type == "cuda":
        variants["sdpa"] = {"train.attention": "sdpa"}
    if not why_unusable(KERNELS["xformers"], device, dtype):
        variants["xformers"] = {"train.attention": "xformers"}
    if device.type == "cuda" and dtype == torch.float16 and not config.train.fp16_accumulation:
        variants["fp16 accumulation"] = {"train.fp16_accumulation": True}
    wants_compile = config.train.compile or device.type == "cuda"
    if wants_compile and not why_no_compile(device, dtype):
        variants["compiled"] = {"train.compile": True}
    return variants


@contextlib.contextmanager
def _matrix_product(side: int, device: torch.device, dtype: torch.dtype) -> Iterator[Callable[[], object]]:
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    yield lambda: onednn_linear(matrix, matrix)


def _needed_flops(work: Workload) -> float:
    """Return the arithmetic of the method itself: each product once for the teacher, and thrice for the student."""
    config = work.config
    arch = work.arch

    def in_block(tokens: int) -> int:
        return 2 * tokens * work.block_parameters + 4 * tokens**2 * arch.embed_dim  # its layers, and attention

    of_views = [in_block(arch.sequence_length(view.size)) for view in dinov2_views(config)]
    backbones = arch.depth * sum(of_views[:2]) + 3 * sum(work.keep_rates) * sum(of_views)
    head_count = 2 if config.ibot.separate_head else 1
    in_head = 2 * (work.parameters - work.backbone_parameters) / head_count
    student_rows = work.student_pass.used_tokens or work.tokens
    head_rows = (student_rows - config.crops.local_crops_number) + 3 * student_rows
    return work.images * (backbones + in_head * head_rows)


class Activity(NamedTuple):
    """A card's work."""

    launches: float  # of kernels and copies
    busy_seconds: float  # in kernels; copies over the bus run beside them


def measure_activity(call: Callable[[], object], device: torch.device) -> Activity:
    """Return what `call` makes the card do: by torch's profiler, or on a simulated card by its own counters."""
    hardware.synchronize(device)
    if gpus.is_simulated(hardware.device_name(device)):
        cardsim = importlib.import_module("cardsim")
        before = cardsim.counters()
        call()
        after = cardsim.counters()
        return Activity(after.launches - before.launches, after.busy_seconds - before.busy_seconds)

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        hardware.synchronize(device)
    return summarize(event for event in profiler.events() or [] if event.device_type == DeviceType.CUDA)


def summarize(events: Iterable[Any]) -> Activity:
    """Add up the profiler's `events`."""
    spans = [(event.name, event.time_range.elapsed_us()) for event in events]
    microseconds = sum(elapsed for name, elapsed in spans if not name.startswith(_BUS_COPIES))
    return Activity(len(spans), microseconds / 1e6)
