"""Moving the training state between whole tensors on the main rank and shards on all ranks.

Whole tensors look the same under every strategy, so a run can resume on other cards. Only the main rank reads or
writes them, so no drive need be shared. All ranks must make these calls together.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dinov2_win.config import Config
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.dtensors import copy_tensors_, full_tensor, shard_like, to_local
from dinov2_win.errors import UserError
from dinov2_win.method.network import BackboneWithHeads
from dinov2_win.training.train_step import TrainStep
from dinov2_win.weights.backbone import RUN_ID, BackboneWeights, Tensors


class TeacherWeights(NamedTuple):
    """A copy on the CPU of the network that is the run's result."""

    backbone: BackboneWeights
    tensors: Tensors  # of the backbone and the heads, named as in a teacher file


def initialize(train_step: TrainStep, pretrained: Tensors | None = None) -> None:
    """Draw random weights from the seed, except for those that the main rank gives as `pretrained`."""
    weights: Tensors = {}
    if train_step.dist_ctx.is_main:
        torch.manual_seed(train_step.config.train.seed)
        weights = BackboneWithHeads(train_step.config).state_dict() | (pretrained or {})
    trained = train_step.method.trained
    _broadcast_into(train_step.dist_ctx, trained.params_by_name, weights)
    for network in train_step.method.networks.values():
        if network is not trained:
            copy_tensors_(network.params_by_name, trained.params_by_name)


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
    """Copy the network that the method exports to every rank's CPU."""
    method = train_step.method
    tensors = {name: tensor.cpu() for name, tensor in gather_tensors(method.networks[method.exported].params_by_name)}
    backbone_tensors = {
        name.removeprefix("backbone."): tensor for name, tensor in tensors.items() if name.startswith("backbone.")
    }
    return TeacherWeights(describe_backbone(train_step.config, backbone_tensors, run_id), tensors)


def describe_backbone(config: Config, tensors: Tensors, run_id: str) -> BackboneWeights:
    """Attach to a backbone's `tensors` what is needed to use them."""
    return BackboneWeights(config.architecture, Preprocessing.from_config(config), tensors, notes={RUN_ID: run_id})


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
