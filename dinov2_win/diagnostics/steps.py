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

from dinov2_win.config import Config, with_values
from dinov2_win.data.corrupt_images import DamageReport
from dinov2_win.data.loader import Loader
from dinov2_win.data.specs import BUNDLED_TRAIN, open_dataset
from dinov2_win.diagnostics.rounds import interleaved
from dinov2_win.diagnostics.rows import Row, milliseconds
from dinov2_win.distributed.context import World
from dinov2_win.model.attention import KERNELS, why_unusable
from dinov2_win.model.products import linear
from dinov2_win.system import hardware, os_support
from dinov2_win.training import train_state
from dinov2_win.training.accelerators import why_no_compile
from dinov2_win.training.memory import MemoryModel
from dinov2_win.training.planner import Plan
from dinov2_win.training.step_runner import Stepper
from dinov2_win.training.train_step import Trainer


def make_trainer(world: World, config: Config, rounds: int = 1, **choices: Any) -> Trainer:
    """For `rounds` micro-batches on each rank."""
    config = with_values(config, {"train.global_batch_size": config.train.batch_size_per_gpu * world.size * rounds})
    plan = Plan(world.precision(config.train.precision), **choices)
    hardware.allow_tf32(world.device, plan.dtype)
    trainer = Trainer(world, config, plan)
    train_state.initialise(trainer)
    return trainer


def on_resident_batch(trainer: Trainer, photos: Path) -> Callable[[], object]:
    with Loader(open_dataset(str(photos)), trainer.config, trainer.world.device, trainer.plan.dtype, 0) as loader:
        batches = list(loader.stream([0], range(trainer.world.rank, trainer.world.rank + 1)))
    return lambda: (trainer.step(batches), trainer.clock.read())


def from_files(trainer: Trainer, data: str) -> Stepper:
    dataset = open_dataset(data)
    return Stepper(trainer, dataset, DamageReport(len(dataset), 0))


def variants(world: World, config: Config, photos: Path, rounds: int) -> list[Row]:
    """Each attention kernel and accelerator that works here, and the share of the matrix-product rate."""
    plain = make_trainer(world, config, workers=4 if world.device.type == "cuda" else 0)
    choices: dict[str, dict[str, Any]] = {"sdpa, activation checkpointing": {"recompute": True}}
    if not why_unusable(KERNELS["xformers"], world.device, plain.plan.dtype):
        choices["xformers"] = {"attention": "xformers"}
    if (config.train.compile or world.device.type == "cuda") and not why_no_compile(world.device, plain.plan.dtype):
        choices["sdpa, compiled"] = {"compile": True}
    rivals = {"sdpa": on_resident_batch(plain, photos)}
    rivals |= {name: on_resident_batch(make_trainer(world, config, **how), photos) for name, how in choices.items()}
    side = 8192 if world.device.type == "cuda" else 3072
    matrix = torch.randn(side, side, device=world.device, dtype=plain.plan.dtype)
    with from_files(plain, str(photos)) as stepper:
        rivals |= {"sdpa, from JPEG files": stepper.step, "product": lambda: linear(matrix, matrix)}
        medians = interleaved(world, rivals, rounds)
    rate, work = 2 * side**3 / medians.pop("product"), _count_flops(rivals["sdpa"])
    return [
        *milliseconds(medians),
        Row(
            "from JPEG files, against resident batches", medians["sdpa"] / medians["sdpa, from JPEG files"], "x as fast"
        ),
        Row("large matrix product", rate / 1e9, "GFLOP/s"),
        Row("the step's share of that rate", 100 * work / medians["sdpa"] / rate, "%"),
    ]


def peak_memory(world: World, config: Config, photos: Path, strategy: str, recompute: bool) -> float:
    """In GiB. Call it in fresh processes: on a CPU this is all that the process ever held."""
    with from_files(make_trainer(world, config, strategy=strategy, recompute=recompute), str(photos)) as stepper:
        for _ in range(2):
            stepper.step()
    return hardware.peak_memory(world.device) / hardware.GIB


def estimated_memory(_: World, config: Config, cases: list[tuple[int, str, bool]]) -> list[float]:
    """Returns a rank's GiB for one micro-batch on a GPU in bf16, for each of (ranks, strategy, checkpointing)."""
    batch = config.train.batch_size_per_gpu
    config = with_values(config, {"train.global_batch_size": None})
    return [
        MemoryModel(config, ranks, torch.bfloat16, "cuda").peak(strategy, recompute, batch) / hardware.GIB
        for ranks, strategy, recompute in cases
    ]


def scaling(world: World, config: Config, photos: Path, strategy: str, rounds: int) -> list[Row]:
    """One job on all ranks, against as many independent runs side by side, and against one of those alone."""
    if world.device.type == "cpu":
        torch.set_num_threads(1)
    single = on_resident_batch(make_trainer(World(world.device), config), photos)
    joint = on_resident_batch(make_trainer(world, config, strategy=strategy), photos)
    rivals: dict[str, Callable[[], object]] = {"independent runs": single, "one job": joint}
    if world.device.type == "cuda":  # ranks may share a card, and then side by side says little
        rivals["one rank alone"] = lambda: world.first and single()
    everyones = world.collect(interleaved(world, rivals, rounds))
    medians = everyones[0] | {"independent runs": sum(found["independent runs"] for found in everyones) / world.size}
    rows = [*milliseconds(medians), Row("efficiency", medians["independent runs"] / medians["one job"], "x")]
    if alone := medians.get("one rank alone"):
        rows.append(Row("images/s against one rank's", world.size * alone / medians["one job"], "x"))
    return [row._replace(name=f"{strategy}, {row.name}") for row in rows]


def balancing(world: World, config: Config, rounds: int) -> list[Row]:
    """On CPU ranks with a core each. The second shares its core with a busy process, which halves its speed."""
    torch.set_num_threads(1)
    me = psutil.Process()
    me.cpu_affinity([me.cpu_affinity()[-world.rank]])
    with contextlib.ExitStack() as stack:
        if world.rank == 1:
            rival = multiprocessing.get_context("spawn").Process(target=_stay_busy, daemon=True)
            rival.start()
            stack.callback(rival.kill)
        rivals: dict[str, Callable[[], object]] = {}
        for name, balance in (("even split", False), ("balanced", True)):
            settings = with_values(config, {"parallel.balance": balance})
            rivals[name] = stack.enter_context(from_files(make_trainer(world, settings, rounds=3), BUNDLED_TRAIN)).step
        for _ in range(8):  # time to find the split
            rivals["balanced"]()
        medians = interleaved(world, rivals, 3 * rounds)
    return [
        *milliseconds(medians),
        Row("balanced against even", medians["even split"] / medians["balanced"], "x as fast"),
    ]


def _stay_busy() -> None:
    os_support.become_child()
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
