"""Training steps: each way to take one, on one rank and on several."""

import contextlib
import math
import multiprocessing
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch.utils.flop_counter import FlopCounterMode

from dinov2_win.config import Config, resolve, with_values
from dinov2_win.data.corrupt_images import CorruptImageReport
from dinov2_win.data.loader import Loader
from dinov2_win.data.specs import BUNDLED_TRAIN, open_dataset
from dinov2_win.diagnostics.rounds import interleaved
from dinov2_win.diagnostics.rows import Row, milliseconds
from dinov2_win.distributed.context import DistContext
from dinov2_win.fast_paths.attention import KERNELS, why_unusable
from dinov2_win.fast_paths.cpu_tuning import onednn_linear
from dinov2_win.system import hardware, interrupts
from dinov2_win.training import train_state
from dinov2_win.training.accelerators import why_no_compile
from dinov2_win.training.memory import MemoryModel
from dinov2_win.training.planner import Plan
from dinov2_win.training.step_runner import StepRunner
from dinov2_win.training.train_step import TrainStep


def make_trainer(dist_ctx: DistContext, config: Config, rounds: int = 1, **choices: Any) -> TrainStep:
    """For `rounds` micro-batches on each rank."""
    config = with_values(config, {"train.global_batch_size": config.train.batch_size_per_gpu * dist_ctx.size * rounds})
    plan = Plan(dist_ctx.precision(config.train.precision), **choices)
    hardware.allow_tf32(dist_ctx.device, plan.dtype)
    trainer = TrainStep(dist_ctx, resolve(config), plan)
    train_state.initialize(trainer)
    return trainer


def on_resident_batch(trainer: TrainStep, photos: Path) -> Callable[[], object]:
    with Loader(open_dataset(str(photos)), trainer.config, trainer.dist_ctx.device, trainer.plan.dtype, 0) as loader:
        batches = list(loader.stream([0], range(trainer.dist_ctx.rank, trainer.dist_ctx.rank + 1)))
    return lambda: (trainer(batches), trainer.clock.read())


def from_files(trainer: TrainStep, data: str) -> StepRunner:
    dataset = open_dataset(data)
    return StepRunner(trainer, dataset, CorruptImageReport(len(dataset), 0))


def variants(dist_ctx: DistContext, config: Config, photos: Path, rounds: int) -> list[Row]:
    """Each attention kernel and accelerator that works here, and the share of the matrix-product rate."""
    plain = make_trainer(dist_ctx, config, workers=4 if dist_ctx.device.type == "cuda" else 0)
    choices: dict[str, dict[str, Any]] = {"sdpa, activation checkpointing": {"activation_checkpointing": True}}
    if not why_unusable(KERNELS["xformers"], dist_ctx.device, plain.plan.dtype):
        choices["xformers"] = {"attention": "xformers"}
    if (config.train.compile or dist_ctx.device.type == "cuda") and not why_no_compile(
        dist_ctx.device, plain.plan.dtype
    ):
        choices["sdpa, compiled"] = {"compile": True}
    candidates = {"sdpa": on_resident_batch(plain, photos)}
    candidates |= {
        name: on_resident_batch(make_trainer(dist_ctx, config, **how), photos) for name, how in choices.items()
    }
    side = 8192 if dist_ctx.device.type == "cuda" else 3072
    matrix = torch.randn(side, side, device=dist_ctx.device, dtype=plain.plan.dtype)
    with from_files(plain, str(photos)) as stepper:
        candidates |= {"sdpa, from JPEG files": stepper.step, "product": lambda: onednn_linear(matrix, matrix)}
        medians = interleaved(dist_ctx, candidates, rounds)
    rate, work = 2 * side**3 / medians.pop("product"), _count_flops(candidates["sdpa"])
    return [
        *milliseconds(medians),
        Row(
            "from JPEG files, against resident batches", medians["sdpa"] / medians["sdpa, from JPEG files"], "x as fast"
        ),
        Row("large matrix product", rate / 1e9, "GFLOP/s"),
        Row("the step's share of that rate", 100 * work / medians["sdpa"] / rate, "%"),
    ]


