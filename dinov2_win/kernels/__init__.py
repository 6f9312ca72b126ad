"""Faster ways to compute what the plain modules of `models` compute. A test holds each of them to the plain one.

They are applied to a finished model, in place, by giving a module a subclass of its own class, as FSDP2 does. So
parameters and their names stay as they are. `load_backbone` applies none of them.
"""

import functools
from typing import cast

import torch
from torch import nn

from dinov2_win.kernels import cpu_tuning
from dinov2_win.kernels.attention import KERNELS
from dinov2_win.kernels.casting import WeightCaster
from dinov2_win.kernels.executor import PackedBlock, PackedViT
from dinov2_win.kernels.linear import MatmulPatchEmbed, OpenLinear
from dinov2_win.kernels.low_rank import OpenAdaptedQKV
from dinov2_win.kernels.prototypes import FusedPrototypes
from dinov2_win.kernels.swiglu import LeanGatedSiLU
from dinov2_win.models.layers import Attention, Block, MixingLayers
from dinov2_win.models.vit import VisionTransformer, WatchedLayout

# Each replaces modules of exactly its first base class. A family's subclass of that may compute something else.
_REPLACEMENTS = (OpenLinear, OpenAdaptedQKV, MatmulPatchEmbed, LeanGatedSiLU, FusedPrototypes)


def optimize(
    vit: VisionTransformer,
    device_type: str,
    attention: str = "sdpa",
    recomputed_blocks: int = 0,
    dtype: torch.dtype = torch.float32,
) -> WeightCaster:
    """Apply the fast paths and activation checkpointing. Return what casts the blocks' weights.

    Afterwards only `encode`, `last_layers` and the `transform` methods work. The recomputed blocks are the first ones:
    by the time that backward reaches them, it has freed what the others saved.
    """
    _check_can_be_packed(vit)
    replace_layers(vit)
    _add_methods(vit, PackedViT)
    caster = WeightCaster()
    for index, module in enumerate(vit.blocks):
        _add_methods(module, PackedBlock)
        block = cast(PackedBlock, module)
        block.caster = caster
        block.attention_kernel = KERNELS[attention]
        if device_type == "cpu":
            cpu_tuning.tune_block(block, dtype)
        block.activation_checkpointing = index < recomputed_blocks
    return caster


def replace_layers(model: nn.Module) -> None:
    """Give each module of `model` its faster class, if it has one."""
    by_plain_class = {fast.__bases__[0]: fast for fast in _REPLACEMENTS}
    for module in model.modules():
        module.__class__ = by_plain_class.get(type(module), type(module))


def _check_can_be_packed(vit: VisionTransformer) -> None:
    """Refuse a family's model that the executor would turn into another."""
    if type(vit).transform_last is not VisionTransformer.transform_last:
        raise TypeError(f"Training would not run {type(vit).__name__}.transform_last. Change its blocks instead.")
    for block in vit.blocks:
        if type(block).forward is not Block.forward:
            raise TypeError(f"Training would not run {type(block).__name__}.forward. Override `branches` instead.")
        for _, body, _ in cast(Block, block).branches():
            if isinstance(body, MixingLayers) and not body.is_tokenwise and type(body) is not Attention:
                weight = body.ends()[0].weight
                layout = WatchedLayout()
                body.mix(weight.new_zeros(1, 2, len(weight)), layout)
                if not hasattr(layout, "qkv"):
                    raise TypeError(f"{type(body).__name__}.mix must use layout.attend, or images would be mixed.")


def _add_methods(module: nn.Module, fast: type) -> None:
    """Give `module` the methods of `fast`. It keeps any others that its family has overridden."""
    own: type = type(module)
    module.__class__ = fast if issubclass(fast, own) else _subclass(fast, own)  # type: ignore[arg-type]


@functools.cache
def _subclass(fast: type, own: type) -> type:
    return type(fast.__name__, (fast, own), {})
