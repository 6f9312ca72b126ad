"""The strategies in which a rank holds whole networks: alone, or beside others under DDP."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.dtensors import is_sharded
from dinov2_win.distributed.gradient_sums import GradientSums
from dinov2_win.kernels.casting import WeightCaster
from dinov2_win.methods.base import Method
from dinov2_win.methods.network import Network
from dinov2_win.system.torch_private import foreach_zero_

_BUCKET_MIB = (4, 128)  # the smallest and the largest
_FEWEST_BUCKETS = 10


class SingleRank:
    """The networks on one device, with fp32 weights. The strategies for several ranks override what they need to."""

    def __init__(
        self, method: Method, dist_ctx: DistContext, casters: Mapping[Network, WeightCaster], dtype: torch.dtype
    ) -> None:
        self.sums = GradientSums(dist_ctx, dtype)
        self._student = method.student
        self._target_makers = target_makers(method)
        self._casters = casters
        method.materialize(dist_ctx.device)

    @contextlib.contextmanager
    def computing_targets(self) -> Iterator[None]:
        """Surround the forward passes at the start of a step, which have no backward pass."""
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for network in self._target_makers:
                stack.enter_context(self._casters[network].reusing_copies())
            yield

    def accumulating(self, passes: int) -> contextlib.AbstractContextManager[None]:
        """Surround all of a step's forward and backward passes."""
        return self._casters[self._student].reusing_copies()

    def one_pass(self, sync_grads: bool) -> contextlib.AbstractContextManager[None]:
        """Surround one forward and backward pass. With `sync_grads`, it starts summing gradients over the ranks."""
        return contextlib.nullcontext()

    def wait_for_grads(self) -> None:
        """Finish that sum. Until then, the gradients must not be touched."""
        self.sums.wait()

    def zero_grad(self) -> None:
        """Clear the gradients after a step."""
        for weight in self._student.trained_params.values():
            weight.grad = None


class DDP(SingleRank):
    """Gradients of the weights that every rank holds whole are summed, bucket by bucket, in the last backward pass."""

    def __init__(
        self, method: Method, dist_ctx: DistContext, casters: Mapping[Network, WeightCaster], dtype: torch.dtype
    ) -> None:
        super().__init__(method, dist_ctx, casters, dtype)
        self._weights = [weight for weight in self._student.trained_params.values() if not is_sharded(weight)]
        # DDP turns gradients that exist into views of its buckets at once. Any others become views only in the first
        # backward pass that it synchronizes, so the first step would accumulate into a second copy.
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight)
        self._ddp = nn.parallel.DistributedDataParallel(
            _WholeWeights(self._student.module, self._weights),
            process_group=dist_ctx.device_group,
            gradient_as_bucket_view=True,
            init_sync=False,
            bucket_cap_mb_list=bucket_sizes_mib([weight.nbytes for weight in reversed(self._weights)]),
        )
        self._steps_begun = 0
        self._ddp.register_comm_hook(self.sums, _start_sum)
        self._student.forward = self._ddp

    @contextlib.contextmanager
    def accumulating(self, passes: int) -> Iterator[None]:
        lent = self._casters[self._student].grad_buffers
        # DDP replaces its buckets during the second step, and lending would keep the old ones alive beside the new.
        self._steps_begun += 1
        if passes > 1 or self._steps_begun <= 2:
            foreach_zero_([weight.grad for weight in self._weights if weight.grad is not None])
        else:  # Nothing need be added up, so the gradients can be written straight into the buckets.
            for weight in self._weights:
                if weight.grad is not None:
                    lent[id(weight)] = weight.grad.detach()
                weight.grad = None
        with super().accumulating(passes):
            yield
        lent.clear()

    def one_pass(self, sync_grads: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if sync_grads else self._ddp.no_sync()

    def zero_grad(self) -> None:
        """Leave that to `accumulating`. The gradients are DDP's buckets, so new ones would take the memory twice."""


class _WholeWeights(nn.Module):
    """Runs `network`, but shows DDP only these of its `weights`. FSDP may look after the others."""

    def __init__(self, network: nn.Module, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        self._run = network.__call__

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)


def target_makers(method: Method) -> list[Network]:
    """Return the networks that a step runs before the student, in their order."""
    return list(dict.fromkeys(own.network for own in method.passes() if own.network is not method.student))


def bucket_sizes_mib(grad_bytes: Sequence[int]) -> list[int]:
    """Return the sizes at which DDP's buckets are full, for gradients that backward makes in this order.

    Each bucket costs the link a pause. But the link idles until the first is full, so none takes over a tenth of all.
    And nothing hides the exchange of the last, so none takes over half of what is left.
    """
    smallest, largest = _BUCKET_MIB
    sizes = []
    left = sum(grad_bytes)
    tenth = left // _FEWEST_BUCKETS
    room = 0
    for size in grad_bytes:
        if room <= 0:
            sizes.append(min(max(min(tenth, left // 2) >> 20, smallest), largest))
            room = sizes[-1] << 20
        room -= size
        left -= size
    return sizes


def _start_sum(sums: GradientSums, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Start summing a bucket in place, and tell DDP that it need not wait.

    With host signals, that wait would block the host until the GPU has ended the backward pass. This way the host can
    prepare the next step meanwhile. DDP has nothing else to do with the result, since the gradients are views of it.
    """
    gradients = bucket.buffer()
    sums.start(gradients, gradients)
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(gradients)
    return done
