"""The vision transformer (Dosovitskiy et al., 2021), with registers (Darcet et al., 2024).

An image becomes a sequence of tokens: the class token, then any registers, then one token for each patch.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.models.architecture import Architecture
from dinov2_win.models.drop_path import BranchScales, draw_branch_scales
from dinov2_win.models.layers import BatchLayout, Block, LayerNorm, PatchEmbed, draw_normal_


class VisionTransformer(nn.Module):
    """The backbone. It takes normalized images [B, C, H, W] whose sides are multiples of the patch size."""

    preprocess: Callable[..., Tensor]  # `load_backbone` sets it, from what the weights say of their images.

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        dim = arch.embed_dim
        num_registers = arch.num_register_tokens
        self.arch = arch
        self.first_patch = 1 + num_registers  # the position of the first patch token in a sequence

        self.cls_token = _normal_parameter(1, 1, dim, std=1e-6)
        self.pos_embed = _normal_parameter(1, 1 + arch.grid**2, dim, std=0.02)
        self.register_tokens = _normal_parameter(1, num_registers, dim, std=1e-6) if num_registers else None
        self.mask_token = nn.Parameter(torch.zeros(1, dim))
        self.patch_embed = PatchEmbed(arch)
        self.blocks = nn.Sequential(*(Block(arch) for _ in range(arch.depth)))
        self.norm = LayerNorm(dim)

    def forward(self, images: Tensor) -> Tensor:
        """Return the class tokens [B, D], which describe whole images."""
        tokens = self.norm(self.blocks(self.prepare_tokens(images)))
        return tokens[:, 0]

    def patch_features(self, images: Tensor) -> Tensor:
        """Return the patch tokens [B, H / patch, W / patch, D], which describe places in the images."""
        tokens = self.norm(self.blocks(self.prepare_tokens(images)))
        rows = images.shape[2] // self.arch.patch_size
        return tokens[:, self.first_patch :].unflatten(1, (rows, -1))

    def last_layers(self, images: Tensor, count: int) -> list[Tensor]:
        """Return the outputs [B, N, D] of the last `count` blocks, earliest first, each through the final norm."""
        return [tokens for (tokens,) in self.transform_last([self.prepare_tokens(images)], None, count)]

    def class_attention(self, images: Tensor) -> Tensor:
        """Return the attention [B, heads, patches] that the class token pays to the patches in the last block."""
        x = self.blocks[:-1](self.prepare_tokens(images))
        last = cast(Block, self.blocks[-1])
        watched = WatchedLayout()
        last.attn(last.norm1(x), watched)
        q, k, _ = watched.qkv.unbind(2)  # [B, N, heads, head_dim]
        scores = torch.einsum("bhc,bnhc->bhn", q[:, 0], k) / q.shape[-1] ** 0.5
        return scores.softmax(-1)[..., self.first_patch :]

    def encode(
        self,
        crops: Sequence[Tensor],
        masks: Tensor | None = None,
        drop_rates: Sequence[float] = (),
        rng: np.random.Generator | None = None,
    ) -> list[Tensor]:
        """Return all output tokens [B, N, D] for each batch in `crops`, whose image sizes may differ.

        `masks` [B, patches] hides patches of the first batch. With `rng`, each block applies stochastic depth at its
        rate in `drop_rates`.
        """
        scales = None if rng is None else draw_branch_scales([len(images) for images in crops], drop_rates, rng)
        return self.transform(self.prepare_crops(crops, masks), scales)

    def transform(self, sequences: list[Tensor], scales: BranchScales | None) -> list[Tensor]:
        """Run each batch of `sequences` through the blocks and the final norm. `scales` apply stochastic depth."""
        return self.transform_last(sequences, scales, count=1)[0]

    def transform_last(self, sequences: list[Tensor], scales: BranchScales | None, count: int) -> list[list[Tensor]]:
        """Return what `transform` would after each of the last `count` blocks, earliest first."""
        outputs = []
        for index, block in enumerate(self.blocks):
            factors: list[Iterable[Tensor]] = [()] * len(sequences)
            if scales is not None:  # [2, B, 1, 1] for each batch
                factors = [sequences[0].new_tensor(own[2 * index : 2 * index + 2, :, None, None]) for own in scales]
            sequences = [block(x, *own) for x, own in zip(sequences, factors, strict=True)]
            if index >= len(self.blocks) - count:
                outputs.append([self.norm(x) for x in sequences])
        return outputs

    def transform_and_select(self, sequences: list[Tensor], scales: BranchScales | None, patches: Tensor) -> Tensor:
        """Return some rows [*, D] of `transform`: all class tokens, and then `patches` of the first batch.

        The patches are counted through all sequences of that batch.
        """
        tokens = self.transform(sequences, scales)
        patch_tokens = tokens[0][:, self.first_patch :].flatten(0, 1)[patches]
        return torch.cat([*(batch[:, 0] for batch in tokens), patch_tokens])

    def prepare_crops(self, crops: Sequence[Tensor], masks: Tensor | None) -> list[Tensor]:
        """Return `prepare_tokens` of each batch in `crops`. The `masks` belong to the first."""
        first, *others = crops
        return [self.prepare_tokens(first, masks), *map(self.prepare_tokens, others)]

    def prepare_tokens(self, images: Tensor, masks: Tensor | None = None) -> Tensor:
        """Return the input [B, N, D] of the first block. Where `masks` is true, the mask token replaces the patch."""
        height, width = images.shape[2:]
        patch_size = self.arch.patch_size
        if height % patch_size or width % patch_size:
            raise ValueError(f"Image sides ({height}, {width}) must be multiples of the patch size {patch_size}.")

        patches = self.patch_embed(images)
        if masks is not None:
            patches = torch.where(masks[..., None], self.mask_token.to(patches.dtype), patches)
        positions = resize_positions(self.pos_embed, self.arch, height // patch_size, width // patch_size)
        patches = patches + positions[:, 1:].to(patches.dtype)

        prefix = self.cls_token + positions[:, :1]
        if self.register_tokens is not None:  # registers have no position
            prefix = torch.cat([prefix, self.register_tokens], dim=1)
        prefix = prefix.to(patches.dtype).expand(images.shape[0], -1, -1)
        return torch.cat([prefix, patches], dim=1)


class WatchedLayout(BatchLayout):
    """The plain layout, which keeps what it was last given."""

    qkv: Tensor

    def attend(self, qkv: Tensor) -> Tensor:
        self.qkv = qkv
        return super().attend(qkv)


def resize_positions(pos_embed: Tensor, arch: Architecture, height: int, width: int) -> Tensor:
    """Interpolate `pos_embed` [1, 1 + grid * grid, D] to `height` x `width` patches. The class position stays."""
    side = arch.grid
    if (height, width) == (side, side):
        return pos_embed
    grid = pos_embed[:, 1:].float().unflatten(1, (side, side)).permute(0, 3, 1, 2)  # [1, D, side, side]

    # A scale factor with an offset samples other coordinates than a target size does. Weights work with the one that
    # they were trained with.
    offset = arch.interpolate_offset
    if offset:
        scale_factor = ((height + offset) / side, (width + offset) / side)
        grid = F.interpolate(grid, scale_factor=scale_factor, mode="bicubic", antialias=arch.interpolate_antialias)
    else:
        grid = F.interpolate(grid, size=(height, width), mode="bicubic", antialias=arch.interpolate_antialias)

    patch_positions = grid.flatten(2).transpose(1, 2).to(pos_embed.dtype)
    return torch.cat([pos_embed[:, :1], patch_positions], dim=1)


def _normal_parameter(*shape: int, std: float) -> nn.Parameter:
    return nn.Parameter(draw_normal_(torch.empty(shape), std))
