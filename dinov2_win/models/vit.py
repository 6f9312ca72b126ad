"""The vision transformer (Dosovitskiy et al., 2021), with registers (Darcet et al., 2024).

An image becomes a sequence of tokens: the class token, then any registers, then one token for each patch.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dinov2_win.models.architecture import Architecture
from dinov2_win.models.drop_path import BranchScales, draw_branch_scales
from dinov2_win.models.layers import BatchLayout, Block, LayerNorm, PatchEmbed, draw_normal_
from dinov2_win.models.rotary import rotation_tables
from dinov2_win.system.transfer import upload


class Sequences(NamedTuple):
    """The first block's input, for a batch of images of one size."""

    tokens: Tensor  # [B, N, D]
    rotations: Tensor | None  # [blocks, N, 2, head_dim / 2], if positions are rotary

    def layout(self, block: int) -> BatchLayout:
        """Return the layout in which the block of this number sees the tokens."""
        return BatchLayout(None if self.rotations is None else self.rotations[block])


class Blocks(nn.Sequential):
    """The blocks, which map tokens [B, N, D] to others."""

    def forward(self, tokens: Tensor, rotations: Tensor | None = None) -> Tensor:
        sequences = Sequences(tokens, rotations)
        for index, block in enumerate(self):
            tokens = block(tokens, layout=sequences.layout(index))
        return tokens


