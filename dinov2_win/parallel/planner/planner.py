"""Turning `auto` settings into choices that fit the machine. The weakest card in use decides for all."""

import logging
from collections.abc import Mapping
from typing import Any

from dinov2_win.config import ResolvedConfig, flatten, with_values
from dinov2_win.distributed.context import DistContext
from dinov2_win.errors import CardsLeftOut, UserError
from dinov2_win.parallel.planner.accelerators import choose_attention, choose_compile, choose_fp16_accumulation
from dinov2_win.parallel.planner.card_choice import CardChoice, LeftOpen
from dinov2_win.parallel.planner.plan import Candidate, Plan
from dinov2_win.parallel.planner.rates import measure_machine
from dinov2_win.parallel.planner.search import CandidateSearch
from dinov2_win.parallel.planner.speed import Rates
from dinov2_win.parallel.planner.workload import Workload
from dinov2_win.system import hardware
from dinov2_win.system.hardware import GIB

log = logging.getLogger(__name__)

# The settings by which a user takes a choice from the search, with the values that leave it there.
_LEFT_TO_THE_SEARCH = {
    "parallel.strategy": "auto",
    "train.activation_checkpointing": None,
    "train.images_per_forward": None,
}
_AFTER_RUNNING_OUT = 0.8  # the share of its memory that a plan may take after one like it has run out


