"""The cross-entropy of DINO and iBOT, and the KoLeo regulariser, in fp32."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.model.head import FactoredLogits

STUDENT_TEMPERATURE = 0.1
CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 26}  # how many exist at once


def row_chunks(projection: FactoredLogits) -> Iterator[slice]:
    bottleneck, prototypes = projection
    step = max(1, CHUNK_LOGITS[bottleneck.device.type] // len(prototypes))
    return (slice(start, start + step) for start in range(0, len(bottleneck), step))


def cross_entropy(
    student: FactoredLogits, targets: Callable[[slice], Tensor], weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The weighted sum over rows, and its terms, which carry no gradient. `targets` gives distributions [rows, K]."""
    return _CrossEntropy.apply(*student, targets, weights)


class _CrossEntropy(torch.autograd.Function):
    """Takes the gradient during the forward pass, a few rows at a time, so that no logits are kept."""

    @staticmethod
    def forward(
        ctx: Any, bottleneck: Tensor, prototypes: Tensor, targets: Callable[[slice], Tensor], weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        sharpened, factors = bottleneck / STUDENT_TEMPERATURE, weights[:, None] / STUDENT_TEMPERATURE
        terms, code_grads, prototype_grads = map(torch.zeros_like, (weights, bottleneck, prototypes))
        for rows in row_chunks(FactoredLogits(bottleneck, prototypes)):
            wanted = targets(rows)
            predicted = F.linear(sharpened[rows], prototypes).log_softmax(1)
            terms[rows] = -weights[rows] * torch.linalg.vecdot(wanted, predicted)
            error = predicted.exp_().sub_(wanted)
            code_grads[rows] = error @ prototypes * factors[rows]
            prototype_grads.addmm_(error.T, bottleneck[rows] * factors[rows])
            del wanted, predicted, error  # before the next rows' take their place
        ctx.save_for_backward(code_grads, prototype_grads)
        ctx.mark_non_differentiable(terms)
        return terms.sum(), terms

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None, None]:
        code_grads, prototype_grads = ctx.saved_tensors
        return code_grads * grad, prototype_grads.mul_(grad), None, None


def koleo(features: Tensor) -> Tensor:
    """Minus the mean log distance from each of `features` [B, D] to its nearest neighbour, on the unit sphere."""
    if len(features) < 2:
        return features.new_zeros((), dtype=torch.float32)
    unit = F.normalize(features.float(), dim=1, eps=1e-8)
    with torch.no_grad():
        nearest = (unit @ unit.T).fill_diagonal_(-2).argmax(1)
    gaps = unit - unit.index_select(0, nearest)
    # Exact duplicates have no direction to part in. Their gradient would be about 1e7, which overflows fp16.
    gaps = torch.where(gaps.any(1, keepdim=True), gaps, 0)
    return -((gaps + 1e-8).norm(dim=1) + 1e-8).log().mean()
