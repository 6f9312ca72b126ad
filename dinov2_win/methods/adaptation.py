"""Training only a part of a backbone: its last blocks, and with a rank, adapters in the others (ExPLoRA)."""

from collections.abc import Iterator, Mapping
from typing import cast

from torch import Tensor, nn

from dinov2_win.config import Config
from dinov2_win.models.adapters import (
    AdaptedQKV,
    Adapter,
    DenseAdapter,
    LowRankAdapter,
    attach_adapter,
    merge_dense_adapters,
)
from dinov2_win.models.layers import Block
from dinov2_win.models.vit import VisionTransformer


def adapt_student(vit: VisionTransformer, config: Config) -> None:
    """Give a backbone its adapters, and freeze the weights that the `adapt` settings leave untrained."""
    settings = config.adapt
    if settings.trains_everything:
        return
    vit.requires_grad_(False)
    for block in vit.blocks[: config.first_trained_block] if settings.lora_rank else ():
        adapter = LowRankAdapter(vit.arch.embed_dim, settings.lora_rank, settings.lora_scale)
        attach_adapter(cast(Block, block).attn.qkv, adapter)
    for module in _trained_modules(vit, config):
        module.requires_grad_(True)
    vit.mask_token.requires_grad_(settings.reaches_the_input)


def adapt_average(vit: VisionTransformer, student: VisionTransformer) -> None:
    """Give the student's moving average a place for the mean of what each adapter adds."""
    for name, module in student.named_modules():
        if isinstance(module, AdaptedQKV):
            attach_adapter(vit.get_submodule(name), DenseAdapter(vit.arch.embed_dim))


def averaged_adapters(average: nn.Module) -> dict[str, DenseAdapter]:
    """Return those places, by the names of their modules."""
    return {name: module for name, module in average.named_modules() if isinstance(module, DenseAdapter)}


def start_average(adapters: Mapping[str, DenseAdapter]) -> None:
    """Follow a student whose adapters add nothing yet."""
    for adapter in adapters.values():
        adapter.offset.zero_()


def update_average(adapters: Mapping[str, DenseAdapter], student: nn.Module, momentum: float) -> None:
    """Move each toward what the student's adapter adds."""
    for name, adapter in adapters.items():
        adapter.offset.lerp_(student.get_submodule(name)(), 1 - momentum)


def merged(module: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a module's whole `tensors` with its adapters merged into their layers."""
    tensors = dict(tensors)
    for name, adapter in module.named_modules():
        if isinstance(adapter, LowRankAdapter):
            tensors[f"{name}.offset"] = adapter.offsets(tensors.pop(f"{name}.down"), tensors.pop(f"{name}.up"))
    return merge_dense_adapters(tensors)


def added_weights(module: nn.Module) -> set[str]:
    """Return the names of the weights that a backbone has been given for this training. They are small, and fresh."""
    adapters = ((prefix, own) for prefix, own in module.named_modules() if isinstance(own, Adapter))
    return {name for prefix, adapter in adapters for name, _ in adapter.named_parameters(prefix)}


def _trained_modules(vit: VisionTransformer, config: Config) -> Iterator[nn.Module]:
    """Without adapters the early norms stay frozen too, so that backward can stop at the first trained block."""
    yield vit.blocks[config.first_trained_block :]
    yield vit.norm
    if config.adapt.lora_rank:
        yield from (module for module in vit.modules() if isinstance(module, nn.LayerNorm))
    if config.adapt.train_patch_embedding:
        yield vit.patch_embed
