"""AdamW with the paper's parameter groups, on whatever shard of each parameter this rank holds."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from dinov2_win.config import Config
from dinov2_win.distributed.dtensors import copy_tensors_, to_local
from dinov2_win.system.torch_private import foreach_mul_
from dinov2_win.training.schedules import ScheduleValues


class ParamGroup(NamedTuple):
    """How a parameter's learning rate and weight decay follow from the schedule."""

    lr_name: str  # the field of `ScheduleValues` that holds its rate
    lr_multiplier: float
    has_weight_decay: bool


def param_group(name: str, config: Config) -> ParamGroup:
    """Return the group of the parameter `name`, such as `backbone.blocks.3.attn.qkv.weight`."""
    module, part, *rest = name.split(".")
    # Everything else decays, even the tokens and the position embedding, as in the original.
    has_weight_decay = not (name.endswith((".bias", ".gamma")) or ".norm" in name)
    if module != "backbone":
        return ParamGroup("last_layer_lr" if part == "last_layer" else "lr", 1.0, has_weight_decay)

    # Layer-wise decay: the nearer a layer is to the input, the lower its rate.
    depth = config.architecture.depth
    if part == "norm":
        layers_above = 0
    elif part == "blocks":
        layers_above = depth - int(rest[0])
    else:
        layers_above = depth + 1
    multiplier = config.optim.layerwise_decay**layers_above
    if part == "patch_embed":
        multiplier *= config.optim.patch_embed_lr_mult
    return ParamGroup("backbone_lr", multiplier, has_weight_decay)


class Optimizer:
    """Keeps AdamW's moments by parameter name, so that a checkpoint looks the same under every strategy."""

    def __init__(self, parameters: dict[str, Tensor], config: Config) -> None:
        self.updates = 0
        self._parameters = parameters
        self._settings = config.optim
        self._exp_avg = {name: torch.zeros_like(weight) for name, weight in parameters.items()}
        self._exp_avg_sq = {name: torch.zeros_like(weight) for name, weight in parameters.items()}
        self._local_exp_avg = {name: to_local(moment) for name, moment in self._exp_avg.items()}
        self._local_exp_avg_sq = {name: to_local(moment) for name, moment in self._exp_avg_sq.items()}

        self._names_by_group: dict[ParamGroup, list[str]] = defaultdict(list)
        self._names_by_module: dict[str, list[str]] = {}  # the backbone and each head, which are clipped separately
        for name, weight in parameters.items():
            module_names = self._names_by_module.setdefault(name.partition(".")[0], [])
            if to_local(weight).numel():  # a shard may be empty
                module_names.append(name)
                self._names_by_group[param_group(name, config)].append(name)

    def local_grad_norms(self) -> dict[str, Tensor]:
        """Return the norm of this rank's shard of each module's gradient."""
        return {
            module: torch.nn.utils.get_total_norm(self._local_grads(names))
            for module, names in self._names_by_module.items()
        }

    @torch.no_grad()
    def clip_and_step(self, schedule: ScheduleValues, grad_norms: dict[str, float], loss_scale: float) -> None:
        """Unscale and clip the gradients, and update. `grad_norms` are unscaled, and of the whole modules."""
        max_norm = self._settings.clip_grad
        for module, names in self._names_by_module.items():
            clip = min(1.0, max_norm / (grad_norms[module] + 1e-6)) if max_norm else 1.0
            factor = clip / loss_scale
            if names and factor != 1:
                foreach_mul_(self._local_grads(names), factor)

        for group, names in self._names_by_group.items():
            weights = [to_local(self._parameters[name]) for name in names]
            adamw(
                params=weights,
                grads=self._local_grads(names),
                exp_avgs=[self._local_exp_avg[name] for name in names],
                exp_avg_sqs=[self._local_exp_avg_sq[name] for name in names],
                max_exp_avg_sqs=[],
                state_steps=list(weights[0].new_full((len(names),), self.updates)),
                lr=getattr(schedule, group.lr_name) * group.lr_multiplier,
                weight_decay=schedule.wd if group.has_weight_decay else 0.0,
                beta1=self._settings.adamw_beta1,
                beta2=self._settings.adamw_beta2,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
                fused=True,
            )
        self.updates += 1

    def state_dict(self) -> dict[str, Any]:
        """Return the count of updates and the live moments, by their stored names."""
        return {"updates": self.updates} | self._moments()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on the values of a `state_dict`."""
        self.updates = state["updates"]
        copy_tensors_(self._moments(), state)

    def _moments(self) -> dict[str, Tensor]:
        first = {f"exp_avg.{name}": moment for name, moment in self._exp_avg.items()}
        second = {f"exp_avg_sq.{name}": moment for name, moment in self._exp_avg_sq.items()}
        return first | second

    def _local_grads(self, names: list[str]) -> list[Tensor]:
        grads = (self._parameters[name].grad for name in names)
        return [to_local(grad) for grad in grads if grad is not None]
