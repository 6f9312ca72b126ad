"""Turns a method's plain networks into fast ones, spread over the ranks. Nothing else knows about DDP or FSDP2."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from dinov2_win.distributed.context import DistContext
from dinov2_win.fast_paths import optimize_for_training
from dinov2_win.method.base import Method, Network
from dinov2_win.method.network import BackboneWithHeads
from dinov2_win.system import waiting
from dinov2_win.system.host_memory import keep_large_blocks
from dinov2_win.system.torch_private import forget_forward_order
from dinov2_win.training.planner import Plan
from dinov2_win.training.timing import StepClock

ONE_UNIT_LIMIT = 100_000_000  # parameters up to which FSDP on a CPU treats a whole network as one unit


def parallelize(method: Method, dist_ctx: DistContext, plan: Plan, clock: StepClock) -> "SingleRank":
    """Apply the fast paths, activation checkpointing, the compiler and then sharding, and give the weights memory."""
    for network in method.networks.values():
        optimize_for_training(
            network.module.backbone,
            dist_ctx.device.type,
            attention=plan.attention,
            activation_checkpointing=plan.activation_checkpointing,
            compile_blocks=plan.compile,
        )

    if dist_ctx.size == 1:
        strategy = SingleRank(method, dist_ctx)
    elif plan.strategy == "ddp":
        strategy = DDP(method, dist_ctx)
    else:
        strategy = FSDP(method, dist_ctx, plan, clock)

    for network in method.networks.values():
        clock.watch_forward(network.module)
        network.module.register_forward_pre_hook(lambda *_: waiting.heartbeat())  # a step may outlast the time limit
    if dist_ctx.size > 1:
        clock.watch_backward(method.trained.module.backbone.patch_embed)
    return strategy


class SingleRank:
    """The networks on one device, with fp32 weights. The strategies for several ranks override what they need to."""

    is_sharded = False  # whether each rank has only a part of the gradients

    def __init__(self, method: Method, dist_ctx: DistContext) -> None:
        self._trained = method.trained
        for network in method.networks.values():
            network.materialize(dist_ctx.device)

    def computing_targets(self) -> contextlib.AbstractContextManager[None]:
        """Surround the forward passes at the start of a step, which have no backward pass."""
        return contextlib.nullcontext()

    def accumulate(self, sync_grads: bool) -> contextlib.AbstractContextManager[None]:
        """Surround one micro-batch's forward and backward pass. With `sync_grads`, average gradients over the ranks."""
        return contextlib.nullcontext()

    def zero_grad(self) -> None:
        """Clear the gradients after a step."""
        for weight in self._trained.params_by_name.values():
            weight.grad = None


class DDP(SingleRank):
    """Every rank holds all weights. Gradients are averaged during the step's last backward pass."""

    def __init__(self, method: Method, dist_ctx: DistContext) -> None:
        super().__init__(method, dist_ctx)
        # DDP turns gradients that exist into views of its buckets at once. Any others become views only in the first
        # backward pass that it synchronizes, so the first step would accumulate into a second copy.
        for weight in self._trained.params_by_name.values():
            weight.grad = torch.zeros_like(weight)
        self._ddp = nn.parallel.DistributedDataParallel(
            self._trained.module, process_group=dist_ctx.device_group, gradient_as_bucket_view=True, init_sync=False
        )
        self._trained.forward = self._ddp

    def accumulate(self, sync_grads: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if sync_grads else self._ddp.no_sync()

    def zero_grad(self) -> None:
        self._ddp.zero_grad(set_to_none=False)  # they are DDP's buckets, so new ones would take the memory twice


class FSDP(SingleRank):
    """Every rank holds a shard of the fp32 weights, and gathers them in the compute dtype.

    Under `fsdp` it does so once a step, so ranks may take different numbers of micro-batches. Under `fsdp_full` it
    gathers each block for each use and frees it again, which needs less memory and more traffic.
    """

    is_sharded = True

    def __init__(self, method: Method, dist_ctx: DistContext, plan: Plan, clock: StepClock) -> None:
        self._gather_for_each_use = plan.strategy == "fsdp_full"
        device_type = dist_ctx.device.type
        if device_type == "cpu":
            keep_large_blocks()  # FSDP frees its buffers at every step, and a CPU has no caching allocator

        mesh = DeviceMesh.from_group(cast(Any, dist_ctx.device_group), device_type)
        policy = MixedPrecisionPolicy(param_dtype=plan.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for network in method.networks.values():
            for unit in self._choose_units(network.module, device_type):
                fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=self._gather_for_each_use)
                clock.watch_gathering(unit)
        super().__init__(method, dist_ctx)

        untrained = [network for network in method.networks.values() if network is not self._trained]
        self._untrained_units = [unit for network in untrained for unit in _units_of(network)]
        self._trained_units = _units_of(self._trained)

    @contextlib.contextmanager
    def computing_targets(self) -> Iterator[None]:
        if not self._gather_for_each_use:
            # Start all gathers in the background. One at a time, the ranks would wait for each other at every block.
            for unit in self._untrained_units + self._trained_units:
                unit.unshard(async_op=True)
        yield
        # No backward pass frees the teacher's gathered weights, and if they stayed they would miss its next update.
        for unit in self._untrained_units:
            unit.reshard()
            forget_forward_order(unit)

    @contextlib.contextmanager
    def accumulate(self, sync_grads: bool) -> Iterator[None]:
        root = cast(FSDPModule, self._trained.module)
        root.set_requires_gradient_sync(sync_grads or self._gather_for_each_use)
        root.set_reshard_after_backward(sync_grads or self._gather_for_each_use)
        yield

    def _choose_units(self, network: BackboneWithHeads, device_type: str) -> list[nn.Module]:
        """Return the modules whose weights are each gathered and reduced together, innermost first."""
        is_small = sum(weight.numel() for weight in network.parameters()) <= ONE_UNIT_LIMIT
        if device_type == "cpu" and is_small and not self._gather_for_each_use:
            # A CPU cannot overlap reductions with backward, so more units would only make the ranks wait more often.
            return [network]
        heads = [head for head in (network.dino_head, network.ibot_head) if head is not None]
        return [*network.backbone.blocks, *heads, network]


def _units_of(network: Network) -> list[FSDPModule]:
    return [module for module in network.module.modules() if isinstance(module, FSDPModule)]
