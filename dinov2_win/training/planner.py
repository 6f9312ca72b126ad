"""Turning `auto` settings into choices that fit the machine. The weakest card decides for all."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import NamedTuple

import torch

from dinov2_win.config import ResolvedConfig
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import UserError
from dinov2_win.system import hardware
from dinov2_win.system.hardware import GIB
from dinov2_win.training.accelerators import choose_attention, choose_compile
from dinov2_win.training.memory import MemoryModel

log = logging.getLogger(__name__)

HEADROOM = 1.12  # for fragmentation, and the estimate's own error
# FSDP allocates on several streams, and the allocator cannot give one stream's free blocks to another.
FSDP_FRAGMENTATION = GIB // 2


class Layout(NamedTuple):
    strategy: str
    activation_checkpointing: bool  # activation checkpointing


_LAYOUTS = [  # fastest first
    Layout("ddp", False),
    Layout("fsdp", False),
    Layout("ddp", True),
    Layout("fsdp", True),
    Layout("fsdp_full", False),
    Layout("fsdp_full", True),
]


@dataclass(frozen=True)
class Plan:
    precision: str = "fp32"
    strategy: str = "ddp"
    activation_checkpointing: bool = False
    attention: str = "sdpa"
    compile: bool = False
    workers: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return hardware.DTYPES[self.precision]


class LayoutSearch:
    """Finds the layouts that fit in `budget` bytes on each rank. It touches no device."""

    def __init__(self, config: ResolvedConfig, ranks: int, memory: MemoryModel, budget: int) -> None:
        self._config = config
        self._ranks = ranks
        self._memory = memory
        self._budget = budget
        self._batch = config.train.batch_size_per_gpu

    def fastest(self) -> Layout | None:
        """Returns the fastest layout that the settings allow and that fits, if there is one."""
        return self._first_fitting(self._allowed(), self._batch)

    def smallest(self) -> Layout:
        """Returns the layout that needs the least memory, of those that the settings allow."""
        return min(self._allowed(), key=lambda layout: self.need(layout, self._batch))

    def need(self, layout: Layout, batch: int) -> float:
        """Returns the free bytes with which `layout` is admitted."""
        fragmentation = 0 if layout.strategy == "ddp" else FSDP_FRAGMENTATION
        return HEADROOM * self._memory.peak(*layout, batch) + fragmentation

    def advice(self) -> str:
        """Names settings that fit, with the same global batch and the largest micro-batch possible."""
        for batch in (size for size in range(self._batch, 0, -1) if self._batch % size == 0):
            if layout := self._first_fitting(self._possible(batch), batch):
                settings = f"train.activation_checkpointing={str(layout.activation_checkpointing).lower()}"
                if self._ranks > 1:
                    settings += f" parallel.strategy={layout.strategy}"
                if batch < self._batch:
                    settings += f" train.batch_size_per_gpu={batch} train.global_batch_size={self._config.global_batch}"
                return f"These settings would fit: {settings}"
        return (
            "No batch size is small enough. Close other programs, add cards, which share the weights among them, or "
            "choose a smaller model such as vits14."
        )

    def _possible(self, batch: int) -> list[Layout]:
        if self._ranks == 1:
            return [layout for layout in _LAYOUTS if layout.strategy == "ddp"]
        equal_work = (self._config.global_batch // batch) % self._ranks == 0
        return [layout for layout in _LAYOUTS if equal_work or layout.strategy != "fsdp_full"]

    def _allowed(self) -> list[Layout]:
        strategy = self._config.parallel.strategy
        if self._ranks > 1 and strategy != "auto":
            layouts = [layout for layout in _LAYOUTS if layout.strategy == strategy]
        else:
            layouts = self._possible(self._batch)
        return [
            layout
            for layout in layouts
            if self._config.train.activation_checkpointing in (None, layout.activation_checkpointing)
        ]

    def _first_fitting(self, layouts: list[Layout], batch: int) -> Layout | None:
        return next((layout for layout in layouts if self.need(layout, batch) <= self._budget), None)


class Planner:
    def __init__(self, dist_ctx: DistContext, config: ResolvedConfig) -> None:
        self._dist_ctx, self._config = dist_ctx, config
        self._precision = dist_ctx.precision(config.train.precision)
        self._own_budget = hardware.free_memory(dist_ctx.device, dist_ctx.device_ranks, dist_ctx.local_size)
        self._budget = min(dist_ctx.all_gather_object(self._own_budget))
        self._memory = MemoryModel(config, dist_ctx.size, hardware.DTYPES[self._precision], dist_ctx.device.type)
        self._search = LayoutSearch(config, dist_ctx.size, self._memory, self._budget)

    def fits(self) -> bool:
        return self._search.fastest() is not None

    def plan(self) -> Plan:
        """Choose, say so, and set the device up accordingly."""
        dist_ctx, config, batch = self._dist_ctx, self._config, self._config.train.batch_size_per_gpu
        self._check_shares()
        layout = self._search.fastest() or self._despite_estimate()
        plan = Plan(self._precision, *layout, workers=dist_ctx.workers(config.train.num_workers))
        hardware.cap_allocator(dist_ctx.device, self._own_budget)
        hardware.allow_tf32(dist_ctx.device, plan.dtype)
        where = (config, dist_ctx.device, plan.dtype)
        plan = dataclasses.replace(plan, attention=choose_attention(*where), compile=choose_compile(*where))
        log.info("Devices: %s.", ", ".join(dist_ctx.all_gather_object(hardware.device_name(dist_ctx.device))))
        log.info(
            "Using %s, %s, activation checkpointing %s, %s attention, compile %s, %d loader workers for each rank.",
            plan.precision,
            plan.strategy if dist_ctx.size > 1 else "one rank",
            "on" if plan.activation_checkpointing else "off",
            plan.attention,
            "on" if plan.compile else "off",
            plan.workers,
        )
        sizes = (self._memory.parameters / 1e6, self._search.need(layout, batch) / GIB, self._budget / GIB)
        log.info("The student has %.1f million parameters. Each rank needs about %.1f GiB, and has %.1f free.", *sizes)
        log.debug("Estimated peak: %d bytes, for %s.", self._memory.peak(*layout, batch), layout)
        return plan

    def _despite_estimate(self) -> Layout:
        """Nothing seems to fit. An estimate can be wrong, so a layout that the user chose is still tried."""
        config = self._config
        layout = self._search.smallest()
        need = self._search.need(layout, config.train.batch_size_per_gpu)
        problem = f"This needs about {need / GIB:.1f} GiB for each rank, and {self._budget / GIB:.1f} GiB are free."
        problem += hardware.commit_advice(self._budget * self._dist_ctx.local_size)
        advice = self._search.advice()
        if config.parallel.strategy == "auto" and config.train.activation_checkpointing is None:
            raise UserError(f"{problem} To try it anyway, set train.activation_checkpointing=true. {advice}")
        log.warning("%s Trying the chosen settings anyway: memory may run out. %s", problem, advice)
        return layout

    def _check_shares(self) -> None:
        config, ranks = self._config, self._dist_ctx.size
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
