"""AdamW with a method's parameter groups, on whatever shard of each parameter this rank holds."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dinov2_win.distributed.dtensors import copy_tensors_, is_sharded, to_local
from dinov2_win.methods.base import Method, ParamGroup
from dinov2_win.methods.schedules import ScheduleValues
from dinov2_win.system.torch_private import foreach_norm, fused_adamw_


@dataclass
class _GroupShards:
    """The parameters of one group, and this rank's shards of their moments."""

    parameters: list[Tensor] = field(default_factory=list)
    exp_avgs: list[Tensor] = field(default_factory=list)
    exp_avg_sqs: list[Tensor] = field(default_factory=list)


class ModuleGradients(NamedTuple):
    """This rank's gradients of the backbone or of a head, listed in two ways."""

    by_group: dict[ParamGroup, list[Tensor]]
    sharded: list[Tensor]
    whole: list[Tensor]


class Optimizer:
    """Keeps AdamW's moments by parameter name, so that a checkpoint looks the same under every strategy."""

    def __init__(self, method: Method) -> None:
        parameters = method.student.trained_params
        self.updates = 0
        self._device = next(iter(parameters.values())).device
        self._settings = method.config.optim
        self._exp_avg = {name: torch.zeros_like(weight) for name, weight in parameters.items()}
        self._exp_avg_sq = {name: torch.zeros_like(weight) for name, weight in parameters.items()}

        # The backbone and each head are clipped separately.
        self._groups_by_module: dict[str, dict[ParamGroup, _GroupShards]] = {}
        for name, weight in parameters.items():
            groups = self._groups_by_module.setdefault(name.partition(".")[0], defaultdict(_GroupShards))
            if to_local(weight).numel():  # a shard may be empty
                shards = groups[method.param_group(name)]
                shards.parameters.append(weight)
                shards.exp_avgs.append(to_local(self._exp_avg[name]))
                shards.exp_avg_sqs.append(to_local(self._exp_avg_sq[name]))

    def gradients(self) -> dict[str, ModuleGradients]:
        """Return this rank's gradients, by module. This only lists them, so they may still be on their way."""
        by_module = {}
        for module, groups in self._groups_by_module.items():
            by_module[module] = gradients = ModuleGradients(by_group={}, sharded=[], whole=[])
            for group, shards in groups.items():
                gradients.by_group[group] = [_local_grad(weight) for weight in shards.parameters]
                for weight, grad in zip(shards.parameters, gradients.by_group[group], strict=True):
                    (gradients.sharded if is_sharded(weight) else gradients.whole).append(grad)
        return by_module

    def local_norm(self, gradients: ModuleGradients, ranks: int) -> Tensor:
        """Return this rank's part of a module's gradient norm, which is the norm of all ranks' parts."""
        # Every rank has the whole gradients, so each counts its fraction of them.
        parts = [self._norm(gradients.sharded), self._norm(gradients.whole) / math.sqrt(ranks)]
        return torch.linalg.vector_norm(torch.stack(parts))

    @torch.no_grad()
    def clip_and_step(
        self,
        schedule: ScheduleValues,
        gradients: dict[str, ModuleGradients],
        grad_norms: dict[str, float],
        loss_scale: float,
    ) -> None:
        """Unscale and clip the gradients, and update. `grad_norms` are unscaled, and of the whole modules."""
        self.updates += 1
        step = torch.full((), float(self.updates), device=self._device)
        max_norm = self._settings.clip_grad
        for module, groups in self._groups_by_module.items():
            clip = min(1.0, max_norm / (grad_norms[module] + 1e-6)) if max_norm else 1.0
            divisor = loss_scale / clip  # AdamW's kernel applies it, which saves a pass over the gradients.
            grad_scale = None if divisor == 1 else torch.full_like(step, divisor)
            for group, shards in groups.items():
                fused_adamw_(
                    [to_local(weight) for weight in shards.parameters],
                    gradients[module].by_group[group],
                    shards.exp_avgs,
                    shards.exp_avg_sqs,
                    max_exp_avg_sqs=[],
                    state_steps=[step] * len(shards.parameters),
                    lr=getattr(schedule, group.lr_name) * group.lr_multiplier,
                    weight_decay=schedule.wd if group.has_weight_decay else 0.0,
                    beta1=self._settings.adamw_beta1,
                    beta2=self._settings.adamw_beta2,
                    eps=1e-8,
                    amsgrad=False,
                    maximize=False,
                    grad_scale=grad_scale,
                )

    def state_dict(self) -> dict[str, Any]:
        """Return the count of updates and the live moments, by their stored names."""
        return {"updates": self.updates} | self._moments()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on the values of a `state_dict`."""
        self.updates = state["updates"]
        copy_tensors_(self._moments(), state)

    def _norm(self, tensors: list[Tensor]) -> Tensor:
        if not tensors:
            return torch.zeros((), device=self._device)
        return torch.linalg.vector_norm(torch.stack(foreach_norm(tensors)))

    def _moments(self) -> dict[str, Tensor]:
        first = {f"exp_avg.{name}": moment for name, moment in self._exp_avg.items()}
        second = {f"exp_avg_sq.{name}": moment for name, moment in self._exp_avg_sq.items()}
        return first | second


def _local_grad(weight: Tensor) -> Tensor:
    assert weight.grad is not None, f"A weight of shape {list(weight.shape)} took no part in the loss. Freeze it."
    return to_local(weight.grad)
