"""Faster ways to compute what the plain modules of `model` compute. A test holds each of them to the plain one.

They are applied to a finished model, in place, by giving a module a subclass of its own class, as FSDP2 does. So
parameters and their names stay as they are. `load_backbone` applies none of them.
"""

from typing import cast

from dinov2_win.fast_paths import cpu_tuning
from dinov2_win.fast_paths.attention import KERNELS
from dinov2_win.fast_paths.compilation import BlockCompiler
from dinov2_win.fast_paths.packed_vit import MatmulPatchEmbed, PackedBlock, PackedViT
from dinov2_win.model.vit import VisionTransformer


def optimize_for_training(
    vit: VisionTransformer,
    device_type: str,
    attention: str = "sdpa",
    activation_checkpointing: bool = False,
    compile_blocks: bool = False,
) -> None:
    """Apply the fast paths, then activation checkpointing, then the compiler. Afterwards only `vit.encode` works."""
    vit.__class__ = PackedViT
    vit.patch_embed.__class__ = MatmulPatchEmbed
    compiler = BlockCompiler()
    for module in vit.blocks:
        module.__class__ = PackedBlock
        block = cast(PackedBlock, module)
        block.attention_kernel = KERNELS[attention]
        if device_type == "cpu":
            cpu_tuning.tune_block(block)
        block.activation_checkpointing = activation_checkpointing
        if compile_blocks:
            # Compiling `forward` leaves the module's hooks outside the graph, where FSDP needs them.
            block.forward = compiler.wrap(block.forward)  # type: ignore[method-assign]


def optimize_for_inference(vit: VisionTransformer, device_type: str) -> None:
    """Apply the fast paths that pay without a backward pass. Every method of `vit` goes on working."""
    vit.patch_embed.__class__ = MatmulPatchEmbed
    if device_type == "cpu":
        cpu_tuning.tune_linear_layers(vit)
