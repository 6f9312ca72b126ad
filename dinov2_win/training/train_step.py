"""One optimiser step of DINOv2, over any number of micro-batches and ranks."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from dinov2_win.config import ResolvedConfig
from dinov2_win.data.loader import MicroBatch
from dinov2_win.distributed.context import DistContext
from dinov2_win.method.dinov2 import Objective
from dinov2_win.method.network import Network, Outputs
from dinov2_win.system import waiting
from dinov2_win.system.torch_private import foreach_lerp_
from dinov2_win.training.accelerators import accelerate
from dinov2_win.training.loss_scaler import LossScaler
from dinov2_win.training.optimizer import Optimizer
from dinov2_win.training.parallelize import parallelize, to_local
from dinov2_win.training.planner import Plan
from dinov2_win.training.schedules import schedule_at
from dinov2_win.training.timing import StepClock


class TrainStep:
    """Its weights are undefined until `state.initialize` or `state.restore` fills them."""

    def __init__(self, dist_ctx: DistContext, config: ResolvedConfig, plan: Plan) -> None:
        self.dist_ctx, self.config, self.plan = dist_ctx, config, plan
        self.clock = StepClock(dist_ctx.device)
        with torch.device("meta"):
            student, teacher = Network(config), Network(config).eval().requires_grad_(False)
        for network in (student, teacher):
            accelerate(network.backbone, plan.attention, plan.activation_checkpointing, plan.compile)
        self.pair = parallelize(student, teacher, dist_ctx, plan.strategy, plan.dtype, self.clock)
        self.optimizer = Optimizer(self.pair.student_weights, config)
        self.objective = Objective(config, dist_ctx.device, self._stack)
        self.guard = LossScaler()
        self.steps_done = 0

    def step(self, batches: Sequence[MicroBatch]) -> dict[str, float]:
        """Learn from this rank's share of the step. Returns values to log, which are the same on all ranks."""
        return self.update(self.backward(batches))

    def backward(self, batches: Sequence[MicroBatch]) -> dict[str, Tensor]:
        """Leave the whole step's mean gradient in the student. Returns this rank's part of the mean losses."""
        config, clock = self.config, self.clock
        self.pair.start_step()
        self.objective.set_targets(self._teach(batches), schedule_at(config, self.steps_done).teacher_temp)
        weight = self._loss_scale * self.dist_ctx.size / config.micro_batches  # DDP and FSDP divide by the ranks
        losses: dict[str, Tensor] = {}
        for index, batch in enumerate(batches):
            waiting.heartbeat()
            with self.pair.micro_batch(last=index == len(batches) - 1):
                with clock.forward.running():
                    loss, logged = self.objective.loss(index, batch, self.pair.student(batch))
                (loss * weight).backward()
            clock.waiting.stop()
            losses = {name: losses.get(name, 0) + value / config.micro_batches for name, value in logged.items()}
        return losses

    def update(self, own_losses: dict[str, Tensor]) -> dict[str, float]:
        """Clip, step and move the teacher, unless anything is not finite on any rank."""
        rates, scale, pair = schedule_at(self.config, self.steps_done), self._loss_scale, self.pair
        copies = 1 if pair.sharded else self.dist_ctx.size
        squares = {module: (norm / scale) ** 2 / copies for module, norm in self.optimizer.gradient_norms().items()}
        own = torch.stack([*own_losses.values(), *(square.to(self.dist_ctx.device) for square in squares.values())])
        totals = iter(self._stack(own).sum(0).tolist())  # here the host waits for the device
        losses = {name: next(totals) for name in own_losses}
        norms = {module: next(totals) ** 0.5 for module in squares}

        applied = self.guard.should_step(self.steps_done, losses, norms, scaling=self.plan.precision == "fp16")
        self.objective.finish(applied)
        if applied:
            self.optimizer.step(rates, norms, scale)
            teacher, student = (
                list(map(to_local, side.values())) for side in (pair.teacher_weights, pair.student_weights)
            )
            foreach_lerp_(teacher, student, 1 - rates.mom)
        pair.clear_gradients()
        self.steps_done += 1
        return rates._asdict() | losses | {f"grad_norm_{module}": norm for module, norm in norms.items()}

    @property
    def _loss_scale(self) -> float:
        return self.guard.scale if self.plan.precision == "fp16" else 1.0

    def _teach(self, batches: Sequence[MicroBatch]) -> Iterator[Outputs]:
        for batch in batches:
            waiting.heartbeat()
            with torch.no_grad(), self.clock.forward.running():
                outputs = self.pair.teacher(batch)
            yield outputs
        self.pair.release_teacher()

    def _stack(self, tensor: Tensor) -> Tensor:
        with self.clock.waiting.running():
            return self.dist_ctx.all_gather(tensor)
