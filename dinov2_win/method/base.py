"""What a training method offers the trainer. The trainer knows no method but through this."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from dinov2_win.data.batches import Batch
from dinov2_win.distributed.dtensors import copy_tensors_, to_local
from dinov2_win.method.network import Encoder
from dinov2_win.model.adapters import DenseAdapter
from dinov2_win.system.torch_private import foreach_lerp_

TargetsT = TypeVar("TargetsT")


class Role(enum.Enum):
    """How a network's weights change. The values are the names under which checkpoints store the networks."""

    AVERAGED = "teacher"  # by the method, as a moving average of the student. It is the run's result.
    TRAINED = "student"  # by the optimizer, except for weights that do not require a gradient
    FROZEN = "frozen"  # not at all


class Network:
    """One of a method's networks. Calling it runs the module, through whatever the trainer has wrapped around it."""

    def __init__(self, module: Encoder, role: Role) -> None:
        self.module = module.train(role is Role.TRAINED)
        if role is not Role.TRAINED:
            module.requires_grad_(False)
        self.role = role
        self._adapters = {name: part for name, part in module.named_modules() if isinstance(part, DenseAdapter)}
        self.forward: Callable[..., Any] = module
        # Both are noted once, since FSDP swaps a module's parameters for gathered copies while it uses them.
        self.params_by_name: dict[str, Tensor] = {}
        self.trained_params: dict[str, Tensor] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def materialize(self, device: torch.device, borrowed: Mapping[str, Tensor] | None = None) -> None:
        """Give the module, which was built on the meta device, memory without values. It shares `borrowed` weights."""
        borrowed = borrowed or {}
        for name in borrowed:
            _set_parameter(self.module, name, None)
        self.module.to_empty(device=device)
        for name, weight in borrowed.items():
            _set_parameter(self.module, name, weight)
        self.params_by_name = dict(self.module.named_parameters())
        self.trained_params = {name: weight for name, weight in self.params_by_name.items() if weight.requires_grad}

    def stored(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return some of this network's `weights` by their names in a checkpoint."""
        return {f"{self.role.value}.{name}": weight for name, weight in weights.items()}

    @torch.no_grad()
    def start_average(self, student: "Network") -> None:
        """Take on the weights of a `student` whose adapters add nothing yet."""
        copy_tensors_(self._following(student), student.params_by_name)
        for adapter in self._adapters.values():
            adapter.offset.zero_()

    @torch.no_grad()
    def update_ema(self, student: "Network", momentum: float) -> None:
        """Set each weight to momentum * itself + (1 - momentum) * that of `student`."""
        following = self._following(student)
        own = [to_local(weight) for weight in following.values()]
        new = [to_local(student.params_by_name[name]) for name in following]
        foreach_lerp_(own, new, 1 - momentum)
        for name, adapter in self._adapters.items():
            adapter.offset.lerp_(student.module.get_submodule(name)(), 1 - momentum)

    def _following(self, student: "Network") -> dict[str, Tensor]:
        return {name: weight for name, weight in self.params_by_name.items() if name in student.trained_params}


class Method(ABC, Generic[TargetsT]):
    """In each step the trainer calls `compute_targets`, then `loss` for each batch, and then `after_step`."""

    student: Network
    average: Network
    teacher: Network  # which makes the targets: the average itself, or a frozen network

    @abstractmethod
    def build_student(self) -> Encoder:
        """Return the student's module, with fresh weights."""

    @abstractmethod
    def compute_targets(self, batches: Sequence[Batch], teacher_temp: float) -> list[TargetsT]:
        """Return what the student is to predict for each batch. No gradient is taken."""

    @abstractmethod
    def loss(self, batch: Batch, targets: TargetsT) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the mean objective over a batch's images, and scalars to log. Its terms' names end in `_loss`."""

    def after_step(self, targets: Sequence[TargetsT], teacher_momentum: float) -> None:
        """Update whatever the optimizer does not. This is not called for a step that was skipped."""
        self.average.update_ema(self.student, teacher_momentum)

    @property
    def networks(self) -> list[Network]:
        """The two or three networks."""
        return list(dict.fromkeys([self.average, self.student, self.teacher]))

    def materialize(self, device: torch.device) -> None:
        """Give the networks memory. The weights that the student never changes exist once, for it and its average."""
        student = self.student
        student.materialize(device)
        frozen = {name: weight for name, weight in student.params_by_name.items() if not weight.requires_grad}
        self.average.materialize(device, borrowed=frozen)
        if self.teacher is not self.average:
            self.teacher.materialize(device)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint must hold, by their stored names. Shared weights appear once."""
        state: dict[str, Tensor] = {}
        for network in self.networks:
            weights = network.trained_params if network is self.student else network.params_by_name
            state |= network.stored(weights)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on the values of a `state_dict`."""
        copy_tensors_(self.state_dict(), state)


def _set_parameter(module: nn.Module, name: str, weight: Tensor | None) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(module.get_submodule(owner), attribute, weight)
