"""The strategies in which the ranks divide the weights, the gradients and the optimizer's state, by FSDP2."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from dinov2_win.distributed.backend.process_group import HostProcessGroup
from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.gradient_sums import GradientSums
from dinov2_win.kernels.casting import WeightCaster
from dinov2_win.methods.base import Method
from dinov2_win.methods.encoders import Encoder
from dinov2_win.methods.network import Network
from dinov2_win.parallel.planner.plan import Plan, sharded_weights
from dinov2_win.parallel.planner.workload import count_values
from dinov2_win.parallel.replicas import DDP
from dinov2_win.parallel.timing import StepClock
from dinov2_win.system.host_memory import keep_large_blocks
from dinov2_win.system.torch_private import forget_forward_order

ONE_UNIT_LIMIT = 100_000_000  # parameters up to which FSDP on a CPU treats a whole network as one unit
PENDING_REDUCTIONS = 3  # Each holds a unit's whole gradient, so their number is limited.
_UNIT_PARAMETERS = 40_000_000  # up to which blocks share a unit
_MOST_BLOCKS_IN_A_UNIT = 4
_GATHERS_AHEAD = 4  # units; with more, the small exchanges of Sinkhorn-Knopp would queue behind them


class FSDP(DDP):
    """Every rank holds a shard of the fp32 weights, and gathers them in the compute dtype.

    Under `fsdp` it does so once a step, so ranks may take different numbers of micro-batches. Under `fsdp_full` it
    gathers each block for each use and frees it again, which needs less memory and more traffic. `fsdp_heads` is `fsdp`
    for the heads alone. It moves half of their traffic from backward to the teacher's pass, when DDP's link is idle.

    The weights that `sharded_weights` leaves whole are DDP's.
    """

    def __init__(
        self,
        method: Method,
        dist_ctx: DistContext,
        casters: Mapping[Network, WeightCaster],
        plan: Plan,
        clock: StepClock,
    ) -> None:
        self._gather_for_each_use = plan.strategy == "fsdp_full"
        device_type = dist_ctx.device.type
        if device_type == "cpu":
            keep_large_blocks()  # FSDP frees its buffers at every step, and a CPU has no caching allocator

        mesh = DeviceMesh.from_group(cast(Any, dist_ctx.device_group), device_type)
        policy = MixedPrecisionPolicy(param_dtype=plan.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        sharded_names = sharded_weights(method, plan.strategy).keys()
        units_by_network: dict[Network, list[FSDPModule]] = defaultdict(list)
        for network in (own for own in method.networks.values() if own.is_sharded):
            whole = {weight for name, weight in network.module.named_parameters() if name not in sharded_names}
            root, *inner = _choose_units(network.module, whole, plan.strategy, device_type)
            for modules in [*inner, root]:
                fully_shard(
                    modules,
                    mesh=mesh,
                    mp_policy=policy,
                    reshard_after_forward=self._gather_for_each_use,
                    ignored_params=whole,
                )
                clock.watch_gathering(modules[0])
            # Any module of a unit speaks for all of it.
            units_by_network[network] = [cast(FSDPModule, modules[0]) for modules in [root, *inner]]
        super().__init__(method, dist_ctx, casters, plan.dtype)
        self._shards = [weight for name, weight in self._student.trained_params.items() if name in sharded_names]

        self._teacher_units = [unit for network in self._target_makers for unit in units_by_network[network]]
        self._student_units = units_by_network[self._student]
        self._units = self._teacher_units + self._student_units  # in the order in which a step first needs them
        self._other_units = [unit for units in units_by_network.values() for unit in units if unit not in self._units]
        self._gathers_started = 0
        if plan.strategy == "fsdp_heads":  # The whole backbone lies before them, so they all leave at once.
            first_block = [*self._target_makers, self._student][0].module.backbone.blocks[0]
            first_block.register_forward_hook(partial(self._start_gathers, len(self._units)))
        elif plan.strategy == "fsdp":
            # Starting a gather takes the host a while, so the GPU is given work before the full lead is built up.
            for index, unit in enumerate(self._units):
                hook = partial(self._start_gathers, index + min(index + 1, _GATHERS_AHEAD))
                cast(nn.Module, unit).register_forward_pre_hook(hook, prepend=True)

        self._reduce_scatter = _BackgroundReduceScatter(self.sums)
        for unit in self._student_units:
            unit.set_custom_reduce_scatter(cast(Any, self._reduce_scatter))
        # FSDP overlaps its gathers by streams, and calls them as blocking ones. With host signals, those block.
        if isinstance(dist_ctx.device_group, HostProcessGroup):
            for unit in self._units:
                unit.set_custom_all_gather(cast(Any, _BackgroundAllGather()))

    @contextlib.contextmanager
    def computing_targets(self) -> Iterator[None]:
        self._gathers_started = 0
        if not self._gather_for_each_use:
            self._start_gathers(1)  # The GPU can do nothing without these, so they go before the vectors' cast.
        with super().computing_targets():
            yield
        # No backward pass frees the teacher's gathered weights, and if they stayed they would miss its next update.
        for unit in self._teacher_units:
            unit.reshard()
            forget_forward_order(unit)

    @contextlib.contextmanager
    def accumulating(self, passes: int) -> Iterator[None]:
        self._reduce_scatter.in_background = True
        with super().accumulating(passes):
            yield

    @contextlib.contextmanager
    def one_pass(self, sync_grads: bool) -> Iterator[None]:
        reduces = sync_grads or self._gather_for_each_use
        root = cast(FSDPModule, self._student.module)
        root.set_requires_gradient_sync(reduces)
        root.set_reshard_after_backward(reduces)
        with super().one_pass(sync_grads):
            yield
        if reduces and not sync_grads:  # FSDP will add each of the next pass's reductions to these at once.
            self.sums.wait()
            self._reduce_scatter.in_background = False

    def zero_grad(self) -> None:
        for weight in self._shards:
            weight.grad = None
        for unit in self._teacher_units + self._other_units:  # A method may have called them at any time.
            unit.reshard()

    def _start_gathers(self, last_index: int, *_: object) -> None:
        """Start gathering the units up to this one in the background. Only a step's first pass finds any left."""
        for unit in self._units[self._gathers_started : last_index + 1]:
            unit.unshard(async_op=True)
            self._gathers_started += 1


