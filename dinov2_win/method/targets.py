"""The teacher's targets. Centring and Sinkhorn-Knopp both come down to one bias for each prototype."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dinov2_win.method.losses import row_chunks
from dinov2_win.model.head import FactoredLogits

CENTER_MOMENTUM = 0.9
SINKHORN_ITERATIONS = 3

Stack = Callable[[Tensor], Tensor]  # every rank's tensor, as [ranks, ...]


class Targets(NamedTuple):
    """Maps the teacher's codes [rows, bottleneck] to distributions [rows, K]."""

    prototypes: Tensor
    temperature: float
    bias: Tensor  # [K]

    def __call__(self, bottleneck: Tensor) -> Tensor:
        return self.logits(bottleneck).softmax(1)

    def logits(self, bottleneck: Tensor) -> Tensor:
        return torch.addmm(self.bias, bottleneck / self.temperature, self.prototypes.T)


def sinkhorn_knopp(teacher: FactoredLogits, temperature: float, stack: Stack) -> Targets:
    """`teacher` holds this rank's rows of the whole step.

    Dividing each prototype's column by its sum changes the bias, and dividing each row by its sum is the softmax.
    """
    bottleneck, prototypes = teacher
    targets = Targets(prototypes, temperature, prototypes.new_zeros(len(prototypes)))
    log_sums = torch.full_like(targets.bias, -torch.inf)  # in logarithms at first, where exp could overflow
    for rows in row_chunks(teacher):
        log_sums = log_sums.logaddexp(targets.logits(bottleneck[rows]).logsumexp(0))
    targets.bias.sub_(stack(log_sums).logsumexp(0))
    for _ in range(SINKHORN_ITERATIONS - 1):
        sums = sum((targets(bottleneck[rows]).sum(0) for rows in row_chunks(teacher)), torch.zeros_like(targets.bias))
        targets.bias.sub_(stack(sums).sum(0).log())
    return targets


def updated_center(center: Tensor, bottleneck: list[Tensor], prototypes: Tensor, stack: Stack) -> Tensor:
    """`center` after a step with these micro-batches. Each counts alike, unless it has no rows."""
    total = prototypes.new_zeros(prototypes.shape[1] + 1)  # the sum of the mean codes, then their count
    for part in filter(len, bottleneck):
        total[:-1] += part.mean(0)
        total[-1:] += 1
    total = stack(total).sum(0)
    mean_logits = prototypes @ (total[:-1] / total[-1])
    return torch.where(total[-1] > 0, mean_logits.lerp(center, CENTER_MOMENTUM), center)