def peak_memory(
    dist_ctx: DistContext, config: Config, photos: Path, strategy: str, activation_checkpointing: bool
) -> float:
    """In GiB. Call it in fresh processes: on a CPU this is all that the process ever held."""
    with from_files(
        make_trainer(dist_ctx, config, strategy=strategy, activation_checkpointing=activation_checkpointing),
        str(photos),
    ) as stepper:
        for _ in range(2):
            stepper.step()
    return hardware.peak_memory(dist_ctx.device) / hardware.GIB


def estimated_memory(_: DistContext, config: Config, cases: list[tuple[int, str, bool]]) -> list[float]:
    """Returns a rank's GiB for one micro-batch on a GPU in bf16, for each of (ranks, strategy, checkpointing)."""
    batch = config.train.batch_size_per_gpu
    config = with_values(config, {"train.global_batch_size": None})
    return [
        MemoryModel(resolve(config), ranks, torch.bfloat16, "cuda").peak(strategy, activation_checkpointing, batch)
        / hardware.GIB
        for ranks, strategy, activation_checkpointing in cases
    ]


def scaling(dist_ctx: DistContext, config: Config, photos: Path, strategy: str, rounds: int) -> list[Row]:
    """One job on all ranks, against as many independent runs side by side, and against one of those alone."""
    if dist_ctx.device.type == "cpu":
        torch.set_num_threads(1)
    single = on_resident_batch(make_trainer(DistContext(dist_ctx.device), config), photos)
    joint = on_resident_batch(make_trainer(dist_ctx, config, strategy=strategy), photos)
    candidates: dict[str, Callable[[], object]] = {"independent runs": single, "one job": joint}
    if dist_ctx.device.type == "cuda":  # ranks may share a card, and then side by side says little
        candidates["one rank alone"] = lambda: dist_ctx.is_main and single()
    everyones = dist_ctx.all_gather_object(interleaved(dist_ctx, candidates, rounds))
    medians = everyones[0] | {"independent runs": sum(found["independent runs"] for found in everyones) / dist_ctx.size}
    rows = [*milliseconds(medians), Row("efficiency", medians["independent runs"] / medians["one job"], "x")]
    if alone := medians.get("one rank alone"):
        rows.append(Row("images/s against one rank's", dist_ctx.size * alone / medians["one job"], "x"))
    return [row._replace(name=f"{strategy}, {row.name}") for row in rows]


def balancing(dist_ctx: DistContext, config: Config, rounds: int) -> list[Row]:
    """On CPU ranks with a core each. The second shares its core with a busy process, which halves its speed."""
    torch.set_num_threads(1)
    me = psutil.Process()
    me.cpu_affinity([me.cpu_affinity()[-dist_ctx.rank]])
    with contextlib.ExitStack() as stack:
        if dist_ctx.rank == 1:
            rival = multiprocessing.get_context("spawn").Process(target=_stay_busy, daemon=True)
            rival.start()
            stack.callback(rival.kill)
        candidates: dict[str, Callable[[], object]] = {}
        for name, balance in (("even split", False), ("balanced", True)):
            settings = with_values(config, {"parallel.balance": balance})
            candidates[name] = stack.enter_context(
                from_files(make_trainer(dist_ctx, settings, rounds=3), BUNDLED_TRAIN)
            ).step
        for _ in range(8):  # time to find the split
            candidates["balanced"]()
        medians = interleaved(dist_ctx, candidates, 3 * rounds)
    return [
        *milliseconds(medians),
        Row("balanced against even", medians["even split"] / medians["balanced"], "x as fast"),
    ]


def _stay_busy() -> None:
    interrupts.become_child()
    while True:
        pass


def _count_flops(step: Callable[[], object]) -> int:
    aten = torch.ops.aten
    uncounted = {  # by torch's own counter
        aten.addmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[1],
        aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, *_, **__: 4 * math.prod(q) * k[2],
        aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, q, k, *__, **___: 10 * math.prod(q) * k[2],
    }
    with FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        step()
    return counter.get_total_flops()