class Planner:
    """Measures all ranks, and makes the `Plan` that suits the tightest. All ranks take part."""

    def __init__(
        self, dist_ctx: DistContext, config: ResolvedConfig, method_record: Mapping[str, Any] | None = None
    ) -> None:
        self._dist_ctx = dist_ctx
        self._method_record = method_record
        self._config = config
        self._precision = dist_ctx.precision(config.train.precision)
        self._dtype = hardware.DTYPES[self._precision]
        self._machine = measure_machine(dist_ctx, self._precision)
        self._rates = Rates(min(self._machine.flops(self._precision)), self._machine.link_bytes_per_second)
        self._budget = self._machine.least_free_bytes
        self._attention = choose_attention(config, dist_ctx.device, self._dtype)
        self._compiles = choose_compile(config, dist_ctx.device, self._dtype)
        # All ranks must reach the same plan, even if their kernels differ. Any other than `packed` takes more memory.
        all_are_packed = set(dist_ctx.all_gather_object(self._attention)) == {"packed"}
        self._attention_to_plan_for = "packed" if all_are_packed else "sdpa"
        self._own_search = self._search(config)
        self._fastest = self._own_search.fastest()

    def fits(self) -> bool:
        """Return whether anything that the settings allow is expected to fit."""
        return self._fastest is not None

    def plan(self, left_open: LeftOpen | None = None) -> Plan:
        """Choose, say so, and set the device up accordingly. With `left_open`, first ask whether every card helps."""
        config = self._config
        device = self._dist_ctx.device
        if left_open is not None and device.type == "cuda" and self._dist_ctx.size > 1:
            self._review_cards(left_open)
        self._check_work_for_all_ranks()
        search = self._own_search
        chosen = self._fastest or self._despite_estimate(search)
        for _ in range(self._dist_ctx.times_out_of_memory):
            chosen = search.fastest_within(_AFTER_RUNNING_OUT * search.need(chosen)) or search.smallest()

        hardware.cap_allocator(device, self._machine.cards[self._dist_ctx.rank].free_bytes)
        hardware.allow_tf32(device, self._dtype)
        plan = Plan(
            precision=self._precision,
            **chosen._asdict(),
            workers=self._dist_ctx.workers(config.train.num_workers),
            attention=self._attention,
            compile=self._compiles,
            fp16_accumulation=choose_fp16_accumulation(config, device, self._dtype),
        )
        self._announce(plan, search, chosen)
        return plan

    def _review_cards(self, left_open: LeftOpen) -> None:
        """Say what the link is and what the cards gain. Have the launcher leave out any that do harm, if it may."""
        dist_ctx = self._dist_ctx
        log.info("%s", self._machine.describe_link())
        if max(dist_ctx.all_gather_object(dist_ctx.device_ranks)) > 1:  # Ranks that share a card were asked for.
            return
        choice = CardChoice(self._machine, self._own_search.work, self._precision, left_open)
        harmful = choice.ranks_to_leave_out()
        if harmful and dist_ctx.may_leave_out_cards:
            raise CardsLeftOut(choice.harm(), harmful)
        if gain := choice.gain():
            log.info("The %d cards should train about %.1f times as fast as the best one alone.", dist_ctx.size, gain)
        if harmful:
            names = " and ".join(f"rank {rank} ({self._machine.cards[rank].name})" for rank in harmful)
            log.warning(
                "It would be better to leave out %s: as it is, %s. --gpus chooses the cards.", names, choice.harm()
            )

    def _search(self, config: ResolvedConfig) -> CandidateSearch:
        dist_ctx = self._dist_ctx
        work = Workload(config, dist_ctx.size, self._method_record)
        return CandidateSearch(
            work, self._budget, self._dtype, dist_ctx.device.type, self._rates, self._attention_to_plan_for
        )

    def _announce(self, plan: Plan, search: CandidateSearch, chosen: Candidate) -> None:
        dist_ctx = self._dist_ctx
        log.info("Devices: %s.", ", ".join(card.name for card in self._machine.cards))
        log.info(
            "Using %s, %s, %d images at a time, %d of %d blocks recomputed, %s attention, compile %s, "
            "%d loader workers for each rank.",
            plan.precision + (" with fp16 sums" if plan.fp16_accumulation else ""),
            plan.strategy if dist_ctx.size > 1 else "one rank",
            search.work.passes(chosen.images_per_forward)[0],
            plan.recomputed_blocks,
            search.work.arch.depth,
            plan.attention,
            "on" if plan.compile else "off",
            plan.workers,
        )
        work = search.work
        is_all_trained = work.trained_parameters > 0.999 * work.parameters
        log.info(
            "The student has %.1f million parameters%s. Each rank needs about %.1f GiB, and has %.1f free.",
            work.parameters / 1e6,
            "" if is_all_trained else f", of which {work.trained_parameters / 1e6:.1f} million are trained",
            search.need(chosen) / GIB,
            self._budget / GIB,
        )
        log.debug("Estimated peak: %d bytes, for %s.", search.memory.peak(chosen), chosen)

    def _despite_estimate(self, search: CandidateSearch) -> Candidate:
        """Nothing seems to fit. An estimate can be wrong, so a candidate that the user chose is tried once."""
        candidate = search.smallest()
        need = search.need(candidate)
        problem = f"This needs about {need / GIB:.1f} GiB for each rank, and {self._budget / GIB:.1f} GiB are free."
        problem += hardware.commit_advice(self._budget * self._dist_ctx.local_size)
        settings = flatten(self._config)
        users_keys = [key for key, value in _LEFT_TO_THE_SEARCH.items() if settings[key] != value]
        advice = self._advice(users_keys)
        if self._dist_ctx.times_out_of_memory:
            raise UserError(f"Video memory has run out, and no plan is likely to fit. {problem} {advice}")
        if not users_keys:
            raise UserError(f"{problem} To try it anyway, set train.activation_checkpointing=true. {advice}")
        log.warning("%s Trying the chosen settings anyway: memory may run out. %s", problem, advice)
        return candidate

    def _advice(self, users_keys: list[str]) -> str:
        if users_keys and self._search(with_values(self._config, _LEFT_TO_THE_SEARCH)).fastest():
            return "These settings would fit: " + " ".join(f"{key}=auto" for key in users_keys)
        return (
            "No way to divide the step is small enough. Close other programs, add cards of at least this size, which "
            "share the weights, train adapters with lora.yaml, or choose a smaller model such as vits14."
        )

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
