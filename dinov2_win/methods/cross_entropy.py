"""A cross-entropy over very many prototypes that never holds more than a few rows of logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.models.head import FactoredLogits
from dinov2_win.system.torch_private import log_softmax_backward

CHUNK_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}  # of the logits that exist at once, by device type
_SMALL_CHUNK_BYTES = 48 << 20


class LogitsFormat(NamedTuple):
    """How logits are multiplied out. Every sum over them is taken in fp32."""

    dtype: torch.dtype
    chunk_bytes: int

    @classmethod
    def choose(cls, device_type: str, compute_dtype: torch.dtype, memory_is_short: bool = False) -> "LogitsFormat":
        """In half precision on a GPU they are fp16, as in the original: they need its precision, and not bf16's range.

        Each chunk reads all prototypes again, so chunks are large unless memory is short.
        """
        dtype = torch.float16 if device_type == "cuda" and compute_dtype != torch.float32 else torch.float32
        usual_bytes = CHUNK_BYTES.get(device_type, CHUNK_BYTES["cpu"])
        return cls(dtype, min(usual_bytes, _SMALL_CHUNK_BYTES) if memory_is_short else usual_bytes)

    def row_chunks(self, logits: FactoredLogits) -> list[slice]:
        """Cut the rows of `logits` into chunks."""
        bottleneck, prototypes = logits
        rows = max(1, self.chunk_bytes // (len(prototypes) * self.dtype.itemsize))
        return [slice(start, start + rows) for start in range(0, len(bottleneck), rows)]


def chunked_cross_entropy(
    logits: FactoredLogits,
    target_probs: Callable[[slice], Tensor],
    weights: Tensor,
    temperature: float,
    form: LogitsFormat,
) -> tuple[Tensor, Tensor]:
    """Return the sum over rows of weight * H(target, softmax(logits / temperature)), and its terms without gradient.

    `target_probs` gives the distributions [rows, K] of the rows that it is asked for, as a new tensor in that `form`.
    """
    return _ChunkedCrossEntropy.apply(logits.bottleneck, logits.prototypes, target_probs, weights, temperature, form)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes the gradient during the forward pass, chunk by chunk, so that no logits need be kept for backward.

    With z = x P^T / T, the gradient of H by z is -(target - softmax(z)). The gradients by x and P follow from that.
    """

    @staticmethod
    def forward(
        ctx: Any,
        bottleneck: Tensor,
        prototypes: Tensor,
        target_probs: Callable[[slice], Tensor],
        weights: Tensor,
        temperature: float,
        form: LogitsFormat,
    ) -> tuple[Tensor, Tensor]:
        dtype = form.dtype
        sharpened = bottleneck / temperature
        factors = FactoredLogits(sharpened.to(dtype), prototypes.to(dtype))
        # The weights of many rows are too small for fp16. Their mean is left out here, and put back in backward.
        mean_weight = weights.sum() / max(len(weights), 1)
        weighted = (sharpened * (weights / mean_weight)[:, None]).to(dtype)

        log_likelihoods = torch.empty_like(weights)
        grad_bottleneck = torch.zeros_like(bottleneck)
        grad_prototypes = torch.zeros_like(prototypes)
        for rows in form.row_chunks(factors):
            targets = target_probs(rows)
            log_probs = F.linear(factors.bottleneck[rows], factors.prototypes).log_softmax(1)
            residuals = log_softmax_backward(targets, log_probs, 1, dtype)  # target - softmax(z), in one kernel
            torch.sum(targets.mul_(log_probs), 1, dtype=weights.dtype, out=log_likelihoods[rows])
            _add_product_(grad_bottleneck[rows], residuals, factors.prototypes)
            _add_product_(grad_prototypes, residuals.T, weighted[rows])
            del targets, log_probs, residuals  # or the next chunk would be allocated beside this one

        grad_bottleneck *= weights[:, None] / -temperature
        terms = -weights * log_likelihoods
        ctx.save_for_backward(grad_bottleneck, grad_prototypes, -mean_weight)
        ctx.mark_non_differentiable(terms)
        return terms.sum(), terms

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, _grad_terms: Tensor) -> tuple[Tensor | None, ...]:
        grad_bottleneck, grad_prototypes, factor_left_out = ctx.saved_tensors
        # The large gradient is scaled in place, so backward can run only once.
        return grad_bottleneck * grad_total, grad_prototypes.mul_(factor_left_out * grad_total), None, None, None, None


def _add_product_(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add a @ b to `total`, without rounding the product to the dtype of its factors."""
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    else:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
