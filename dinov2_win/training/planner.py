"""Turning `auto` settings into choices that fit the machine. The weakest card decides for all."""

import dataclasses
import logging
from dataclasses import dataclass

import torch

from dinov2_win.config import Config
from dinov2_win.errors import UserError
from dinov2_win.runtime import hardware
from dinov2_win.runtime.hardware import GIB
from dinov2_win.runtime.world import World
from dinov2_win.training.accelerators import choose_attention, choose_compile
from dinov2_win.training.memory import MemoryModel

log = logging.getLogger(__name__)

HEADROOM = 1.12  # for fragmentation, and the estimate's own error
# Strategy and activation checkpointing, fastest first.
_LAYOUTS = [("ddp", False), ("fsdp", False), ("ddp", True), ("fsdp", True), ("fsdp_full", False), ("fsdp_full", True)]


@dataclass(frozen=True)
class Plan:
    precision: str = "fp32"
    strategy: str = "ddp"
    recompute: bool = False
    attention: str = "sdpa"
    compile: bool = False
    workers: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]


class Planner:
    def __init__(self, world: World, config: Config) -> None:
        self._world, self._config = world, config
        self._precision = world.precision(config.train.precision)
        self._own_budget = hardware.free_memory(world.device, world.device_ranks, world.local_size)
        self._budget = min(world.collect(self._own_budget))
        self._memory = MemoryModel(config, world.size, hardware.DTYPES[self._precision], world.device.type)

    def fits(self) -> bool:
        return self._fitting(self._config.train.batch_size_per_gpu, as_configured=True) is not None

    def plan(self) -> Plan:
        """Choose, say so, and set the device up accordingly."""
        world, config, batch = self._world, self._config, self._config.train.batch_size_per_gpu
        self._check_shares()
        if not (layout := self._fitting(batch, as_configured=True)):
            raise UserError(self._advice())
        plan = Plan(self._precision, *layout, workers=world.workers(config.train.num_workers))
        hardware.cap_allocator(world.device, self._own_budget)
        hardware.allow_tf32(world.device, plan.dtype)
        where = (config, world.device, plan.dtype)
        plan = dataclasses.replace(plan, attention=choose_attention(*where), compile=choose_compile(*where))
        log.info("Devices: %s.", ", ".join(world.collect(hardware.device_name(world.device))))
        log.info(
            "Using %s, %s, activation checkpointing %s, %s attention, compile %s, %d loader workers for each rank.",
            plan.precision,
            plan.strategy if world.size > 1 else "one rank",
            "on" if plan.recompute else "off",
            plan.attention,
            "on" if plan.compile else "off",
            plan.workers,
        )
        sizes = (self._memory.parameters / 1e6, self._need(layout, batch) / GIB, self._budget / GIB)
        log.info("The student has %.1f million parameters. Each rank needs about %.1f GiB, and has %.1f free.", *sizes)
        return plan

    def _check_shares(self) -> None:
        config, ranks = self._config, self._world.size
        size, count = config.train.batch_size_per_gpu, config.micro_batches
        if count < ranks:
            raise UserError(
                f"A step of {config.global_batch} images makes {count} micro-batches of {size}: too few for {ranks} "
                "ranks. Use fewer ranks (--nproc), lower train.batch_size_per_gpu, or in a new run raise "
                "train.global_batch_size."
            )
        if config.parallel.strategy == "fsdp_full" and count % ranks:
            raise UserError(
                f"fsdp_full needs equal work on all ranks, and {count} micro-batches do not divide among {ranks}. "
                "Change --nproc, or use parallel.strategy=fsdp."
            )

    def _layouts(self, batch: int, as_configured: bool) -> list[tuple[str, bool]]:
        config, ranks = self._config, self._world.size
        kinds = ["ddp", "fsdp"] if config.global_batch // batch % ranks else ["ddp", "fsdp", "fsdp_full"]
        if ranks == 1:
            kinds = ["ddp"]
        elif as_configured and config.parallel.strategy != "auto":
            kinds = [config.parallel.strategy]
        wanted = config.train.activation_checkpointing if as_configured else None
        return [(kind, recompute) for kind, recompute in _LAYOUTS if kind in kinds and wanted in (None, recompute)]

    def _need(self, layout: tuple[str, bool], batch: int) -> float:
        return HEADROOM * self._memory.peak(*layout, batch)

    def _fitting(self, batch: int, as_configured: bool) -> tuple[str, bool] | None:
        return next((x for x in self._layouts(batch, as_configured) if self._need(x, batch) <= self._budget), None)

    def _advice(self) -> str:
        config, size = self._config, self._config.train.batch_size_per_gpu
        need = min(self._need(layout, size) for layout in self._layouts(size, True))
        problem = f"This needs about {need / GIB:.1f} GiB for each rank, and {self._budget / GIB:.1f} GiB are free."
        problem += hardware.commit_advice(self._budget * self._world.local_size)
        for batch in (b for b in range(size, 0, -1) if size % b == 0):
            if layout := self._fitting(batch, as_configured=False):
                settings = f"train.activation_checkpointing={str(layout[1]).lower()}"
                settings += f" parallel.strategy={layout[0]}" * (self._world.size > 1)
                if batch < size:
                    settings += f" train.batch_size_per_gpu={batch} train.global_batch_size={config.global_batch}"
                return f"{problem} These settings would fit: {settings}"
        return (
            f"{problem} No batch size is small enough. Close other programs, add cards, which share the weights among "
            "them, or choose a smaller model such as vits14."
        )
