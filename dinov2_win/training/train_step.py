"""One optimizer step, over any number of micro-batches and ranks."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from dinov2_win.config import ResolvedConfig
from dinov2_win.data.loading.batches import Batch, MicroBatch, regroup
from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.dtensors import copy_tensors_
from dinov2_win.kernels.executor import PackedViT
from dinov2_win.methods import build_method
from dinov2_win.methods.base import Context
from dinov2_win.methods.schedules import schedule_at
from dinov2_win.parallel.gradient_check import GradientCheck
from dinov2_win.parallel.parallelize import parallelize
from dinov2_win.parallel.planner.plan import Plan
from dinov2_win.parallel.timing import StepClock
from dinov2_win.system.compilation import compiling
from dinov2_win.training.loss_scaler import LossScaler, Verdict
from dinov2_win.training.optimizer import ModuleGradients, Optimizer


class StepLosses(NamedTuple):
    """What the forward and backward passes leave for the update, besides the gradients."""

    targets: Sequence[Any]
    losses: dict[str, Tensor]  # this rank's part of the means over the step


class TrainStep:
    """Holds a method and its optimizer. The weights have no values until `train_state` initializes or restores them."""

    def __init__(
        self, dist_ctx: DistContext, config: ResolvedConfig, plan: Plan, method_record: Mapping[str, Any] | None = None
    ) -> None:
        self.dist_ctx = dist_ctx
        self.config = config
        self.plan = plan
        self.steps_done = 0
        self.clock = StepClock(dist_ctx.device)
        memory_is_short = plan.recomputed_blocks == config.architecture.depth
        self.method = build_method(
            Context(config, method_record or {}, dist_ctx.device, plan.dtype, self._start_all_gather, memory_is_short)
        )
        self.parallel = parallelize(self.method, dist_ctx, plan, self.clock)
        self.optimizer = Optimizer(self.method)
        self.loss_scaler = LossScaler(enabled=plan.precision == "fp16")
        self._gradient_check = GradientCheck(dist_ctx, self.method.student, self.parallel.sums)

    def __call__(self, micro_batches: Sequence[MicroBatch]) -> dict[str, float]:
        """Learn from this rank's share of a step. Return values to log, which are the same on all ranks.

        `StepRunner` calls the two halves itself: after a failure in the first, the state can still be saved.
        """
        return self.learn(self.regroup(micro_batches))

    def learn(self, batches: Sequence[Batch]) -> dict[str, float]:
        """Do the same for batches that `regroup` has made."""
        metrics = None
        while metrics is None:
            metrics = self.update(self.forward_backward(batches))
        return metrics

    def regroup(self, micro_batches: Sequence[MicroBatch]) -> list[Batch]:
        """Join or split this rank's micro-batches into the passes that the plan has room for."""
        return regroup(micro_batches, self.plan.images_per_forward or self.config.train.batch_size_per_gpu)

    def forward_backward(self, batches: Sequence[Batch]) -> StepLosses:
        """Accumulate the mean gradient of the whole step, times the loss scale. On a GPU, this only queues the work."""
        if self.plan.fp16_accumulation:
            for network in self.method.networks.values():
                cast(PackedViT, network.module.backbone).fit_fp16_sums()
        with compiling(self.plan.compile):
            return self._run_passes(batches)

    def update(self, step_losses: StepLosses) -> dict[str, float] | None:
        """Clip the gradients and update the weights, if all ranks' are sound. None means: compute this step again."""
        schedule = schedule_at(self.config, self.steps_done)
        loss_scale = self.loss_scaler.scale
        gradients = self.optimizer.gradients()
        with self.clock.waiting_for_ranks():
            self.parallel.wait_for_grads()
        losses, grad_norms = self._reduce_losses_and_grad_norms(step_losses.losses, gradients)

        verdict = Verdict.REPEAT
        if self._gradient_check.sums_are_right():
            verdict = self.loss_scaler.judge(self.steps_done, losses, grad_norms)
        if verdict is Verdict.APPLY:
            self.optimizer.clip_and_step(schedule, gradients, grad_norms, loss_scale)
            self.method.after_step(step_losses.targets, self.steps_done)
            self._gradient_check.count_step()
        self.parallel.zero_grad()
        if verdict is Verdict.REPEAT:
            return None
        self.steps_done += 1
        return schedule._asdict() | losses | {f"grad_norm_{module}": norm for module, norm in grad_norms.items()}

    def state_dict(self) -> dict[str, Any]:
        """Return the live tensors and the counters that a checkpoint must hold, by their stored names."""
        counters = {"step": self.steps_done, "guard": self.loss_scaler.state_dict(), "result": self.method.result}
        return counters | self.method.state_dict() | self.optimizer.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on the values of a `state_dict`."""
        self.steps_done = state["step"]
        self.loss_scaler.load_state_dict(state["guard"])
        copy_tensors_(self.method.state_dict(), state)
        self.optimizer.load_state_dict(state)

    def _run_passes(self, batches: Sequence[Batch]) -> StepLosses:
        self.method.before_step(self.steps_done)
        with self.parallel.computing_targets():
            targets = self.method.compute_targets(batches, self.steps_done)

        losses: dict[str, Tensor] = {}
        with self.parallel.accumulating(passes=len(batches)):
            for batch, batch_targets in zip(batches, targets, strict=True):
                share = len(batch) / self.config.global_batch
                with self.parallel.one_pass(sync_grads=batch is batches[-1]):
                    loss, terms = self.method.loss(batch, batch_targets)
                    (loss * (share * self.loss_scaler.scale)).backward()
                self.clock.waiting.stop()
                for name, term in (terms | {"total_loss": loss}).items():
                    losses[name] = losses.get(name, 0) + share * term.detach()
        return StepLosses(targets, losses)

    def _reduce_losses_and_grad_norms(
        self, losses: dict[str, Tensor], gradients: dict[str, ModuleGradients]
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Return the step's losses and each module's unscaled gradient norm, from one small exchange."""
        norms = {module: self.optimizer.local_norm(own, self.dist_ctx.size) for module, own in gradients.items()}
        # The host needs these, so they go from host to host.
        own = torch.stack([*losses.values(), *norms.values()]).cpu()
        with self.clock.waiting_for_ranks():
            of_ranks = self.dist_ctx.all_gather(own).tolist()
        by_rank = dict(zip([*losses, *norms], zip(*of_ranks), strict=True))

        total_losses = {name: sum(by_rank[name]) for name in losses}
        return total_losses, {module: math.hypot(*by_rank[module]) / self.loss_scaler.scale for module in norms}

    def _start_all_gather(self, vector: Tensor) -> Callable[[], Tensor]:
        wait = self.dist_ctx.start_all_gather(vector)
        return wait if self.dist_ctx.size == 1 else self.clock.waiting_for_ranks()(wait)
