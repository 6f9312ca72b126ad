"""AdamW with the paper's parameter groups, on whatever part of each parameter this rank holds."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from dinov2_win.config import Config
from dinov2_win.system.torch_private import foreach_mul_
from dinov2_win.training.parallelize import to_local
from dinov2_win.training.schedules import ScheduleValues


class ParamGroup(NamedTuple):
    schedule: str  # a field of `ScheduleValues`
    multiplier: float
    decays: bool


def group_of(name: str, config: Config) -> ParamGroup:
    module, part, *rest = name.split(".")
    decays = not (name.endswith((".bias", ".gamma")) or ".norm" in name)
    if module != "backbone":
        return ParamGroup("last_layer_lr" if part == "last_layer" else "lr", 1.0, decays)
    depth = config.student.sizes()[1]
    layers_above = depth - int(rest[0]) if part == "blocks" else 0 if part == "norm" else depth + 1
    multiplier = config.optim.patch_embed_lr_mult if part == "patch_embed" else 1.0
    return ParamGroup("backbone_lr", multiplier * config.optim.layerwise_decay**layers_above, decays)


class Optimizer:
    """The moments are plain tensors keyed by parameter name, so they look alike under every strategy."""

    def __init__(self, parameters: dict[str, Tensor], config: Config) -> None:
        self._parameters, self._settings = parameters, config.optim
        self.updates = 0
        self.exp_avg = {name: torch.zeros_like(to_local(weight)) for name, weight in parameters.items()}
        self.exp_avg_sq = {name: moment.clone() for name, moment in self.exp_avg.items()}
        self._groups: dict[ParamGroup, list[str]] = defaultdict(list)
        self._modules: dict[str, list[str]] = {name.partition(".")[0]: [] for name in parameters}
        for name, moment in self.exp_avg.items():
            if moment.numel():  # a shard may be empty
                self._groups[group_of(name, config)].append(name)
                self._modules[name.partition(".")[0]].append(name)

    def gradient_norms(self) -> dict[str, Tensor]:
        """Of this rank's part of the backbone, and of each head."""
        return {
            module: torch.nn.utils.get_total_norm(self._gradients(names)) for module, names in self._modules.items()
        }

    @torch.no_grad()
    def step(self, rates: ScheduleValues, norms: dict[str, float], loss_scale: float) -> None:
        """Unscale, clip each module by its whole gradient's unscaled norm in `norms`, and update."""
        settings = self._settings
        for module, names in self._modules.items():
            clip = min(1.0, settings.clip_grad / (norms[module] + 1e-6)) if settings.clip_grad else 1.0
            if names and clip != loss_scale:
                foreach_mul_(self._gradients(names), clip / loss_scale)
        for group, names in self._groups.items():
            weights = [to_local(self._parameters[name]) for name in names]
            adamw(
                weights,
                self._gradients(names),
                [self.exp_avg[name] for name in names],
                [self.exp_avg_sq[name] for name in names],
                max_exp_avg_sqs=[],
                state_steps=list(weights[0].new_full((len(names),), self.updates)),
                fused=True,
                lr=getattr(rates, group.schedule) * group.multiplier,
                weight_decay=rates.wd * group.decays,
                beta1=settings.adamw_beta1,
                beta2=settings.adamw_beta2,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
        self.updates += 1

    def _gradients(self, names: list[str]) -> list[Tensor]:
        return [to_local(grad) for name in names if (grad := self._parameters[name].grad) is not None]
