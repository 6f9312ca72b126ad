"""From the teacher's logits z to its targets: softmax(z / temperature + bias).

The low temperature sharpens each target. The bias, one number for each prototype, balances how often the prototypes are
used. DINOv2 has two ways to find it: centering, and Sinkhorn-Knopp. Both treat the class tokens and the patches apart,
but in step, so that the ranks exchange the sums of both at once.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.config import Config
from dinov2_win.methods.cross_entropy import LogitsFormat
from dinov2_win.models.head import FactoredLogits
from dinov2_win.system.compilation import fusible

CENTER_MOMENTUM = 0.9
SINKHORN_ITERATIONS = 3

# A step may be divided among several devices. This starts to exchange one part's vector, and returns a function that
# waits for those of all parts, as [parts, n].
StartAllGather = Callable[[Tensor], Callable[[], Tensor]]

SINKHORN_BLOCKS = 4  # Sinkhorn-Knopp is done once the student has passed this many blocks.


class TeacherProbs(NamedTuple):
    """Target distributions [rows, K] that are computed only when they are asked for."""

    logits: FactoredLogits  # z / temperature
    bias: Tensor  # [K]
    form: LogitsFormat

    def of_rows(self, rows: slice) -> "TeacherProbs":
        """Return the targets of some rows."""
        return self._replace(logits=self.logits._replace(bottleneck=self.logits.bottleneck[rows]))

    def chunks(self) -> Iterator["TeacherProbs"]:
        """Yield them all, as many rows at a time as may be multiplied out."""
        return map(self.of_rows, self.form.row_chunks(self.logits))

    def compute(self) -> Tensor:
        """Return the distributions."""
        return F.linear(self.logits.bottleneck, self.logits.prototypes, self.bias).softmax(1)


class StepLogits:
    """The teacher's logits for all batches of a step, and the bias that their targets share."""

    prototypes: Tensor
    bias: Tensor

    def __init__(self, form: LogitsFormat, temperature: float) -> None:
        self.form = form
        self.temperature = temperature
        self.bottlenecks: list[Tensor] = []  # divided by the temperature
        self._shares: list[Tensor] = []

    def add(self, logits: FactoredLogits, shares: Tensor | None = None) -> TeacherProbs:
        """Add the logits of the next batch, and return its targets, which follow any later `set_bias`.

        `shares` weigh its rows in the step's mean, if they do not count alike.
        """
        if not self.bottlenecks:  # All batches have the same prototypes, so one copy is enough.
            self.prototypes = logits.prototypes.to(self.form.dtype)
            self.bias = self.prototypes.new_zeros(len(self.prototypes))
        self.bottlenecks.append((logits.bottleneck / self.temperature).to(self.form.dtype))
        if shares is not None:
            self._shares.append(shares)
        return self._probs_of(self.bottlenecks[-1])

    def set_bias(self, bias: Tensor) -> None:
        """Give all targets this bias. The softmax ignores its mean, and fp16 is finest around 0."""
        self.bias.copy_(bias if bias.dtype == self.form.dtype else bias - bias.mean())

    def all_probs(self) -> TeacherProbs:
        """Return the targets of all batches as one."""
        return self._probs_of(torch.cat(self.bottlenecks))

    def sum_and_count(self) -> Tensor:
        """Return the weighted sum of the bottlenecks, followed by the sum of the weights."""
        rows = torch.cat(self.bottlenecks).float() * self.temperature
        shares = torch.cat(self._shares) if self._shares else rows.new_ones(len(rows))
        return torch.cat([shares @ rows, shares.sum(0, keepdim=True)])

    def _probs_of(self, bottleneck: Tensor) -> TeacherProbs:
        return TeacherProbs(FactoredLogits(bottleneck, self.prototypes), self.bias, self.form)


def update_centers_(centers: Sequence[Tensor], logits: Sequence[StepLogits], all_gather: StartAllGather) -> None:
    """Set each center = 0.9 * center + 0.1 * (the step's mean logits) (Caron et al., 2021)."""
    wait = _exchange([own.sum_and_count() for own in logits], all_gather)
    for center, own, parts in zip(centers, logits, wait(), strict=True):
        sum_and_count = parts.sum(0)
        count = sum_and_count[-1]
        # Logits are linear in the bottleneck, so the mean logits are the logits of the mean bottleneck.
        mean_logits = (own.prototypes @ (sum_and_count[:-1] / count).to(own.form.dtype)).float()
        center.copy_(torch.where(count > 0, mean_logits.lerp(center, CENTER_MOMENTUM), center))


