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
from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.dtensors import full_tensor, shard_like, to_local
from dinov2_win.errors import UserError
from dinov2_win.methods.base import Reference
from dinov2_win.methods.network import Network, named_tensors
from dinov2_win.storage.backbone import INHERITED, LICENSES, ORIGIN, RUN_ID, TRAINED_SIZE, BackboneWeights, Tensors
from dinov2_win.storage.exports.writing import in_chunks
from dinov2_win.storage.locate import is_released
from dinov2_win.training.train_step import TrainStep


class TeacherWeights(NamedTuple):
    """A copy on the CPU of the network that is the run's result."""

    backbone: BackboneWeights
    tensors: Tensors  # of the backbone and the heads, named as in a teacher file


def initialize(train_step: TrainStep, given: Mapping[str, Tensor] | None = None) -> None:
    """Draw random weights from the seed, except for those that the main rank is `given`, as in `Start`."""
    dist_ctx = train_step.dist_ctx
    method = train_step.method
    weights: Tensors = {}
    if dist_ctx.is_main:
        torch.manual_seed(train_step.config.train.seed)
        weights = named_tensors(method.fresh_student()) | dict(given or {})
    _broadcast_into(dist_ctx, method.student.tensors, weights)
    for average in method.averages:
        average.start()
    for prefix, network in method.networks.items():
        if network.is_frozen:
            _broadcast_into(dist_ctx, {f"{prefix}.{name}": own for name, own in network.tensors.items()}, weights)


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
    """Copy the run's result to every rank's CPU, as a plain model."""
    tensors = _gather_to_cpu(train_step.method.networks[train_step.method.result])
    backbone = describe_backbone(train_step.config, _of_backbone(tensors), run_id)
    chunks = train_step.config.train.teacher_block_chunks
    return TeacherWeights(backbone, in_chunks(tensors, backbone.arch.depth, chunks))


def gather_reference(reference: Reference) -> BackboneWeights:
    """Copy a reference's backbone to every rank's CPU."""
    tensors = _of_backbone(_gather_to_cpu(reference.network))
    return BackboneWeights(reference.network.module.backbone.arch, reference.preprocessing, tensors)


def describe_backbone(config: Config, tensors: Tensors, run_id: str) -> BackboneWeights:
    """Attach to a backbone's `tensors` what is needed to use them."""
    notes: dict[str, Any] = {RUN_ID: run_id, INHERITED: inherited_settings(flatten(config))}
    if is_released(config.student.pretrained_weights):  # Any other name may be a path, which is nobody else's business.
        notes[ORIGIN] = config.student.pretrained_weights
    if config.student.licenses:
        notes[LICENSES] = config.student.licenses
    if config.crops.global_crops_size != config.architecture.image_size:
        notes[TRAINED_SIZE] = config.crops.global_crops_size
    return BackboneWeights(config.architecture, Preprocessing.from_config(config), tensors, notes)


def _gather_to_cpu(network: Network) -> Tensors:
    return network.as_plain({name: tensor.detach().cpu() for name, tensor in gather_tensors(network.tensors)})


def _of_backbone(tensors: Tensors) -> Tensors:
    return {name.removeprefix("backbone."): tensor for name, tensor in tensors.items() if name.startswith("backbone.")}


@torch.no_grad()
def _broadcast_into(dist_ctx: DistContext, destinations: Tensors, sources: Mapping[str, Tensor]) -> None:
    """Fill each rank's shard of `destinations` from the whole tensors that the main rank has in `sources`."""
    for name, destination in destinations.items():
        whole = torch.empty(destination.shape, dtype=destination.dtype, device=dist_ctx.device)
        if dist_ctx.is_main:
            source = sources.get(name)
            if source is None or source.shape != destination.shape:
                raise UserError(f"The stored weights lack {name} with the shape {list(destination.shape)}.")
            whole.copy_(source)
        dist_ctx.broadcast(whole)
        to_local(destination).copy_(shard_like(whole, destination))
