"""Summing gradients over the ranks while the backward pass goes on. DDP and FSDP2 both call this."""

import functools
from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from dinov2_win.distributed.backend.process_group import HostProcessGroup
from dinov2_win.distributed.backend.wire import Wire, sum_everywhere_, sum_own_part
from dinov2_win.distributed.context import DistContext


class GradientSums:
    """Sums of fp32 gradients, which cross the link in the step's `dtype` and are added up in fp32.

    A sum is only started. Until `wait`, nothing may touch its tensors, and `parallel/gradient_check.py` verifies that
    torch does not. If it does, `overlaps` is turned off, and each sum ends before torch gets its tensors back.
    """

    def __init__(self, dist_ctx: DistContext, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.overlaps = True
        self._dist_ctx = dist_ctx
        self._waits: deque[Callable[[], object]] = deque()

    def start(self, out: Tensor, gradients: Tensor) -> None:
        """Start summing flat `gradients` into `out`: they themselves, or room for this rank's shard of them."""
        group = self._dist_ctx.device_group
        if isinstance(group, HostProcessGroup):
            ready = torch.cuda.current_stream().record_event() if gradients.is_cuda else None
            self._waits.append(group.sum_gradients(out, gradients, Wire(self.dtype, ready)).wait)
        else:
            self._waits.append(self._queue_on_own_stream(out, gradients).wait)
        if not self.overlaps:
            self.wait()

    def wait(self, until_pending: int = 0) -> None:
        """Wait for the oldest sums, until no more than this many are left."""
        while len(self._waits) > until_pending:
            self._waits.popleft()()

    def _queue_on_own_stream(self, out: Tensor, gradients: Tensor) -> torch.cuda.Event:
        """Serve NCCL, whose calls never block the host. Its own reductions would add in half precision."""
        dist_ctx = self._dist_ctx
        all_to_all = functools.partial(dist.all_to_all_single, group=dist_ctx.device_group)
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if out is gradients:
                sum_everywhere_(all_to_all, dist_ctx.rank, dist_ctx.size, out, self.dtype)
            else:
                out.copy_(sum_own_part(all_to_all, dist_ctx.rank, gradients, [len(out)] * dist_ctx.size, self.dtype))
        for tensor in (out, gradients):
            tensor.record_stream(self._stream)
        return self._stream.record_event()

    @functools.cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._dist_ctx.device)
