"""Faster ways to compute what the plain modules of `model` compute. A test holds each of them to the plain one.

They are applied to a finished model, in place, by giving a module a subclass of its own class, as FSDP2 does. So
parameters and their names stay as they are. `load_backbone` applies none of them.
"""

from typing import cast

from dinov2_win.fast_paths import cpu_tuning
from dinov2_win.fast_paths.attention import KERNELS
from dinov2_win.fast_paths.casting import WeightCaster
from dinov2_win.fast_paths.compilation import BlockCompiler
from dinov2_win.fast_paths.packed_vit import MatmulPatchEmbed, PackedBlock, PackedViT
from dinov2_win.fast_paths.prototypes import FusedPrototypes
from dinov2_win.fast_paths.swiglu import LeanGatedSiLU
from dinov2_win.model.head import DINOHead
from dinov2_win.model.layers import SwiGLU
from dinov2_win.model.vit import VisionTransformer


def optimize_for_training(
    vit: VisionTransformer,
    device_type: str,
    attention: str = "sdpa",
    recomputed_blocks: int = 0,
    compile_blocks: bool = False,
) -> WeightCaster:
    """Apply the fast paths, then activation checkpointing, then the compiler. Return what casts the blocks' weights.

    Afterwards only `encode` and the `transform` methods work. The recomputed blocks are the first ones: by the time
    that backward reaches them, it has freed what the others saved.
    """
    vit.__class__ = PackedViT
    vit.patch_embed.__class__ = MatmulPatchEmbed
    caster = WeightCaster()
    compiler = BlockCompiler()
    for index, module in enumerate(vit.blocks):
        module.__class__ = PackedBlock
        block = cast(PackedBlock, module)
        block.caster = caster
        block.attention_kernel = KERNELS[attention]
        if isinstance(block.mlp, SwiGLU):
            block.mlp.act.__class__ = LeanGatedSiLU
        if device_type == "cpu":
            cpu_tuning.tune_block(block)
        block.activation_checkpointing = index < recomputed_blocks
        if compile_blocks and block is not vit.blocks[-1]:  # whose number of rows changes with every batch
            # Compiling `forward` leaves the module's hooks outside the graph, where FSDP needs them.
            block.forward = compiler.wrap(block.forward)  # type: ignore[method-assign]
    return caster


def optimize_head(head: DINOHead) -> None:
    """Normalize the prototypes in one kernel. They can outnumber the weights of several blocks."""
    head.last_layer.__class__ = FusedPrototypes


def optimize_for_inference(vit: VisionTransformer, device_type: str) -> None:
    """Apply the fast paths that pay without a backward pass. Every method of `vit` goes on working."""
    vit.patch_embed.__class__ = MatmulPatchEmbed
    if device_type == "cpu":
        cpu_tuning.tune_linear_layers(vit)