def sinkhorn_knopp(logits: Sequence[StepLogits], all_gather: StartAllGather) -> Iterator[None]:
    """Set biases with which, over the whole step, all prototypes have about the same weight (Caron et al., 2020).

    Starting from Q = exp(z / temperature), each iteration divides every column by its sum, and then every row by its
    sum. The first subtracts the logarithm of the column sums from the bias. The second is the softmax.

    This yields whenever sums are on their way between the ranks, so that the caller can do other work meanwhile.
    """
    all_probs = [own.all_probs() for own in logits]

    # No row is normalized yet, so exp could overflow. The first column sums are therefore taken in logarithms.
    wait = _exchange([_log_column_sums(probs) for probs in all_probs], all_gather)
    yield
    biases = [-parts.logsumexp(0) for parts in wait()]
    _set_biases(logits, biases)

    for _ in range(SINKHORN_ITERATIONS - 1):
        wait = _exchange([_column_sums(probs) for probs in all_probs], all_gather)
        yield
        biases = [bias - parts.sum(0).log() for bias, parts in zip(biases, wait(), strict=True)]
        _set_biases(logits, biases)


def _set_biases(logits: Sequence[StepLogits], biases: Sequence[Tensor]) -> None:
    for own, bias in zip(logits, biases, strict=True):
        own.set_bias(bias)


def _log_column_sums(probs: TeacherProbs) -> Tensor:
    """Return log sum_i exp(z_ik / temperature) for each prototype k."""
    log_sums = torch.full_like(probs.bias, -torch.inf, dtype=torch.float32)
    for chunk in probs.chunks():
        log_sums = log_sums.logaddexp(_log_sums_of_chunk(chunk.logits))
    return log_sums


@fusible
def _log_sums_of_chunk(logits: FactoredLogits) -> Tensor:
    # With a row for each prototype, the reduction has K independent parts, which fill a card.
    z = F.linear(logits.prototypes, logits.bottleneck)  # [K, rows]
    # In every column, log_softmax(z) = z - logsumexp(z). That is one kernel, where `logsumexp` has four.
    return z[:, 0].float() - z.log_softmax(1)[:, 0]


def _column_sums(probs: TeacherProbs) -> Tensor:
    """Return the sum of each prototype's probabilities.

    The bias has just made each column's sum 1, so each column has a probability of 1 / K or more. Even fp16 holds that.
    """
    sums = torch.zeros_like(probs.bias, dtype=torch.float32)
    for chunk in probs.chunks():
        sums += _sums_of_chunk(chunk)
    return sums


@fusible
def _sums_of_chunk(probs: TeacherProbs) -> Tensor:
    return probs.compute().sum(0, dtype=torch.float32)


def _exchange(vectors: list[Tensor], all_gather: StartAllGather) -> Callable[[], Sequence[Tensor]]:
    """Start one exchange of all `vectors`. Return a function that waits for [parts, n] of each."""
    wait = all_gather(torch.cat(vectors))
    return lambda: wait().split([len(vector) for vector in vectors], dim=1)


class PrototypeBalancer:
    """Sets the bias of each step's targets, by centering or by Sinkhorn-Knopp. Both see the whole step.

    Unless the targets use all prototypes, both networks could agree on just one.
    """

    def __init__(self, config: Config, device: torch.device, all_gather: StartAllGather) -> None:
        self._uses_centers = config.train.centering == "centering"
        self._all_gather = all_gather
        self._iterations: Iterator[None] = iter(())

        # Running means of the teacher's logits, for the class tokens and for the patches.
        heads = (config.dino, config.patch_head)
        self.centers = [torch.zeros(head.head_n_prototypes, device=device) for head in heads]

    def overlap_with(self, blocks: nn.Sequential) -> None:
        """Let Sinkhorn-Knopp go on after every other block, so that the GPU has work during its exchanges."""
        for block in blocks[1:SINKHORN_BLOCKS:2]:
            block.register_forward_hook(lambda *_: next(self._iterations, None))

    def start(self, logits: list[StepLogits]) -> None:
        """Begin on a step's logits: those of the class tokens, and those of the patches if there are any."""
        if self._uses_centers:
            for own, center in zip(logits, self.centers):
                own.set_bias(-center / own.temperature)  # which gives softmax((z - center) / temperature)
        else:
            self._iterations = sinkhorn_knopp(logits, self._all_gather)
            next(self._iterations)

    def finish(self) -> None:
        """Make the biases final."""
        for _ in self._iterations:
            pass

    def after_step(self, logits: list[StepLogits]) -> None:
        """Move the centers toward the step's mean logits."""
        if self._uses_centers:
            update_centers_(self.centers[: len(logits)], logits, self._all_gather)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the live centers. Stored checkpoints have these names, in this spelling."""
        return dict(zip(("centre.classes", "centre.patches"), self.centers, strict=True))
