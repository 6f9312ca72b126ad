"""Training only a part of a backbone: its last blocks, and with a rank, adapters in the others (ExPLoRA)."""

from collections.abc import Callable, Iterator
from typing import cast

from torch import nn

from dinov2_win.config import Config
from dinov2_win.model.adapters import Adapter, DenseAdapter, LowRankAdapter, attach_adapter
from dinov2_win.model.layers import Block
from dinov2_win.model.vit import VisionTransformer


def adapt_student(vit: VisionTransformer, config: Config) -> None:
    """Give a backbone its adapters, and freeze the weights that the `adapt` settings leave untrained."""
    settings = config.adapt
    if settings.trains_everything:
        return
    vit.requires_grad_(False)
    _attach_adapters(vit, config, lambda dim: LowRankAdapter(dim, settings.lora_rank, settings.lora_scale))
    for module in _trained_modules(vit, config):
        module.requires_grad_(True)
    vit.mask_token.requires_grad_(settings.reaches_the_input)


def adapt_average(vit: VisionTransformer, config: Config) -> None:
    """Give the student's moving average a place for the mean of what each adapter adds."""
    _attach_adapters(vit, config, DenseAdapter)


def _attach_adapters(vit: VisionTransformer, config: Config, build: Callable[[int], Adapter]) -> None:
    if config.adapt.lora_rank:
        for block in vit.blocks[: config.first_trained_block]:
            attach_adapter(cast(Block, block).attn.qkv, build(vit.arch.embed_dim))


def _trained_modules(vit: VisionTransformer, config: Config) -> Iterator[nn.Module]:
    """Without adapters the early norms stay frozen too, so that backward can stop at the first trained block."""
    yield vit.blocks[config.first_trained_block :]
    yield vit.norm
    if config.adapt.lora_rank:
        yield from (module for module in vit.modules() if isinstance(module, nn.LayerNorm))
    if config.adapt.train_patch_embedding:
        yield vit.patch_embed
