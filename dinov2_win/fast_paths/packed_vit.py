"""The vision transformer as training runs it. It differs from the plain one in these ways, but not in its result.

1. Global and local crops share one matrix of tokens, so each linear layer is one large product.
2. Sequences that stochastic depth drops are not computed.
3. LayerScale is folded into the weights of the layer before it, which saves a pass over the tokens and their copy.
4. The weights of a branch are cast together.
5. The last feed-forward layer runs only on the tokens that the losses use, which are about a tenth.
6. An adapter is merged into its layer's weight, and its gradients are taken directly.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dinov2_win.fast_paths.attention import AttentionKernel, sdpa
from dinov2_win.fast_paths.casting import WeightCaster
from dinov2_win.fast_paths.layer_scale import scaled_linear
from dinov2_win.fast_paths.low_rank import merged_weight, with_adapter_gradients
from dinov2_win.fast_paths.packing import (
    DropPathRows,
    PackedLayout,
    PutRows,
    TakeRows,
    drop_path_rows,
    pack,
    packed_layout,
    unpack,
)
from dinov2_win.model.adapters import AdaptedQKV, LowRankAdapter
from dinov2_win.model.drop_path import BranchScales
from dinov2_win.model.layers import Block, LayerScale, Mlp, PatchEmbed, SwiGLU
from dinov2_win.model.vit import VisionTransformer

# Maps tokens to a residual branch's output, and to its LayerScale if that is still to be applied.
Branch = Callable[[Tensor], tuple[Tensor, Tensor | None]]


class PackedViT(VisionTransformer):
    """A `VisionTransformer` whose blocks are `PackedBlock`s."""

    def transform(self, sequences: list[Tensor], scales: BranchScales | None) -> list[Tensor]:
        layout = _layout_of(sequences)
        return unpack(self._transform_packed(sequences, layout, scales, wanted=None), layout)

    def transform_and_select(self, sequences: list[Tensor], scales: BranchScales | None, patches: Tensor) -> Tensor:
        layout = _layout_of(sequences)
        crop = patches // (sequences[0].shape[1] - self.first_patch)
        patch_rows = patches + (crop + 1) * self.first_patch  # skips the prefix of its own crop, and of earlier ones
        cls_rows = layout.starts[:-1]
        return self._transform_packed(sequences, layout, scales, wanted=torch.cat([cls_rows, patch_rows]))

    def _transform_packed(
        self, sequences: list[Tensor], layout: PackedLayout, scales: BranchScales | None, wanted: Tensor | None
    ) -> Tensor:
        x = pack(sequences)
        sequences.clear()  # frees the unpacked copies
        rows = drop_path_rows(scales, layout, x) if scales else [None] * (2 * len(self.blocks))
        last_block = self.blocks[-1]
        for block, attn_rows, mlp_rows in zip(self.blocks, rows[::2], rows[1::2], strict=True):
            x = block(x, layout, attn_rows, mlp_rows, wanted if block is last_block else None)
        return self.norm(x)


class MatmulPatchEmbed(PatchEmbed):
    """Computes the convolution as one matrix product, which it is because patches do not overlap."""

    def forward(self, images: Tensor) -> Tensor:
        size = self.proj.kernel_size[0]
        tiles = images.unflatten(3, (-1, size)).unflatten(2, (-1, size))  # [B, C, rows, size, columns, size]
        patches = tiles.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)  # [B, N, C * size * size]
        weight, bias = (parameter.to(images.dtype) for parameter in self.proj.parameters())
        return F.linear(patches, weight.flatten(1), bias)


class BranchWeights(NamedTuple):
    """Both branches of a block are gamma * last(mix(first(norm(x)))), where `mix` is attention or an activation."""

    norm_weight: Tensor
    norm_bias: Tensor
    first_weight: Tensor
    last_weight: Tensor
    first_bias: Tensor | None = None
    last_bias: Tensor | None = None
    gamma: Tensor | None = None


class PackedBlock(Block):
    """A `Block` on packed tokens [tokens, D], which it may overwrite. `optimize_for_training` sets the attributes."""

    caster: WeightCaster
    attention_kernel: AttentionKernel = staticmethod(sdpa)
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = staticmethod(F.linear)
    activation_checkpointing = False  # keep only each branch's input, and compute the rest again in backward
    recompute_activation_above: int | None = None  # bytes from which the same is done for the activation function

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        layout: PackedLayout,
        attn_rows: DropPathRows | None,
        mlp_rows: DropPathRows | None,
        wanted: Tensor | None,
    ) -> Tensor:
        """Return the `wanted` rows of the block's output, or else all."""
        attention = functools.partial(self._attention_branch, layout=attn_rows.layout if attn_rows else layout)
        x = self._add_branch(x, attention, attn_rows)
        if wanted is None:
            return self._add_branch(x, self._mlp_branch, mlp_rows)

        wanted_x = x.index_select(0, wanted)
        if mlp_rows is None:
            return self._add_branch(wanted_x, self._mlp_branch, None)
        # Few rows are left, so the dropped ones are computed too, and scaled by 0.
        scale = x.new_zeros(len(x), 1).index_copy_(0, mlp_rows.rows, mlp_rows.scale)[wanted]
        return torch.addcmul(wanted_x, self._scaled(self._mlp_branch, wanted_x), scale)

    def _add_branch(self, x: Tensor, branch: Branch, kept: DropPathRows | None) -> Tensor:
        """Return x + scale * branch(x) on the kept rows, and x on the others."""
        if kept is not None:
            x, taken = TakeRows.apply(x, kept.rows)
            return PutRows.apply(x, kept.rows, torch.addcmul(taken, self._scaled(branch, taken), kept.scale))
        # A network in training rounds alike with and without gradients, so that KoLeo can recognize exact duplicates.
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return x + self._scaled(branch, x)
        output, gamma = branch(x)
        return x.add_(output) if gamma is None else x.addcmul_(output, gamma)

    def _scaled(self, branch: Branch, x: Tensor) -> Tensor:
        """Return a branch's output with its LayerScale."""

        def run(x: Tensor) -> Tensor:
            output, gamma = branch(x)
            return output if gamma is None else output * gamma

        return _checkpoint(run, x) if self.activation_checkpointing and torch.is_grad_enabled() else run(x)

    def _attention_branch(self, x: Tensor, layout: PackedLayout) -> tuple[Tensor, Tensor | None]:
        weights = self._cast(x.dtype, self.norm1, self.attn.qkv, self.attn.proj, self.ls1)
        normalized = self._normalize(x, weights)
        qkv = self.linear(normalized, weights.first_weight, weights.first_bias)
        if isinstance(self.attn.qkv, AdaptedQKV) and isinstance(self.attn.qkv.adapter, LowRankAdapter):
            qkv = with_adapter_gradients(qkv, normalized, self.attn.qkv.adapter)
        del normalized  # Without a backward pass, this frees it.
        mixed = self.attention_kernel(qkv.view(len(x), 3, self.attn.num_heads, -1), layout).flatten(1)
        return self._project(mixed, weights), self._gamma_left(weights)

    def _mlp_branch(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if not isinstance(self.mlp, Mlp | SwiGLU):
            return self.ls2(self.mlp(self.norm2(x))), None
        first_layer, activation, last_layer = self.mlp.children()
        weights = self._cast(x.dtype, self.norm2, first_layer, last_layer, self.ls2)

        def activate_and_project(hidden: Tensor) -> Tensor:
            return self._project(activation(hidden), weights)

        hidden = self.linear(self._normalize(x, weights), weights.first_weight, weights.first_bias)
        limit = self.recompute_activation_above
        if limit is not None and hidden.requires_grad and hidden.numel() * hidden.element_size() > limit:
            return _checkpoint(activate_and_project, hidden), self._gamma_left(weights)
        return activate_and_project(hidden), self._gamma_left(weights)

    def _project(self, x: Tensor, weights: BranchWeights) -> Tensor:
        """Run a branch's last layer. In training that includes gamma, since gamma (W x + b) = (gamma W) x + gamma b."""
        weight, bias, gamma = weights.last_weight, weights.last_bias, weights.gamma
        if gamma is None or not self.training:
            return self.linear(x, weight, bias)
        if x.dtype == torch.float16:
            return scaled_linear(x, weight, bias, gamma)
        return self.linear(x, weight * gamma[:, None], None if bias is None else bias * gamma)

    def _gamma_left(self, weights: BranchWeights) -> Tensor | None:
        """Return the LayerScale that `_project` has not applied. In a teacher, the residual sum does it for nothing."""
        return None if self.training else weights.gamma

    def _normalize(self, x: Tensor, weights: BranchWeights) -> Tensor:
        return F.layer_norm(x, x.shape[1:], weights.norm_weight, weights.norm_bias, self.norm1.eps)

    def _cast(
        self, dtype: torch.dtype, norm: nn.LayerNorm, first: nn.Module, last: nn.Module, layer_scale: nn.Module
    ) -> BranchWeights:
        assert isinstance(first, nn.Linear) and isinstance(last, nn.Linear)
        gamma = layer_scale.gamma if isinstance(layer_scale, LayerScale) else None
        first_weight = merged_weight(first, dtype) if isinstance(first, AdaptedQKV) else first.weight
        stored = BranchWeights(norm.weight, norm.bias, first_weight, last.weight, first.bias, last.bias, gamma)
        present = {name: weight for name, weight in zip(BranchWeights._fields, stored) if weight is not None}
        # A block is recomputed because memory is short, so it keeps no copies either.
        cast = self.caster.cast(list(present.values()), dtype, may_keep=not self.activation_checkpointing)
        return BranchWeights(**dict(zip(present, cast)))


def _layout_of(sequences: list[Tensor]) -> PackedLayout:
    return packed_layout(tuple((batch.shape[0], batch.shape[1]) for batch in sequences), sequences[0].device)


def _checkpoint(function: Callable[..., Tensor], *args: object) -> Tensor:
    # Nothing inside a block draws random numbers, so there is no generator state to keep.
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
