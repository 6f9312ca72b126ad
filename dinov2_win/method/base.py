"""What a training method offers the trainer. The trainer knows no method but through this."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dinov2_win.data.batches import Batch
from dinov2_win.distributed.dtensors import copy_tensors_, to_local
from dinov2_win.method.network import BackboneWithHeads, NetworkOutput
from dinov2_win.system.torch_private import foreach_lerp_

TargetsT = TypeVar("TargetsT")


class Role(enum.Enum):
    """How a network's weights change. Every network starts as a copy of the trained one."""

    TRAINED = enum.auto()  # by the optimizer
    AVERAGED = enum.auto()  # by the method, as a moving average
    FROZEN = enum.auto()  # not at all


class Network:
    """One of a method's networks. Calling it runs the module, through whatever the trainer has wrapped around it."""

    def __init__(self, module: BackboneWithHeads, role: Role) -> None:
        is_trained = role is Role.TRAINED
        self.module = module.train(is_trained).requires_grad_(is_trained)
        self.role = role
        self.forward: Callable[..., NetworkOutput] = module
        self.params_by_name: dict[str, Tensor] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> NetworkOutput:
        return self.forward(*args, **kwargs)

    def materialize(self, device: torch.device) -> None:
        """Give the module memory on `device`, without values. It was built on the meta device."""
        self.module.to_empty(device=device)
        # Noted once, since FSDP swaps a module's parameters for gathered copies while it uses them.
        self.params_by_name = dict(self.module.named_parameters())

    def update_ema(self, source: "Network", momentum: float) -> None:
        """Set each weight to momentum * itself + (1 - momentum) * that of `source`."""
        own = [to_local(weight) for weight in self.params_by_name.values()]
        new = [to_local(source.params_by_name[name]) for name in self.params_by_name]
        foreach_lerp_(own, new, 1 - momentum)


class Method(ABC, Generic[TargetsT]):
    """In each step the trainer calls `compute_targets`, then `loss` for each batch, and then `after_step`."""

    networks: dict[str, Network]  # exactly one is trained; checkpoints store each under its name
    exported: str  # the name of the network that is the run's result

    @abstractmethod
    def compute_targets(self, batches: Sequence[Batch], teacher_temp: float) -> list[TargetsT]:
        """Return what the trained network is to predict for each batch. No gradient is taken."""

    @abstractmethod
    def loss(self, batch: Batch, targets: TargetsT) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the mean objective over a batch's images, and scalars to log. Its terms' names end in `_loss`."""

    @abstractmethod
    def after_step(self, targets: Sequence[TargetsT], teacher_momentum: float) -> None:
        """Update whatever the optimizer does not. This is not called for a step that was skipped."""

    @property
    def trained(self) -> Network:
        """The network that the optimizer updates."""
        return next(network for network in self.networks.values() if network.role is Role.TRAINED)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint must hold, by their stored names."""
        return {
            f"{network_name}.{name}": weight
            for network_name, network in self.networks.items()
            for name, weight in network.params_by_name.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on the values of a `state_dict`."""
        copy_tensors_(self.state_dict(), state)
