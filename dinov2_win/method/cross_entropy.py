"""A cross-entropy over very many prototypes that never holds more than a few rows of logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.model.head import FactoredLogits

CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 26}  # how many logits exist at once, by device type


def row_chunks(logits: FactoredLogits) -> list[slice]:
    """Cut the rows of `logits` into chunks that are small enough to multiply out."""
    bottleneck, prototypes = logits
    rows = max(1, CHUNK_LOGITS[bottleneck.device.type] // len(prototypes))
    return [slice(start, start + rows) for start in range(0, len(bottleneck), rows)]


def chunked_cross_entropy(
    logits: FactoredLogits, target_probs: Callable[[slice], Tensor], weights: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Return the sum over rows of weight * H(target, softmax(logits / temperature)), and its terms without gradient.

    `target_probs` gives the target distributions [rows, K] of the rows that it is asked for.
    """
    return _ChunkedCrossEntropy.apply(logits.bottleneck, logits.prototypes, target_probs, weights, temperature)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes the gradient during the forward pass, chunk by chunk, so that no logits need be kept for backward.

    With z = x P^T / T, the gradient of H by z is softmax(z) - target. The gradients by x and P follow from that.
    """

    @staticmethod
    def forward(
        ctx: Any,
        bottleneck: Tensor,
        prototypes: Tensor,
        target_probs: Callable[[slice], Tensor],
        weights: Tensor,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        sharpened = bottleneck / temperature
        row_factors = weights[:, None] / temperature
        terms = torch.zeros_like(weights)
        grad_bottleneck = torch.zeros_like(bottleneck)
        grad_prototypes = torch.zeros_like(prototypes)

        for rows in row_chunks(FactoredLogits(bottleneck, prototypes)):
            targets = target_probs(rows)
            log_probs = F.linear(sharpened[rows], prototypes).log_softmax(1)
            terms[rows] = -weights[rows] * torch.linalg.vecdot(targets, log_probs)
            grad_logits = log_probs.exp_().sub_(targets)
            grad_bottleneck[rows] = grad_logits @ prototypes * row_factors[rows]
            grad_prototypes.addmm_(grad_logits.T, bottleneck[rows] * row_factors[rows])
            del targets, log_probs, grad_logits  # or the next chunk would be allocated beside this one

        ctx.save_for_backward(grad_bottleneck, grad_prototypes)
        ctx.mark_non_differentiable(terms)
        return terms.sum(), terms

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, _grad_terms: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        grad_bottleneck, grad_prototypes = ctx.saved_tensors
        # The large gradient is scaled in place, so backward can run only once.
        return grad_bottleneck * grad_total, grad_prototypes.mul_(grad_total), None, None, None
