"""Builds training steps outside a run, and measures their speed and memory."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from dinov2_win.config import Config, resolve, with_values
from dinov2_win.data.corrupt_images import CorruptImageReport
from dinov2_win.data.loader import Loader
from dinov2_win.data.specs import open_dataset
from dinov2_win.diagnostics.measurement import Candidates, Row, median_seconds, millisecond_rows, speedup_row
from dinov2_win.distributed.context import DistContext
from dinov2_win.fast_paths.attention import KERNELS, why_unusable
from dinov2_win.fast_paths.cpu_tuning import onednn_linear
from dinov2_win.system import hardware
from dinov2_win.training import train_state
from dinov2_win.training.accelerators import why_no_compile
from dinov2_win.training.memory import MemoryModel
from dinov2_win.training.planner import Plan
from dinov2_win.training.step_runner import StepRunner
from dinov2_win.training.train_step import TrainStep

_FROM_FILES = "sdpa, from JPEG files"


def build_train_step(dist_ctx: DistContext, config: Config, grad_accum_steps: int = 1, **choices: Any) -> TrainStep:
    """Return a step with fresh weights. `choices` are fields of its `Plan`."""
    global_batch_size = config.train.batch_size_per_gpu * dist_ctx.size * grad_accum_steps
    config = with_values(config, {"train.global_batch_size": global_batch_size})
    plan = Plan(precision=dist_ctx.precision(config.train.precision), **choices)
    hardware.allow_tf32(dist_ctx.device, plan.dtype)
    train_step = TrainStep(dist_ctx, resolve(config), plan)
    train_state.initialize(train_step)
    return train_step


def build_step_runner(train_step: TrainStep, data: str | Path) -> StepRunner:
    """Return a runner that feeds `train_step` from a folder or a dataset spec, as a real run does."""
    dataset = open_dataset(str(data))
    return StepRunner(train_step, dataset, CorruptImageReport(len(dataset), 0))


def on_resident_batch(train_step: TrainStep, photos: Path) -> Callable[[], None]:
    """Return a function that takes a step on a micro-batch that stays on the device, so that no loading is timed."""
    dist_ctx = train_step.dist_ctx
    dataset = open_dataset(str(photos))
    with Loader(dataset, train_step.config, dist_ctx.device, train_step.plan.dtype, workers=0) as loader:
        micro_batches = list(loader.stream([0], range(dist_ctx.rank, dist_ctx.rank + 1)))

    def step() -> None:
        train_step(micro_batches)
        train_step.clock.read()  # as a real run does after each step

    return step


def measure_step_speed(dist_ctx: DistContext, config: Config, photos: Path, rounds: int) -> list[Row]:
    """Time a step with each kernel and accelerator that works here, and compare it with a large matrix product."""
    on_gpu = dist_ctx.device.type == "cuda"
    plain_step = build_train_step(dist_ctx, config, workers=4 if on_gpu else 0)
    dtype = plain_step.plan.dtype
    candidates: Candidates = {"sdpa": on_resident_batch(plain_step, photos)}
    for name, choices in _usable_variants(config, dist_ctx.device, dtype).items():
        candidates[name] = on_resident_batch(build_train_step(dist_ctx, config, **choices), photos)

    side = 8192 if on_gpu else 3072
    matrix = torch.randn(side, side, device=dist_ctx.device, dtype=dtype)
    with build_step_runner(plain_step, photos) as runner:
        candidates[_FROM_FILES] = runner.step
        candidates["product"] = lambda: onednn_linear(matrix, matrix)
        seconds = median_seconds(dist_ctx, candidates, rounds)

    product_rate = 2 * side**3 / seconds.pop("product")  # FLOP/s
    step_rate = _count_flops(candidates["sdpa"]) / seconds["sdpa"]
    return [
        *millisecond_rows(seconds),
        speedup_row("from JPEG files, against resident batches", seconds[_FROM_FILES], seconds["sdpa"]),
        Row("large matrix product", product_rate / 1e9, "GFLOP/s"),
        Row("the step's share of that rate", 100 * step_rate / product_rate, "%"),
    ]


def measure_peak_gib(
    dist_ctx: DistContext, config: Config, photos: Path, strategy: str, activation_checkpointing: bool
) -> float:
    """Return the peak memory of two steps. Call this in a fresh process: on a CPU it counts all that it ever held."""
    train_step = build_train_step(
        dist_ctx, config, strategy=strategy, activation_checkpointing=activation_checkpointing
    )
    with build_step_runner(train_step, photos) as runner:
        for _ in range(2):
            runner.step()
    return hardware.peak_memory(dist_ctx.device) / hardware.GIB


def estimate_peak_gib(config: Config, ranks: int, strategy: str, activation_checkpointing: bool) -> float:
    """Return the planner's estimate of a rank's memory for one micro-batch, on a GPU in bf16."""
    one_micro_batch = resolve(with_values(config, {"train.global_batch_size": None}))
    model = MemoryModel(one_micro_batch, ranks, torch.bfloat16, "cuda")
    return model.peak(strategy, activation_checkpointing, config.train.batch_size_per_gpu) / hardware.GIB


def _usable_variants(config: Config, device: torch.device, dtype: torch.dtype) -> dict[str, dict[str, Any]]:
    """Return the fields of the `Plan` for each other way to take a step on this device."""
    variants: dict[str, dict[str, Any]] = {"sdpa, activation checkpointing": {"activation_checkpointing": True}}
    if not why_unusable(KERNELS["xformers"], device, dtype):
        variants["xformers"] = {"attention": "xformers"}
    wants_compile = config.train.compile or device.type == "cuda"
    if wants_compile and not why_no_compile(device, dtype):
        variants["sdpa, compiled"] = {"compile": True}
    return variants


def _count_flops(step: Callable[[], object]) -> int:
    """Count the operations of a step. torch's counter lacks three formulas, which get their arguments' shapes."""

    def addmm(_sum: torch.Size, left: torch.Size, right: torch.Size, **_options: Any) -> int:
        return 2 * math.prod(left) * right[1]

    def attention(query: torch.Size, key: torch.Size, *_others: Any, **_options: Any) -> int:
        return 4 * math.prod(query) * key[2]  # two matrix products; key is [B, heads, tokens, head_dim]

    def attention_backward(
        _grad: torch.Size, query: torch.Size, key: torch.Size, *_others: Any, **_options: Any
    ) -> int:
        return 10 * math.prod(query) * key[2]  # five matrix products

    formulas = {
        torch.ops.aten.addmm_: addmm,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: attention_backward,
    }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        step()
    return counter.get_total_flops()
