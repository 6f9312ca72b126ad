"""The vision transformer as training runs it. It differs from the plain one in three ways, none of them in its result.

1. Global and local crops share one matrix of tokens, so each linear layer is one large product.
2. Sequences that stochastic depth drops are not computed.
3. LayerScale is folded into the weights of the layer before it, which saves a pass over the tokens and their copy.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dinov2_win.fast_paths.attention import AttentionKernel, sdpa
from dinov2_win.fast_paths.packing import DropPathRows, PackedLayout, PutRows, TakeRows, drop_path_rows, pack, unpack
from dinov2_win.model.drop_path import Kept
from dinov2_win.model.layers import Block, LayerScale, Mlp, PatchEmbed, SwiGLU
from dinov2_win.model.vit import VisionTransformer


class PackedViT(VisionTransformer):
    """A `VisionTransformer` whose blocks are `PackedBlock`s."""

    def transform(self, sequences: list[Tensor], kept: list[Kept]) -> list[Tensor]:
        layout = tuple((batch.shape[0], batch.shape[1]) for batch in sequences)
        x = pack(sequences)
        sequences.clear()  # frees the unpacked copies
        rows = drop_path_rows(kept, layout, x)
        for block, attn_rows, mlp_rows in zip(self.blocks, rows[::2], rows[1::2], strict=True):
            x = block(x, layout, attn_rows, mlp_rows)
        return unpack(self.norm(x), layout)


class MatmulPatchEmbed(PatchEmbed):
    """Computes the convolution as one matrix product, which it is because patches do not overlap."""

    def forward(self, images: Tensor) -> Tensor:
        size = self.proj.kernel_size[0]
        tiles = images.unflatten(3, (-1, size)).unflatten(2, (-1, size))  # [B, C, rows, size, columns, size]
        patches = tiles.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)  # [B, N, C * size * size]
        weight, bias = (parameter.to(images.dtype) for parameter in self.proj.parameters())
        return F.linear(patches, weight.flatten(1), bias)


class PackedBlock(Block):
    """A `Block` on packed tokens [tokens, D]. `optimize_for_training` sets the attributes below."""

    attention_kernel: AttentionKernel = staticmethod(sdpa)
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = staticmethod(F.linear)
    activation_checkpointing = False  # keep only the block's input, and compute the rest again in backward
    recompute_activation_above: int | None = None  # bytes from which the same is done for the activation function

    def forward(  # type: ignore[override]
        self, x: Tensor, layout: PackedLayout, attn_rows: DropPathRows | None, mlp_rows: DropPathRows | None
    ) -> Tensor:
        if self.activation_checkpointing and torch.is_grad_enabled():
            return _checkpoint(self._both_branches, x, layout, attn_rows, mlp_rows)
        return self._both_branches(x, layout, attn_rows, mlp_rows)

    def _both_branches(
        self, x: Tensor, layout: PackedLayout, attn_rows: DropPathRows | None, mlp_rows: DropPathRows | None
    ) -> Tensor:
        attn_layout = attn_rows.layout if attn_rows else layout
        x = _add_branch(x, lambda tokens: self._attention_branch(tokens, attn_layout), attn_rows)
        return _add_branch(x, self._mlp_branch, mlp_rows)

    def _attention_branch(self, x: Tensor, layout: PackedLayout) -> Tensor:
        qkv = self._project(self.attn.qkv, self.norm1(x))
        mixed = []
        for batch in unpack(qkv, layout):  # sequences attend only to themselves, so each crop size has its own call
            q, k, v = batch.unflatten(2, (3, self.attn.num_heads, -1)).unbind(2)
            mixed.append(self.attention_kernel(q, k, v).flatten(2))
        return self._project_and_scale(self.attn.proj, self.ls1, pack(mixed))

    def _mlp_branch(self, x: Tensor) -> Tensor:
        if not isinstance(self.mlp, Mlp | SwiGLU):
            return self.ls2(self.mlp(self.norm2(x)))
        first_layer, activation, last_layer = self.mlp.children()

        def activate_and_project(hidden: Tensor) -> Tensor:
            return self._project_and_scale(last_layer, self.ls2, activation(hidden))

        hidden = self._project(first_layer, self.norm2(x))
        limit = self.recompute_activation_above
        if limit is not None and hidden.requires_grad and hidden.numel() * hidden.element_size() > limit:
            return _checkpoint(activate_and_project, hidden)
        return activate_and_project(hidden)

    def _project_and_scale(self, layer: nn.Module, layer_scale: nn.Module, x: Tensor) -> Tensor:
        """Return layer_scale(layer(x)). Since gamma * (W x + b) = (gamma W) x + gamma b, one product is enough."""
        if isinstance(layer_scale, LayerScale) and x.dtype != torch.float16:  # in fp16, gamma W would underflow
            return self._project(layer, x, layer_scale.gamma)
        return layer_scale(self._project(layer, x))

    def _project(self, layer: nn.Module, x: Tensor, gamma: Tensor | None = None) -> Tensor:
        assert isinstance(layer, nn.Linear)
        weight = layer.weight if gamma is None else layer.weight * gamma[:, None]
        if layer.bias is None:
            return self.linear(x, weight.to(x.dtype), None)
        bias = layer.bias if gamma is None else layer.bias * gamma
        return self.linear(x, weight.to(x.dtype), bias.to(x.dtype))


def _add_branch(x: Tensor, branch: Callable[[Tensor], Tensor], kept: DropPathRows | None) -> Tensor:
    """Return x + scale * branch(x) on the kept rows, and x on the others."""
    if kept is None:
        return x + branch(x)
    x, taken = TakeRows.apply(x, kept.rows)
    return PutRows.apply(x, kept.rows, torch.addcmul(taken, branch(taken), kept.scale))


def _checkpoint(function: Callable[..., Tensor], *args: object) -> Tensor:
    # Nothing inside a block draws random numbers, so there is no generator state to keep.
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
