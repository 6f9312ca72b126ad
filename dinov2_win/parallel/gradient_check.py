"""Verifying, in the first steps of each start, that every rank ends up with the right sum of the gradients.

DDP and FSDP2 get their tensors back while the sums are still under way. That is right only as long as they leave those
tensors alone, which torch does not promise, and a wrong sum would only show as a worse model.
"""

import functools
import logging

import torch
from torch import Tensor, nn

from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.dtensors import is_sharded, shard_like, to_local
from dinov2_win.distributed.gradient_sums import GradientSums
from dinov2_win.errors import RunError
from dinov2_win.methods.network import Network

log = logging.getLogger(__name__)

CHECKED_STEPS = 3  # DDP fills its buckets in another way in each of the first three.
_TOLERANCE = 0.05  # of the summands' sizes: far above the rounding of half precision, and far below a lost summand


class GradientCheck:
    """Notes one value of each row of each gradient as autograd makes it, and sums those by a plain collective."""

    def __init__(self, dist_ctx: DistContext, student: Network, sums: GradientSums) -> None:
        self._dist_ctx = dist_ctx
        self._weights = student.trained_params
        self._sums = sums
        self._steps_left = CHECKED_STEPS if dist_ctx.size > 1 else 0
        self._samples: dict[str, list[Tensor]] = {}  # by weight, from each of the step's passes
        self._hooks: dict[str, torch.utils.hooks.RemovableHandle] = {}
        if self._steps_left:
            # FSDP computes with gathered copies of the weights, which a module has only while it runs.
            network = student.module
            units = {network, *network.backbone.blocks, *network.heads}
            for name, module in network.named_modules():
                if module in units:
                    watch = functools.partial(self._watch_weights, name)
                    self._hooks[f"module {name}"] = module.register_forward_pre_hook(watch)

    def sums_are_right(self) -> bool:
        """Compare a step's finished sums. If they are wrong, make the next ones safer. All ranks must call this."""
        if not self._steps_left:
            return True
        if not any(self._dist_ctx.all_gather_object(self._any_is_wrong())):
            return True
        if not self._sums.overlaps:
            raise RunError(
                "The ranks do not arrive at the sum of their gradients, so training would go wrong. Use one card "
                "(--nproc 1), and report this with the output of `dinov2-win doctor`."
            )
        log.warning(
            "The ranks did not arrive at the sum of their gradients: torch %s may use them before the exchange has "
            "ended. From here on each exchange is waited for, which is slower. The step is repeated.",
            torch.__version__,
        )
        self._sums.overlaps = False
        return False

    def count_step(self) -> None:
        """Note that a step was applied. One with gradients that are not finite proves nothing."""
        if not self._steps_left:
            return
        self._steps_left -= 1
        if not self._steps_left:
            log.info("Checked over %d steps: every rank has the right sum of the gradients.", CHECKED_STEPS)
            for hook in self._hooks.values():
                hook.remove()

    def _watch_weights(self, prefix: str, module: nn.Module, _inputs: object) -> None:
        for name, weight in module.named_parameters(prefix):
            if name in self._weights and name not in self._hooks and not is_sharded(weight):
                # The collector cannot see a cycle through a tensor's hook, so the hook must not lead to the weights.
                self._hooks[name] = weight.register_hook(functools.partial(_note, self._samples, name))

    @torch.no_grad()
    def _any_is_wrong(self) -> bool:
        by_pass = [torch.cat(samples) for samples in zip(*(self._samples.pop(name) for name in self._weights))]
        summands = torch.stack(by_pass)  # [passes, rows of all weights]
        totals = self._dist_ctx.all_reduce(torch.stack([summands.sum(0), summands.abs().sum(0)], dim=1))

        weights = list(self._weights.values())
        by_weight = totals.split([len(weight) for weight in weights])
        expected, size = torch.cat([shard_like(rows, weight) for rows, weight in zip(by_weight, weights)]).unbind(1)
        actual = torch.cat([_sample(to_local(weight.grad)) for weight in weights if weight.grad is not None])

        limits = torch.finfo(self._sums.dtype)
        is_close = (actual - expected).abs() <= _TOLERANCE * size + limits.smallest_normal
        is_in_range = size < limits.max / 2  # What overflows is the loss scaler's business.
        return bool((is_in_range & ~is_close).any())


def _note(samples: dict[str, list[Tensor]], name: str, grad: Tensor) -> None:
    samples.setdefault(name, []).append(_sample(grad).to(torch.float32, copy=True))


def _sample(grad: Tensor) -> Tensor:
    """Return the first value of each row. Ranks divide a weight by its rows, and rows reach into every piece sent."""
    return grad.flatten(1)[:, 0] if grad.ndim > 1 else grad
