"""Turning `auto` settings into choices that fit the machine. The weakest card decides for all."""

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


class MemoryStrategy(NamedTuple):
    """The two choices that trade speed for memory."""

    strategy: str
    activation_checkpointing: bool


_FASTEST_FIRST = [
    MemoryStrategy("ddp", False),
    MemoryStrategy("fsdp", False),
    MemoryStrategy("ddp", True),
    MemoryStrategy("fsdp", True),
    MemoryStrategy("fsdp_full", False),
    MemoryStrategy("fsdp_full", True),
]


@dataclass(frozen=True)
class Plan:
    """How this start computes. None of these choices changes the result by more than rounding."""

    precision: str = "fp32"
    strategy: str = "ddp"
    activation_checkpointing: bool = False
    attention: str = "sdpa"
    compile: bool = False
    workers: int = 0

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of activations. Weights and the optimizer stay in fp32."""
        return hardware.DTYPES[self.precision]


class StrategySearch:
    """Finds the candidates that fit in `budget` bytes on each rank. It touches no device."""

    def __init__(self, config: ResolvedConfig, ranks: int, memory: MemoryModel, budget: int) -> None:
        self._config = config
        self._ranks = ranks
        self._memory = memory
        self._budget = budget
        self._batch = config.train.batch_size_per_gpu

    def fastest(self) -> MemoryStrategy | None:
        """Return the fastest candidate that the settings allow and that fits, if there is one."""
        return self._first_fitting(self._allowed(), self._batch)

    def smallest(self) -> MemoryStrategy:
        """Return the candidate that needs the least memory, of those that the settings allow."""
        return min(self._allowed(), key=lambda candidate: self.need(candidate, self._batch))

    def need(self, candidate: MemoryStrategy, batch: int) -> float:
        """Return the free bytes with which `candidate` is admitted."""
        fragmentation = 0 if candidate.strategy == "ddp" else FSDP_FRAGMENTATION
        peak = self._memory.peak(candidate.strategy, candidate.activation_checkpointing, batch)
        return HEADROOM * peak + fragmentation

    def advice(self) -> str:
        """Name settings that fit, with the same global batch and the largest micro-batch possible."""
        for batch in (size for size in range(self._batch, 0, -1) if self._batch % size == 0):
            candidate = self._first_fitting(self._possible(batch), batch)
            if candidate:
                settings = f"train.activation_checkpointing={str(candidate.activation_checkpointing).lower()}"
                if self._ranks > 1:
                    settings += f" parallel.strategy={candidate.strategy}"
                if batch < self._batch:
                    settings += f" train.batch_size_per_gpu={batch} train.global_batch_size={self._config.global_batch}"
                return f"These settings would fit: {settings}"
        return (
            "No batch size is small enough. Close other programs, add cards, which share the weights among them, or "
            "choose a smaller model such as vits14."
        )

    def _possible(self, batch: int) -> list[MemoryStrategy]:
        if self._ranks == 1:
            return [candidate for candidate in _FASTEST_FIRST if candidate.strategy == "ddp"]
        equal_work = (self._config.global_batch // batch) % self._ranks == 0
        return [candidate for candidate in _FASTEST_FIRST if equal_work or candidate.strategy != "fsdp_full"]

    def _allowed(self) -> list[MemoryStrategy]:
        strategy = self._config.parallel.strategy
        if self._ranks > 1 and strategy != "auto":
            candidates = [candidate for candidate in _FASTEST_FIRST if candidate.strategy == strategy]
        else:
            candidates = self._possible(self._batch)
        return [
            candidate
            for candidate in candidates
            if self._config.train.activation_checkpointing in (None, candidate.activation_checkpointing)
        ]

    def _first_fitting(self, candidates: list[MemoryStrategy], batch: int) -> MemoryStrategy | None:
        return next((candidate for candidate in candidates if self.need(candidate, batch) <= self._budget), None)


class Planner:
    """Measures the free memory of all ranks, and makes the `Plan` that suits the tightest. All ranks take part."""

    def __init__(self, dist_ctx: DistContext, config: ResolvedConfig) -> None:
        self._dist_ctx = dist_ctx
        self._config = config
        self._precision = dist_ctx.precision(config.train.precision)
        self._own_budget = hardware.free_memory(dist_ctx.device, dist_ctx.device_ranks, dist_ctx.local_size)
        self._budget = min(dist_ctx.all_gather_object(self._own_budget))
        self._memory = MemoryModel(config, dist_ctx.size, hardware.DTYPES[self._precision], dist_ctx.device.type)
        self._search = StrategySearch(config, dist_ctx.size, self._memory, self._budget)

    def fits(self) -> bool:
        """Return whether any strategy that the settings allow is expected to fit."""
        return self._search.fastest() is not None

    def plan(self) -> Plan:
        """Choose, say so, and set the device up accordingly."""
        config = self._config
        device = self._dist_ctx.device
        dtype = hardware.DTYPES[self._precision]
        self._check_work_for_all_ranks()
        chosen = self._search.fastest() or self._despite_estimate()
        hardware.cap_allocator(device, self._own_budget)
        hardware.allow_tf32(device, dtype)
        plan = Plan(
            precision=self._precision,
            strategy=chosen.strategy,
            activation_checkpointing=chosen.activation_checkpointing,
            workers=self._dist_ctx.workers(config.train.num_workers),
            attention=choose_attention(config, device, dtype),
            compile=choose_compile(config, device, dtype),
        )
        self._announce(plan, chosen)
        return plan

    def _announce(self, plan: Plan, chosen: MemoryStrategy) -> None:
        dist_ctx = self._dist_ctx
        batch = self._config.train.batch_size_per_gpu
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
        log.info(
            "The student has %.1f million parameters. Each rank needs about %.1f GiB, and has %.1f free.",
            self._memory.parameters / 1e6,
            self._search.need(chosen, batch) / GIB,
            self._budget / GIB,
        )
        peak = self._memory.peak(chosen.strategy, chosen.activation_checkpointing, batch)
        log.debug("Estimated peak: %d bytes, for %s.", peak, chosen)

    def _despite_estimate(self) -> MemoryStrategy:
        """Nothing seems to fit. An estimate can be wrong, so a candidate that the user chose is still tried."""
        config = self._config
        candidate = self._search.smallest()
        need = self._search.need(candidate, config.train.batch_size_per_gpu)
        problem = f"This needs about {need / GIB:.1f} GiB for each rank, and {self._budget / GIB:.1f} GiB are free."
        problem += hardware.commit_advice(self._budget * self._dist_ctx.local_size)
        advice = self._search.advice()
        if config.parallel.strategy == "auto" and config.train.activation_checkpointing is None:
            raise UserError(f"{problem} To try it anyway, set train.activation_checkpointing=true. {advice}")
        log.warning("%s Trying the chosen settings anyway: memory may run out. %s", problem, advice)
        return candidate

    def _check_work_for_all_ranks(self) -> None:
        config = self._config
        ranks = self._dist_ctx.size
        size = config.train.batch_size_per_gpu
        count = config.micro_batches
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