def blocks_in_a_unit(block_parameters: int, strategy: str) -> int:
    """Return how many blocks share a unit at most. Each unit costs the host a millisecond for each collective."""
    if strategy == "fsdp_full":
        return 1
    return min(max(_UNIT_PARAMETERS // block_parameters, 1), _MOST_BLOCKS_IN_A_UNIT)


def _choose_units(network: Encoder, whole: set[nn.Parameter], strategy: str, device_type: str) -> list[list[nn.Module]]:
    """Return the groups of modules whose weights are gathered and reduced together, in the order of their use."""
    units: list[list[nn.Module]] = [[network]]  # This one takes whatever the others leave.
    if device_type == "cpu" and count_values(network.parameters()) <= ONE_UNIT_LIMIT and strategy == "fsdp":
        # A CPU cannot overlap reductions with backward, so more units would only make the ranks wait more often.
        return units

    # Nothing hides the first gather and the last reduction, so the units begin small: 1, 1, 2, 4, ... blocks.
    blocks = [block for block in network.backbone.blocks if not whole.issuperset(block.parameters())]
    most = blocks_in_a_unit(count_values(network.backbone.blocks[-1].parameters()), strategy)
    start = 0
    while start < len(blocks):
        count = min(max(start, 1), most)
        units.append(blocks[start : start + count])
        start += count
    # A unit is gathered when it is called, which a mere list of modules never is.
    return units + [[head] for head in network.heads if type(head).forward is not nn.Module.forward]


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

    That is right only while FSDP leaves the output alone. It does in fp32 and with no earlier gradient: then it only
    makes views of the output. It asks for an average, and gets the sum, since each rank's loss is a part of the mean.
    """

    def __init__(self, sums: GradientSums) -> None:
        self.in_background = False
        self._sums = sums

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        self._sums.start(output_tensor, input_tensor)
        self._sums.wait(until_pending=PENDING_REDUCTIONS if self.in_background else 0)
