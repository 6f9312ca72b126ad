"""A trainer's tensors as whole ones, by name: the same whatever the strategy and the number of ranks.

Only the first rank reads or writes them, so no drive need be shared. All ranks must make these calls together.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from dinov2_win.config import Config
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.errors import UserError
from dinov2_win.method.network import Network
from dinov2_win.training.loss_scaler import LossScaler
from dinov2_win.training.parallelize import full_tensor, shard_like, to_local
from dinov2_win.training.train_step import TrainStep
from dinov2_win.weights.backbone import BackboneWeights, Tensors

NamedTensors = Iterable[tuple[str, Tensor]]


def initialize(trainer: TrainStep, given: Tensors | None = None) -> None:
    """Random weights from the seed, except for those `given` on the first rank. The teacher starts as a copy."""
    weights: Tensors = {}
    if trainer.dist_ctx.is_main:
        torch.manual_seed(trainer.config.train.seed)
        weights = Network(trainer.config).state_dict() | (given or {})
    _fill(trainer, "student.", ((f"student.{name}", weights.pop(name)) for name in list(weights)))
    with torch.no_grad():
        for name, weight in trainer.pair.teacher_weights.items():
            to_local(weight).copy_(to_local(trainer.pair.student_weights[name]))


def restore(trainer: TrainStep, saved: dict[str, Any], stored: NamedTensors) -> None:
    """From what `counters` and `tensors` gave."""
    trainer.steps_done, trainer.optimizer.updates = saved["step"], saved["updates"]
    trainer.guard = LossScaler(**saved["guard"])
    _fill(trainer, "", stored)


def counters(trainer: TrainStep) -> dict[str, Any]:
    guard = dataclasses.asdict(trainer.guard)
    return {"step": trainer.steps_done, "updates": trainer.optimizer.updates, "guard": guard}


def tensors(trainer: TrainStep, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """One at a time, so that no device ever holds them all."""
    for name, part, like in _parts(trainer):
        if name.startswith(prefix):
            yield name, full_tensor(part, like)


def teacher(trainer: TrainStep) -> tuple[BackboneWeights, Tensors]:
    """On the CPU: the backbone, and all tensors under the names of a teacher export."""
    found = {name.removeprefix("teacher."): tensor.cpu() for name, tensor in tensors(trainer, "teacher.")}
    own = {name.removeprefix("backbone."): tensor for name, tensor in found.items() if name.startswith("backbone.")}
    return described(trainer.config, own), found


def described(config: Config, weights: Tensors) -> BackboneWeights:
    return BackboneWeights(config.architecture, Preprocessing.from_config(config), weights)


def _parts(trainer: TrainStep) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each stored name, this rank's part of that tensor, and a tensor that is split the same way."""
    pair, optimizer = trainer.pair, trainer.optimizer
    for side, weights in (("teacher", pair.teacher_weights), ("student", pair.student_weights)):
        yield from ((f"{side}.{name}", to_local(weight), weight) for name, weight in weights.items())
    for kind, moments in (("exp_avg", optimizer.exp_avg), ("exp_avg_sq", optimizer.exp_avg_sq)):
        yield from ((f"{kind}.{name}", moment, pair.student_weights[name]) for name, moment in moments.items())
    yield from ((f"centre.{kind}", center, center) for kind, center in trainer.objective.centers.items())


@torch.no_grad()
def _fill(trainer: TrainStep, prefix: str, source: NamedTensors) -> None:
    dist_ctx, source = trainer.dist_ctx, iter(source)
    read: Tensors = {}
    for name, part, like in _parts(trainer):
        if name.startswith(prefix):
            tensor = torch.empty(like.shape, device=dist_ctx.device)
            if dist_ctx.is_main:
                while name not in read and (entry := next(source, None)):
                    read[entry[0]] = entry[1]
                if name not in read or read[name].shape != like.shape:
                    raise UserError(f"The stored weights lack {name} with the shape {list(like.shape)}.")
                tensor.copy_(read.pop(name))
            part.copy_(shard_like(dist_ctx.broadcast(tensor), like))
