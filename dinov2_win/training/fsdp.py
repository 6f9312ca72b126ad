"""The strategies in which the ranks divide the weights, the gradients and the optimizer's state, by FSDP2."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from dinov2_win.distributed.backend.process_group import HostProcessGroup
from dinov2_win.distributed.context import DistContext
from dinov2_win.method.base import Method, Network
from dinov2_win.method.network import BackboneWithHeads
from dinov2_win.system.host_memory import keep_large_blocks
from dinov2_win.system.torch_private import forget_forward_order
from dinov2_win.training.plan import Plan
from dinov2_win.training.replicas import SingleRank
from dinov2_win.training.timing import StepClock

ONE_UNIT_LIMIT = 100_000_000  # parameters up to which FSDP on a CPU treats a whole network as one unit
PENDING_REDUCTIONS = 3  # Each holds a unit's whole gradient, so their number is limited.
_GATHERS_PER_UNIT = 3  # started as the teacher reaches a unit; more than two, so that the student's are ready in time


class FSDP(SingleRank):
    """Every rank holds a shard of the fp32 weights, and gathers them in the compute dtype.

    Under `fsdp` it does so once a step, so ranks may take different numbers of micro-batches. Under `fsdp_full` it
    gathers each block for each use and frees it again, which needs less memory and more traffic.
    """

    is_sharded = True

    def __init__(self, method: Method, dist_ctx: DistContext, plan: Plan, clock: StepClock) -> None:
        self.grad_divisor = dist_ctx.size
        self._gather_for_each_use = plan.strategy == "fsdp_full"
        device_type = dist_ctx.device.type
        if device_type == "cpu":
            keep_large_blocks()  # FSDP frees its buffers at every step, and a CPU has no caching allocator

        mesh = DeviceMesh.from_group(cast(Any, dist_ctx.device_group), device_type)
        policy = MixedPrecisionPolicy(param_dtype=plan.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for network in method.networks.values():
            for module in self._choose_units(network.module, device_type):
                fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=self._gather_for_each_use)
                clock.watch_gathering(module)
        super().__init__(method, dist_ctx, casters={})

        self._untrained_units = [unit for network in self._untrained for unit in _units_of(network)]
        self._trained_units = _units_of(self._trained)
        self._to_gather: deque[FSDPModule] = deque()
        for unit in self._untrained_units:
            cast(nn.Module, unit).register_forward_pre_hook(lambda *_: self._start_gathers(_GATHERS_PER_UNIT))

        self._reduce_scatter = _BackgroundReduceScatter()
        if isinstance(dist_ctx.device_group, HostProcessGroup):  # NCCL's calls never block the host
            self._keep_the_host_free()

    @contextlib.contextmanager
    def computing_targets(self) -> Iterator[None]:
        # The weights are gathered in the background while the teacher works. Starting a gather takes the host a while,
        # so they are started a few at a time, between the teacher's blocks.
        if not self._gather_for_each_use:
            self._to_gather.extend(self._untrained_units + self._trained_units)
            self._start_gathers(_GATHERS_PER_UNIT)
        yield
        # No backward pass frees the teacher's gathered weights, and if they stayed they would miss its next update.
        for unit in self._untrained_units:
            unit.reshard()
            forget_forward_order(unit)

    @contextlib.contextmanager
    def accumulating(self) -> Iterator[None]:
        self._start_gathers(len(self._to_gather))
        self._reduce_scatter.in_background = True
        yield

    @contextlib.contextmanager
    def one_pass(self, sync_grads: bool) -> Iterator[None]:
        reduces = sync_grads or self._gather_for_each_use
        root = cast(FSDPModule, self._trained.module)
        root.set_requires_gradient_sync(reduces)
        root.set_reshard_after_backward(reduces)
        yield
        if reduces and not sync_grads:  # FSDP will add each of the next pass's reductions to these at once.
            self.wait_for_grads()
            self._reduce_scatter.in_background = False

    def wait_for_grads(self) -> None:
        self._reduce_scatter.wait(until_pending=0)

    def _start_gathers(self, count: int) -> None:
        for _ in range(min(count, len(self._to_gather))):
            self._to_gather.popleft().unshard(async_op=True)

    def _keep_the_host_free(self) -> None:
        """FSDP overlaps its collectives by streams, and calls them as blocking ones. With host signals, those block."""
        for unit in self._trained_units:
            unit.set_custom_reduce_scatter(cast(Any, self._reduce_scatter))
        for unit in self._untrained_units + self._trained_units:
            unit.set_custom_all_gather(cast(Any, _BackgroundAllGather()))

    def _choose_units(self, network: BackboneWithHeads, device_type: str) -> list[nn.Module]:
        """Return the modules whose weights are each gathered and reduced together, innermost first."""
        is_small = sum(weight.numel() for weight in network.parameters()) <= ONE_UNIT_LIMIT
        if device_type == "cpu" and is_small and not self._gather_for_each_use:
            # A CPU cannot overlap reductions with backward, so more units would only make the ranks wait more often.
            return [network]
        return [*network.backbone.blocks, *network.heads, network]


class _Collective:
    """What FSDP expects of a replacement for one of its collectives, besides the call."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _BackgroundAllGather(_Collective):
    """Always returns a handle, which FSDP waits for when it needs the weights."""

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> dist.Work:
        return group.all_gather_single(output_tensor, input_tensor)


class _BackgroundReduceScatter(_Collective):
    """Lets backward go on while a unit's gradients are reduced.

    That is right only while FSDP leaves the output alone. It does for an average in fp32 and no earlier gradient: then
    it only makes views of the output.
    """

    def __init__(self) -> None:
        self.in_background = False
        self._pending: deque[dist.Work] = deque()

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        options = dist.ReduceScatterOptions()
        options.reduceOp = op
        self._pending.append(group.reduce_scatter_single(output_tensor, input_tensor, options))
        may_go_on = self.in_background and op == dist.ReduceOp.AVG
        self.wait(until_pending=PENDING_REDUCTIONS if may_go_on else 0)

    def wait(self, until_pending: int) -> None:
        """Wait for the oldest reductions, until no more than this many are left."""
        while len(self._pending) > until_pending:
            self._pending.popleft().wait()


def _units_of(network: Network) -> list[FSDPModule]:
    """Return a network's units, in the order in which its forward pass needs them."""
    return [module for module in network.module.modules() if isinstance(module, FSDPModule)]
