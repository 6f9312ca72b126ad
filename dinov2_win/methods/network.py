"""A method's networks: the one that is trained, moving averages of it, and frozen ones."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from dinov2_win.distributed.dtensors import copy_tensors_, to_local
from dinov2_win.methods import adaptation
from dinov2_win.methods.encoders import Encoder
from dinov2_win.system.torch_private import foreach_lerp_


class Network:
    """A network that the optimizer leaves alone. Calling it runs the module, through whatever the trainer has added."""

    is_frozen = True
    is_sharded = False  # whether FSDP divides those of its weights that it divides in the student

    def __init__(self, module: Encoder) -> None:
        self.module = module.eval().requires_grad_(False) if self.is_frozen else module
        self.forward: Callable[..., Any] = module
        # These are noted once, since FSDP swaps a module's parameters for gathered copies while it uses them.
        self.tensors: dict[str, Tensor] = {}  # parameters and buffers
        self.trained_params: dict[str, Tensor] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def materialize(self, device: torch.device) -> None:
        """Give the module, which was built on the meta device, memory without values."""
        self.module.to_empty(device=device)
        self._note_tensors()

    def own_values(self) -> int:
        """Return how many values it holds besides those that correspond to the student's."""
        return sum(weight.numel() for weight in self.module.parameters())

    def as_plain(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Turn whole copies of its `tensors` into those of a plain backbone with heads."""
        return adaptation.merged(self.module, tensors)

    def _note_tensors(self) -> None:
        self.tensors = named_tensors(self.module)
        self.trained_params = {name: weight for name, weight in self.tensors.items() if weight.requires_grad}


class Student(Network):
    """The network that the optimizer trains, except for weights that do not require a gradient."""

    is_frozen = False
    is_sharded = True

    def own_values(self) -> int:
        return 0


class Average(Network):
    """A moving average of the `student`. The weights that the student never changes exist once, for both."""

    is_frozen = False
    is_sharded = True

    def __init__(self, module: Encoder, student: Student) -> None:
        adaptation.adapt_average(module.backbone, student.module.backbone)
        super().__init__(module.eval().requires_grad_(False))
        self._student = student

    def materialize(self, device: torch.device) -> None:
        shared = {name: own for name, own in self._student.module.named_parameters() if not own.requires_grad}
        for name in shared:
            self._set_parameter(name, None)
        self.module.to_empty(device=device)
        for name, weight in shared.items():
            self._set_parameter(name, weight)
        self._note_tensors()

    def own_values(self) -> int:
        students = dict(self._student.module.named_parameters())
        return sum(weight.numel() for name, weight in self.module.named_parameters() if name not in students)

    @torch.no_grad()
    def start(self) -> None:
        """Take on the student's values."""
        copy_tensors_(self._following(), self._student.tensors)
        adaptation.start_average(self._adapters)
        self._copy_buffers()

    @torch.no_grad()
    def update(self, momentum: float) -> None:
        """Set each weight to momentum * itself + (1 - momentum) * the student's."""
        following = self._following()
        own = [to_local(weight) for weight in following.values()]
        new = [to_local(self._student.tensors[name]) for name in following]
        foreach_lerp_(own, new, 1 - momentum)
        adaptation.update_average(self._adapters, self._student.module, momentum)
        self._copy_buffers()

    def _note_tensors(self) -> None:
        super()._note_tensors()
        self._adapters = adaptation.averaged_adapters(self.module)
        self._buffers = {name: own for name, own in self.module.named_buffers() if name in self._student.tensors}

    def _following(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.tensors.items() if name in self._student.trained_params}

    def _copy_buffers(self) -> None:
        for name, buffer in self._buffers.items():
            buffer.copy_(self._student.tensors[name])

    def _set_parameter(self, name: str, weight: Tensor | None) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.module.get_submodule(owner), attribute, weight)


def named_tensors(module: Encoder) -> dict[str, Tensor]:
    """Return a module's parameters and buffers."""
    return dict(module.named_parameters()) | dict(module.named_buffers())
