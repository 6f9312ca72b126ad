"""The vision transformer. A token sequence is: class, registers, patches."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.errors import UserError
from dinov2_win.model.architecture import Architecture
from dinov2_win.model.layers import Block, LayerNorm
from dinov2_win.model.packing import DropPathRows, PackedLayout, draw_drop_path_rows, pack, unpack


def resize_positions(table: Tensor, arch: Architecture, height: int, width: int) -> Tensor:
    """The position table [1, 1 + M*M, D] for a grid of `height` x `width` patches."""
    side = arch.grid
    if (height, width) == (side, side):
        return table
    grid = table[:, 1:].float().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    # Scale factors with an offset sample other coordinates than a target size does, and the weights depend on which.
    offset = arch.interpolate_offset
    grid = F.interpolate(
        grid,
        size=None if offset else (height, width),
        scale_factor=((height + offset) / side, (width + offset) / side) if offset else None,
        mode="bicubic",
        antialias=arch.interpolate_antialias,
    )
    return torch.cat([table[:, :1], grid.flatten(2).transpose(1, 2).to(table.dtype)], dim=1)


class PatchEmbed(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.patch = arch.patch_size
        self.proj = nn.Conv2d(arch.in_chans, arch.embed_dim, self.patch, self.patch)

    def forward(self, images: Tensor) -> Tensor:
        """[B, C, H, W] to [B, N, D]. As patches do not overlap, the convolution is one matrix product."""
        if images.shape[2] % self.patch or images.shape[3] % self.patch:
            raise UserError(f"Image sides {tuple(images.shape[2:])} must be multiples of the patch size {self.patch}.")
        tiles = images.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))  # [B, C, h, p, w, p]
        patches = tiles.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        weight, bias = (parameter.to(images.dtype) for parameter in self.proj.parameters())
        return F.linear(patches, weight.flatten(1), bias)


class VisionTransformer(nn.Module):
    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width, registers = arch.embed_dim, arch.num_register_tokens
        self.arch = arch
        self.first_patch = 1 + registers
        self.cls_token = nn.Parameter(torch.empty(1, 1, width).normal_(std=1e-6))
        self.pos_embed = nn.Parameter(torch.empty(1, 1 + arch.grid**2, width).normal_(std=0.02))
        self.register_tokens = nn.Parameter(torch.empty(1, registers, width).normal_(std=1e-6)) if registers else None
        self.mask_token = nn.Parameter(torch.zeros(1, width))
        self.patch_embed = PatchEmbed(arch)
        self.blocks = nn.ModuleList(Block(arch) for _ in range(arch.depth))
        self.norm = LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        """Class tokens [B, D]."""
        return self.last_layers(images, 1)[0][:, 0]

    def patch_features(self, images: Tensor) -> Tensor:
        """Patch tokens [B, H / patch, W / patch, D]."""
        patches = self.last_layers(images, 1)[0][:, self.first_patch :]
        return patches.unflatten(1, (images.shape[2] // self.arch.patch_size, -1))

    def encode(
        self,
        crops: Sequence[Tensor],
        masks: Tensor | None = None,
        drop_rates: Sequence[float] = (),
        rng: np.random.Generator | None = None,
    ) -> list[Tensor]:
        """Output tokens [B, length, D] for each batch in `crops`, in one pass. `masks` [B, N] hide the first's patches.

        With `rng`, each block's branches skip sequences at its rate in `drop_rates`.
        """
        x, layout = self._embed(crops, masks)
        subsets: list[DropPathRows | None] = [None] * (2 * len(self.blocks))
        if rng is not None:
            subsets = draw_drop_path_rows(layout, [rate for rate in drop_rates for _ in range(2)], rng, x)
        for block, attn_rows, mlp_rows in zip(self.blocks, subsets[::2], subsets[1::2], strict=True):
            x = block(x, layout, attn_rows, mlp_rows)
        return unpack(self.norm(x), layout)

    def last_layers(self, images: Tensor, count: int) -> list[Tensor]:
        """The last `count` blocks' outputs [B, length, D], earliest first, each through the final norm."""
        x, layout = self._embed([images])
        outputs = []
        for index, block in enumerate(self.blocks):
            x = block(x, layout)
            if index >= len(self.blocks) - count:
                outputs += unpack(self.norm(x), layout)
        return outputs

    def class_attention(self, images: Tensor) -> Tensor:
        """The attention [B, heads, N] that the class token pays to the patches in the last block."""
        x, layout = self._embed([images])
        *earlier, last = cast(Sequence[Block], self.blocks)
        for block in earlier:
            x = block(x, layout)
        q, k, _ = last.attn.split_heads(unpack(last.attn.qkv(last.norm1(x)), layout)[0])
        scores = torch.einsum("bhc,bnhc->bhn", q[:, 0], k) / q.shape[-1] ** 0.5
        return scores.softmax(-1)[..., self.first_patch :]

    def _embed(self, crops: Sequence[Tensor], masks: Tensor | None = None) -> tuple[Tensor, PackedLayout]:
        sequences = [self._tokens(images, masks if i == 0 else None) for i, images in enumerate(crops)]
        return pack(sequences), tuple((x.shape[0], x.shape[1]) for x in sequences)

    def _tokens(self, images: Tensor, masks: Tensor | None) -> Tensor:
        patches = self.patch_embed(images)
        if masks is not None:
            patches = torch.where(masks[..., None], self.mask_token.to(patches.dtype), patches)
        height, width = (side // self.arch.patch_size for side in images.shape[2:])
        positions = resize_positions(self.pos_embed, self.arch, height, width)
        prefix = self.cls_token + positions[:, :1]
        if self.register_tokens is not None:
            prefix = torch.cat([prefix, self.register_tokens], dim=1)
        prefix = prefix.to(patches.dtype).expand(len(images), -1, -1)
        return torch.cat([prefix, patches + positions[:, 1:].to(patches.dtype)], dim=1)