class VisionTransformer(nn.Module):
    """The backbone. It takes normalized images [B, C, H, W] whose sides are multiples of the patch size."""

    preprocess: Callable[..., Tensor]  # `load_backbone` sets it, from what the weights say of their images.
    # In training, this may give each block's factor on the rotary coordinates, for an image with so many patches.
    rescalings: Callable[[int], tuple[float, ...]] | None = None

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        dim = arch.embed_dim
        num_registers = arch.num_register_tokens
        self.arch = arch
        self.first_patch = 1 + num_registers  # the position of the first patch token in a sequence

        token_std = 0.02 if arch.rope_base else 1e-6  # Without a position, a token needs a start of its own.
        self.cls_token = _normal_parameter(1, 1, dim, std=token_std)
        self.pos_embed = None if arch.rope_base else _normal_parameter(1, 1 + arch.grid**2, dim, std=0.02)
        self.register_tokens = _normal_parameter(1, num_registers, dim, std=token_std) if num_registers else None
        self.mask_token = nn.Parameter(torch.zeros(1, dim))
        self.patch_embed = PatchEmbed(arch)
        self.blocks = Blocks(*(Block(arch) for _ in range(arch.depth)))
        self.norm = LayerNorm(dim, arch.norm_eps)

    def forward(self, images: Tensor) -> Tensor:
        """Return the class tokens [B, D], which describe whole images."""
        return self._tokens(images)[:, 0]

    def patch_features(self, images: Tensor) -> Tensor:
        """Return the patch tokens [B, H / patch, W / patch, D], which describe places in the images."""
        tokens = self._tokens(images)
        rows = images.shape[2] // self.arch.patch_size
        return tokens[:, self.first_patch :].unflatten(1, (rows, -1))

    def last_layers(self, images: Tensor, count: int) -> list[Tensor]:
        """Return the outputs [B, N, D] of the last `count` blocks, earliest first, each through the final norm."""
        return [tokens for (tokens,) in self.transform_last(self.prepare_crops([images], None), None, count)]

    def class_attention(self, images: Tensor) -> Tensor:
        """Return the attention [B, heads, patches] that the class token pays to the patches in the last block."""
        (sequences,) = self.prepare_crops([images], None)
        x = self.blocks[:-1](*sequences)
        last = cast(Block, self.blocks[-1])
        watched = WatchedLayout(sequences.layout(-1))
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

    def transform(self, sequences: list[Sequences], scales: BranchScales | None) -> list[Tensor]:
        """Run each batch of `sequences` through the blocks and the final norm. `scales` apply stochastic depth."""
        return self.transform_last(sequences, scales, count=1)[0]

    def transform_last(self, sequences: list[Sequences], scales: BranchScales | None, count: int) -> list[list[Tensor]]:
        """Return what `transform` would after each of the last `count` blocks, earliest first."""
        outputs = []
        batches = [own.tokens for own in sequences]
        for index, block in enumerate(self.blocks):
            factors: list[Iterable[Tensor]] = [()] * len(sequences)
            if scales is not None:  # [2, B, 1, 1] for each batch
                factors = [batches[0].new_tensor(own[2 * index : 2 * index + 2, :, None, None]) for own in scales]
            layouts = [own.layout(index) for own in sequences]
            batches = [block(x, *own, layout=layout) for x, own, layout in zip(batches, factors, layouts, strict=True)]
            if index >= len(self.blocks) - count:
                outputs.append([self.norm(x) for x in batches])
        return outputs

    def transform_and_select(self, sequences: list[Sequences], scales: BranchScales | None, patches: Tensor) -> Tensor:
        """Return some rows [*, D] of `transform`: all class tokens, and then `patches` of the first batch.

        The patches are counted through all sequences of that batch.
        """
        tokens = self.transform(sequences, scales)
        patch_tokens = tokens[0][:, self.first_patch :].flatten(0, 1)[patches]
        return torch.cat([*(batch[:, 0] for batch in tokens), patch_tokens])

    def prepare_crops(self, crops: Sequence[Tensor], masks: Tensor | None) -> list[Sequences]:
        """Return the blocks' input for each batch in `crops`. The `masks` belong to the first."""
        return [
            Sequences(self.prepare_tokens(images, None if index else masks), self._rotations(images))
            for index, images in enumerate(crops)
        ]

    def prepare_tokens(self, images: Tensor, masks: Tensor | None = None) -> Tensor:
        """Return the input [B, N, D] of the first block. Where `masks` is true, the mask token replaces the patch."""
        height, width = images.shape[2:]
        patch_size = self.arch.patch_size
        if height % patch_size or width % patch_size:
            raise ValueError(f"Image sides ({height}, {width}) must be multiples of the patch size {patch_size}.")

        patches = self.patch_embed(images)
        if masks is not None:
            patches = torch.where(masks[..., None], self.mask_token.to(patches.dtype), patches)
        prefix: Tensor = self.cls_token
        if self.pos_embed is not None:
            positions = resize_positions(self.pos_embed, self.arch, height // patch_size, width // patch_size)
            patches = patches + positions[:, 1:].to(patches.dtype)
            prefix = prefix + positions[:, :1]

        if self.register_tokens is not None:  # registers have no position
            prefix = torch.cat([prefix, self.register_tokens], dim=1)
        prefix = prefix.to(patches.dtype).expand(images.shape[0], -1, -1)
        return torch.cat([prefix, patches], dim=1)

    def _tokens(self, images: Tensor) -> Tensor:
        (sequences,) = self.prepare_crops([images], None)
        return self.norm(self.blocks(*sequences))

    def _rotations(self, images: Tensor) -> Tensor | None:
        if not self.arch.rope_base:
            return None
        rows, columns = (int(side) // self.arch.patch_size for side in images.shape[2:])
        rescalings = self.rescalings(rows * columns) if self.rescalings else (1.0,)
        tables = upload(rotation_tables(self.arch, rows, columns, rescalings), images.device)
        return tables.to(images).expand(self.arch.depth, -1, -1, -1)


class WatchedLayout:
    """Keeps what was last attended to. Without a `plain` layout, the tokens have no positions."""

    qkv: Tensor

    def __init__(self, plain: BatchLayout | None = None) -> None:
        self._plain = plain

    def rotate(self, qkv: Tensor) -> Tensor:
        return self._plain.rotate(qkv) if self._plain else qkv

    def attend(self, qkv: Tensor) -> Tensor:
        self.qkv = qkv
        return BatchLayout().attend(qkv)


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
