"""From the teacher's logits z to its targets: softmax(z / temperature + bias).

The low temperature sharpens each target. The bias, one number for each prototype, balances how often the prototypes are
used. DINOv2 has two ways to find it: centering, and Sinkhorn-Knopp. Both treat the class tokens and the patches apart,
but in step, so that the ranks exchange the sums of both at once.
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


@dataclass
class TeacherProbs:
    """Target distributions [rows, K] that are computed only when they are asked for."""

    logits: FactoredLogits
    temperature: float
    bias: Tensor  # [K]

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the distributions."""
        return self.logits.prototypes.dtype

    def compute(self, rows: slice = slice(None)) -> Tensor:
        """Return the distributions of `rows`."""
        return self.biased_logits(rows).softmax(1)

    def biased_logits(self, rows: slice) -> Tensor:
        """Return z / temperature + bias for `rows`."""
        bottleneck, prototypes = self.logits
        return torch.addmm(self.bias, bottleneck[rows], prototypes.T, alpha=1 / self.temperature)


class StepLogits:
    """The teacher's logits for all batches of a step, in `dtype`. They share their prototypes, so one copy is kept."""

    prototypes: Tensor

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.bottlenecks: list[Tensor] = []
        self._shares: list[Tensor] = []

    def append(self, logits: FactoredLogits, shares: Tensor | None = None) -> None:
        """Add the logits of the next batch. `shares` weigh its rows in the step's mean, if they do not count alike."""
        if not self.bottlenecks:
            self.prototypes = logits.prototypes.to(self.dtype)
        self.bottlenecks.append(logits.bottleneck.to(self.dtype))
        if shares is not None:
            self._shares.append(shares)

    def all_rows(self) -> FactoredLogits:
        """Return the logits of all batches as one."""
        return FactoredLogits(torch.cat(self.bottlenecks), self.prototypes)

    def sum_and_count(self) -> Tensor:
        """Return the weighted sum of the bottlenecks, followed by the sum of the weights."""
        rows = torch.cat(self.bottlenecks).float()
        shares = torch.cat(self._shares) if self._shares else rows.new_ones(len(rows))
        return torch.cat([shares @ rows, shares.sum(0, keepdim=True)])

    def to_probs(self, temperature: float, bias: Tensor) -> list[TeacherProbs]:
        """Return the targets of each batch."""
        bias = _rounded(bias, self.dtype)
        return [TeacherProbs(FactoredLogits(rows, self.prototypes), temperature, bias) for rows in self.bottlenecks]


def update_centers_(centers: Sequence[Tensor], logits: Sequence[StepLogits], all_gather: AllGather) -> None:
    """Set each center = 0.9 * center + 0.1 * (the step's mean logits) (Caron et al., 2021)."""
    gathered = _all_gather_each([own.sum_and_count() for own in logits], all_gather)
    for center, own, parts in zip(centers, logits, gathered, strict=True):
        sum_and_count = parts.sum(0)
        count = sum_and_count[-1]
        # Logits are linear in the bottleneck, so the mean logits are the logits of the mean bottleneck.
        mean_logits = (own.prototypes @ (sum_and_count[:-1] / count).to(own.dtype)).float()
        center.copy_(torch.where(count > 0, mean_logits.lerp(center, CENTER_MOMENTUM), center))


def sinkhorn_knopp(logits: Sequence[StepLogits], temperature: float, all_gather: AllGather) -> list[Tensor]:
    """Return biases with which, over the whole step, all prototypes have about the same weight (Caron et al., 2020).

    Starting from Q = exp(z / temperature), each iteration divides every column by its sum, and then every row by its
    sum. The first subtracts the logarithm of the column sums from the bias. The second is the softmax.
    """
    all_rows = [own.all_rows() for own in logits]

    # No row is normalized yet, so exp could overflow. The first column sums are therefore taken in logarithms.
    log_sums = [_log_column_sums(rows, temperature) for rows in all_rows]
    biases = [-parts.logsumexp(0) for parts in _all_gather_each(log_sums, all_gather)]

    for _ in range(SINKHORN_ITERATIONS - 1):
        sums = [_column_sums(rows, temperature, bias) for rows, bias in zip(all_rows, biases, strict=True)]
        for bias, parts in zip(biases, _all_gather_each(sums, all_gather), strict=True):
            bias -= parts.sum(0).log()
    return biases


def _log_column_sums(logits: FactoredLogits, temperature: float) -> Tensor:
    """Return log sum_i exp(z_ik / temperature) for each prototype k."""
    unbiased = TeacherProbs(logits, temperature, logits.prototypes.new_zeros(len(logits.prototypes)))
    log_sums = torch.full_like(unbiased.bias, -torch.inf, dtype=torch.float32)
    for rows in row_chunks(logits):
        z = unbiased.biased_logits(rows)
        # In every row, log_softmax(z) = z - logsumexp(z). That is one kernel, where `logsumexp` has four.
        log_sums = log_sums.logaddexp(z[0].float() - z.log_softmax(0)[0])
    return log_sums


def _column_sums(logits: FactoredLogits, temperature: float, bias: Tensor) -> Tensor:
    """Return sum_i softmax(z_i / temperature + bias)_k for each prototype k.

    The bias has just made each column's sum 1, so each column has a probability of 1 / K or more. Even fp16 holds that.
    """
    probs = TeacherProbs(logits, temperature, _rounded(bias, logits.prototypes.dtype))
    sums = torch.zeros_like(bias)
    for rows in row_chunks(logits):
        sums += probs.compute(rows).sum(0, dtype=torch.float32)
    return sums


def _rounded(bias: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `bias` in `dtype`. The softmax ignores its mean, and fp16 is finest around 0."""
    return bias if bias.dtype == dtype else (bias - bias.mean()).to(dtype)


def _all_gather_each(vectors: Sequence[Tensor], all_gather: AllGather) -> Sequence[Tensor]:
    """Return [parts, n] for each of `vectors` [n], from one exchange."""
    return all_gather(torch.cat(list(vectors))).split([len(vector) for vector in vectors], dim=1)
