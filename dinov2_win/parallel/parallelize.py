"""Turns a method's plain networks into fast ones, spread over the ranks. Only this picks the strategy."""

from torch import nn

from dinov2_win.distributed.context import DistContext
from dinov2_win.kernels import optimize, replace_layers
from dinov2_win.methods.base import Method
from dinov2_win.models.vit import VisionTransformer
from dinov2_win.parallel.fsdp import FSDP
from dinov2_win.parallel.planner.plan import Plan
from dinov2_win.parallel.replicas import DDP, SingleRank
from dinov2_win.parallel.timing import StepClock
from dinov2_win.system import waiting


def parallelize(method: Method, dist_ctx: DistContext, plan: Plan, clock: StepClock) -> SingleRank:
    """Apply the fast paths, activation checkpointing and then sharding, and give the weights memory."""
    casters = {}
    for network in method.networks.values():
        backbone = network.module.backbone
        # A frozen network has no backward pass. It may be large, and recomputed blocks keep no cast weights.
        recomputed_blocks = backbone.arch.depth if network.is_frozen else plan.recomputed_blocks
        casters[network] = optimize(
            backbone,
            dist_ctx.device.type,
            attention=plan.attention,
            recomputed_blocks=recomputed_blocks,
            dtype=plan.dtype,
        )
        for head in network.module.heads:
            replace_layers(head)

    strategy: SingleRank
    if dist_ctx.size == 1:
        strategy = SingleRank(method, dist_ctx, casters, plan.dtype)
    elif plan.strategy == "ddp":
        strategy = DDP(method, dist_ctx, casters, plan.dtype)
    else:
        strategy = FSDP(method, dist_ctx, casters, plan, clock)

    for network in method.networks.values():
        clock.watch_forward(network.module)
        network.module.register_forward_pre_hook(lambda *_: waiting.heartbeat())  # a step may outlast the time limit
    if dist_ctx.size > 1:
        clock.watch_backward(_first_trained_layer(method.student.module.backbone))
    return strategy


def _first_trained_layer(backbone: VisionTransformer) -> nn.Module:
    layers = [backbone.patch_embed, *backbone.blocks, backbone.norm]
    return next(layer for layer in layers if any(weight.requires_grad for weight in layer.parameters()))
