"""A cross-entropy over very many prototypes that never holds more than a few rows of logits."""

from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dinov2_win.kernels.products import row_dots
from dinov2_win.models.head import FactoredLogits
from dinov2_win.system.compilation import fusible
from dinov2_win.system.torch_private import log_softmax_backward

CHUNK_BYTES = {"cpu": 16 << 20, "cuda": 128 << 20}  # of the logits that exist at once, by device type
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


class TargetProbs(Protocol):
    """Distributions [rows, K] that are computed only when they are asked for. A compiler needs a named tuple."""

    def of_rows(self, rows: slice) -> "TargetProbs":
        """Return some of them."""

    def compute(self) -> Tensor:
        """Return them as a new tensor, in the format of the logits."""


def chunked_cross_entropy(
    logits: FactoredLogits,
    target_probs: TargetProbs,
    weights: Tensor,
    temperature: float,
    form: LogitsFormat,
) -> tuple[Tensor, Tensor]:
    """Return the sum over rows of weight * H(target, softmax(logits / temperature)), and its terms without gradient."""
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
        target_probs: TargetProbs,
        weights: Tensor,
        temperature: float,
        form: LogitsFormat,
    ) -> tuple[Tensor, Tensor]:
        dtype = form.dtype
        sharpened = bottleneck / temperature
        factors = FactoredLogits(sharpened.to(dtype), prototypes.detach().to(dtype))
        # The weights of many rows are too small for fp16. Their mean is left out here, and put back in backward.
        mean_weight = weights.sum() / max(len(weights), 1)
        weighted = (sharpened * (weights / mean_weight)[:, None]).to(dtype)

        log_likelihoods = torch.empty_like(weights)
        grad_bottleneck = torch.empty_like(bottleneck)
        grad_prototypes = (bottleneck.new_empty if len(bottleneck) else bottleneck.new_zeros)(prototypes.shape)
        for rows in form.row_chunks(factors):
            chunk = factors._replace(bottleneck=factors.bottleneck[rows])
            residuals, log_likelihoods[rows] = _residuals_and_log_likelihoods(chunk, target_probs.of_rows(rows))
            _multiply_into(grad_bottleneck[rows], residuals, factors.prototypes, adds=False)
            _multiply_into(grad_prototypes, residuals.T, weighted[rows], adds=rows.start > 0)
            del residuals  # or the next chunk would be allocated beside this one

        grad_bottleneck *= weights[:, None] / -temperature
        terms = -weights * log_likelihoods
        ctx.save_for_backward(grad_bottleneck, grad_prototypes, -mean_weight)
        ctx.mark_non_differentiable(terms)
        ctx.prototypes_dtype = prototypes.dtype
        return terms.sum(), terms

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, _grad_terms: Tensor) -> tuple[Tensor | None, ...]:
        grad_bottleneck, grad_prototypes, factor_left_out = ctx.saved_tensors
        # The large gradient is scaled in place if it can be, so backward can run only once.
        is_cast = ctx.prototypes_dtype != grad_prototypes.dtype
        scaled = torch.empty_like(grad_prototypes, dtype=ctx.prototypes_dtype) if is_cast else grad_prototypes
        torch.mul(grad_prototypes, factor_left_out * grad_total, out=scaled)
        return grad_bottleneck * grad_total, scaled, None, None, None, None


@fusible
def _residuals_and_log_likelihoods(logits: FactoredLogits, target_probs: TargetProbs) -> tuple[Tensor, Tensor]:
    """Return target - softmax(z), and for each row the sum of target * log softmax(z)."""
    targets = target_probs.compute()
    log_probs = F.linear(logits.bottleneck, logits.prototypes).log_softmax(1)
    log_likelihoods = row_dots(targets, log_probs)
    return log_softmax_backward(targets, log_probs, 1, log_probs.dtype), log_likelihoods  # the first, in one kernel


def _multiply_into(total: Tensor, a: Tensor, b: Tensor, adds: bool) -> None:
    """Add a @ b to `total`, or write it there, without rounding the product to the dtype of its factors."""
    finer: dict[str, Any] = {} if a.dtype == total.dtype else {"out_dtype": total.dtype}
    torch.addmm(total, a, b, **finer, beta=int(adds), out=total)
