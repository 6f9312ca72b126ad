"""Moving the training state between whole tensors on the main rank and shards on all ranks.

Whole tensors look the same under every strategy, so a run can resume on other cards. Only the main rank reads or
writes them, so no drive need be shared. All ranks must make these calls together.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dinov2_win.config import Config, flatten
from dinov2_win.config.inheritance import inherited_settings
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.dtensors import full_tensor, shard_like, to_local
from dinov2_win.errors import UserError
from dinov2_win.method.base import Network, Role
from dinov2_win.model.adapters import merge_dense_adapters
from dinov2_win.training.train_step import TrainStep
from dinov2_win.weights.backbone import INHERITED, RUN_ID, TRAINED_SIZE, BackboneWeights, Tensors
from dinov2_win.weights.writing import in_chunks


class TeacherWeights(NamedTuple):
    """A copy on the CPU of the network that is the run's result."""

    backbone: BackboneWeights
    tensors: Tensors  # of the backbone and the heads, named as in a teacher file


def initialize(train_step: TrainStep, given: Mapping[str, Tensor] | None = None) -> None:
    """Draw random weights from the seed, except for those that the main rank is `given`, as in `InitialWeights`."""
    dist_ctx = train_step.dist_ctx
    method = train_step.method
    weights: Tensors = {}
    if dist_ctx.is_main:
        torch.manual_seed(train_step.config.train.seed)
        weights = method.build_student().state_dict() | dict(given or {})
    _broadcast_into(dist_ctx, method.student.params_by_name, weights)
    method.average.start_average(method.student)
    if method.teacher.role is Role.FROZEN:
        _broadcast_into(dist_ctx, method.teacher.stored(method.teacher.params_by_name), weights)


def restore(train_step: TrainStep, values: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Restore a checkpoint, from its JSON `values` on every rank and its `tensors` on the main rank."""
    live_tensors, _ = split_state(train_step.state_dict())
    _broadcast_into(train_step.dist_ctx, live_tensors, tensors)
    train_step.load_state_dict({**values, **live_tensors})


def split_state(state: Mapping[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """Separate a state dict's tensors from its other values."""
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    values = {name: value for name, value in state.items() if name not in tensors}
    return tensors, values


def gather_tensors(tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor whole, one at a time, so that no device ever holds them all."""
    for name, tensor in tensors.items():
        yield name, full_tensor(tensor)


def gather_teacher(train_step: TrainStep, run_id: str) -> TeacherWeights:
    """Copy the run's result to every rank's CPU, with any adapters merged."""
    tensors = _gather_to_cpu(train_step.method.average)
    backbone = describe_backbone(train_step.config, _of_backbone(tensors), run_id)
    chunks = train_step.config.train.teacher_block_chunks
    return TeacherWeights(backbone, in_chunks(tensors, backbone.arch.depth, chunks))


def gather_frozen_teacher(train_step: TrainStep) -> BackboneWeights:
    """Copy the backbone that is being distilled to every rank's CPU."""
    teacher = train_step.frozen_teacher
    assert teacher is not None, "Only distillation has a frozen teacher."
    tensors = _gather_to_cpu(train_step.method.teacher)
    return BackboneWeights(teacher.arch, teacher.preprocessing(train_step.config), _of_backbone(tensors))


def describe_backbone(config: Config, tensors: Tensors, run_id: str) -> BackboneWeights:
    """Attach to a backbone's `tensors` what is needed to use them."""
    notes: dict[str, Any] = {RUN_ID: run_id, INHERITED: inherited_settings(flatten(config))}
    if config.crops.global_crops_size != config.architecture.image_size:
        notes[TRAINED_SIZE] = config.crops.global_crops_size
    return BackboneWeights(config.architecture, Preprocessing.from_config(config), tensors, notes)


def _gather_to_cpu(network: Network) -> Tensors:
    return merge_dense_adapters({name: tensor.cpu() for name, tensor in gather_tensors(network.params_by_name)})


def _of_backbone(tensors: Tensors) -> Tensors:
    return {name.removeprefix("backbone."): tensor for name, tensor in tensors.items() if name.startswith("backbone.")}


@torch.no_grad()
def _broadcast_into(dist_ctx: DistContext, destinations: Tensors, sources: Mapping[str, Tensor]) -> None:
    """Fill each rank's shard of `destinations` from the whole tensors that the main rank has in `sources`."""
    for name, destination in destinations.items():
        whole = torch.empty(destination.shape, device=dist_ctx.device)
        if dist_ctx.is_main:
            source = sources.get(name)
            if source is None or source.shape != destination.shape:
                raise UserError(f"The stored weights lack {name} with the shape {list(destination.shape)}.")
            whole.copy_(source)
        dist_ctx.broadcast(whole)
        to_local(destination).copy_(shard_like(whole, destination))
