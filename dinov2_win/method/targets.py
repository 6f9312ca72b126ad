"""From the teacher's logits z to its targets: softmax(z / temperature + bias).

The low temperature sharpens each target. The bias, one number for each prototype, balances how often the prototypes are
used. DINOv2 has two ways to find it: centering, and Sinkhorn-Knopp.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dinov2_win.method.cross_entropy import row_chunks
from dinov2_win.model.head import FactoredLogits

CENTER_MOMENTUM = 0.9
SINKHORN_ITERATIONS = 3

# A step may be divided among several devices. This takes one part's tensor, and returns all parts' as [parts, ...].
AllGather = Callable[[Tensor], Tensor]


class StepLogits:
    """The teacher's logits for several micro-batches. They share their prototypes, so only one copy is kept."""

    prototypes: Tensor

    def __init__(self) -> None:
        self.bottlenecks: list[Tensor] = []

    def append(self, logits: FactoredLogits) -> None:
        """Add the logits of the next micro-batch."""
        self.bottlenecks.append(logits.bottleneck)
        self.prototypes = logits.prototypes


@dataclass
class TeacherProbs:
    """Target distributions [rows, K] that are computed only when they are asked for."""

    logits: FactoredLogits
    temperature: float
    bias: Tensor  # [K]

    def compute(self, rows: slice = slice(None)) -> Tensor:
        """Return the distributions of `rows`."""
        return self.biased_logits(rows).softmax(1)

    def biased_logits(self, rows: slice) -> Tensor:
        """Return z / temperature + bias for `rows`."""
        bottleneck, prototypes = self.logits
        return torch.addmm(self.bias, bottleneck[rows] / self.temperature, prototypes.T)


def centered(logits: StepLogits, center: Tensor, temperature: float) -> list[TeacherProbs]:
    """Return softmax((z - center) / temperature) for each micro-batch (Caron et al., 2021)."""
    return _with_bias(logits, temperature, bias=-center / temperature)


def update_center_(center: Tensor, micro_batches: Sequence[TeacherProbs], all_gather: AllGather) -> None:
    """Set center = 0.9 * center + 0.1 * (the step's mean logits). Each micro-batch that has rows counts alike."""
    prototypes = micro_batches[0].logits.prototypes
    # Logits are linear in the bottleneck, so the mean logits are the logits of the mean bottleneck.
    sum_and_count = prototypes.new_zeros(prototypes.shape[1] + 1)  # in one tensor, to exchange it once
    for probs in micro_batches:
        if len(probs.logits.bottleneck):
            sum_and_count[:-1] += probs.logits.bottleneck.mean(0)
            sum_and_count[-1:] += 1
    sum_and_count = all_gather(sum_and_count).sum(0)
    count = sum_and_count[-1]
    mean_logits = prototypes @ (sum_and_count[:-1] / count)
    center.copy_(torch.where(count > 0, mean_logits.lerp(center, CENTER_MOMENTUM), center))


def sinkhorn_knopp(logits: StepLogits, temperature: float, all_gather: AllGather) -> list[TeacherProbs]:
    """Return targets in which, over the whole step, all prototypes have about the same weight (Caron et al., 2020).

    Starting from Q = exp(z / temperature), each iteration divides every column by its sum, and then every row by its
    sum. The first subtracts the logarithm of the column sums from the bias. The second is the softmax.
    """
    all_rows = FactoredLogits(torch.cat(logits.bottlenecks), logits.prototypes)
    bias = logits.prototypes.new_zeros(len(logits.prototypes))
    probs = TeacherProbs(all_rows, temperature, bias)

    # No row is normalized yet, so exp could overflow. The first column sums are therefore taken in logarithms.
    log_column_sums = torch.full_like(bias, -torch.inf)
    for rows in row_chunks(all_rows):
        log_column_sums = log_column_sums.logaddexp(probs.biased_logits(rows).logsumexp(0))
    bias -= all_gather(log_column_sums).logsumexp(0)

    for _ in range(SINKHORN_ITERATIONS - 1):
        column_sums = torch.zeros_like(bias)
        for rows in row_chunks(all_rows):
            column_sums += probs.compute(rows).sum(0)
        bias -= all_gather(column_sums).sum(0).log()
    return _with_bias(logits, temperature, bias)


def _with_bias(logits: StepLogits, temperature: float, bias: Tensor) -> list[TeacherProbs]:
    return [
        TeacherProbs(FactoredLogits(bottleneck, logits.prototypes), temperature, bias)
        for bottleneck in logits.bottlenecks
    ]
