"""The fast executor of a ViT's residual branches. It differs from the plain one in these ways, but not in its result.

1. Global and local crops share one matrix of tokens, so each linear layer is one large product.
2. Sequences that stochastic depth drops are not computed.
3. LayerScale is folded into the weights of the layer before it, which saves a pass over the tokens and their copy.
4. The weights of a branch are cast together.
5. The last branch runs only on the tokens that the losses use, which are about a tenth.

It sees any branch as norm, first layer, mix, last layer and LayerScale, and leaves the mix to the model.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dinov2_win.kernels.attention import AttentionKernel, KernelLayout, sdpa
from dinov2_win.kernels.casting import WeightCaster
from dinov2_win.kernels.layer_scale import scaled_linear
from dinov2_win.kernels.linear import OpenLinear
from dinov2_win.kernels.packing import (
    DropPathRows,
    PackedLayout,
    PutRows,
    TakeRows,
    drop_path_rows,
    pack,
    packed_layout,
    unpack,
)
from dinov2_win.models.drop_path import BranchScales
from dinov2_win.models.layers import Block, Branch, LayerNorm, LayerScale, Layout, MixingLayers
from dinov2_win.models.vit import VisionTransformer

# Maps tokens to a residual branch's output, and to its LayerScale if that is still to be applied.
BranchFunction = Callable[[Tensor], tuple[Tensor, Tensor | None]]


class PackedViT(VisionTransformer):
    """A `VisionTransformer` whose blocks are `PackedBlock`s."""

    def transform_last(self, sequences: list[Tensor], scales: BranchScales | None, count: int) -> list[list[Tensor]]:
        layout = _layout_of(sequences)
        return [unpack(x, layout) for x in self._transform_packed(sequences, layout, scales, count, wanted=None)]

    def transform_and_select(self, sequences: list[Tensor], scales: BranchScales | None, patches: Tensor) -> Tensor:
        layout = _layout_of(sequences)
        crop = patches // (sequences[0].shape[1] - self.first_patch)
        patch_rows = patches + (crop + 1) * self.first_patch  # skips the prefix of its own crop, and of earlier ones
        cls_rows = layout.starts[:-1]
        return self._transform_packed(sequences, layout, scales, count=1, wanted=torch.cat([cls_rows, patch_rows]))[0]

    def _transform_packed(
        self,
        sequences: list[Tensor],
        layout: PackedLayout,
        scales: BranchScales | None,
        count: int,
        wanted: Tensor | None,
    ) -> list[Tensor]:
        x = pack(sequences)
        sequences.clear()  # frees the unpacked copies
        rows = drop_path_rows(scales, layout, x) if scales else [None] * (2 * len(self.blocks))
        outputs = []
        for index, block in enumerate(self.blocks):
            blocks_left = len(self.blocks) - 1 - index
            x = block(x, layout, rows[2 * index], rows[2 * index + 1], None if blocks_left else wanted)
            if blocks_left < count:  # The norm saves its input, which the next block would overwrite unnoticed.
                outputs.append(self.norm(x.clone() if blocks_left else x))
        return outputs


class BranchWeights(NamedTuple):
    """The weights of gamma * last(mix(first(norm(x))))."""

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
    recompute_mix_above: int | None = None  # bytes from which the same is done for a tokenwise mix

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        layout: PackedLayout,
        attn_rows: DropPathRows | None,
        mlp_rows: DropPathRows | None,
        wanted: Tensor | None,
    ) -> Tensor:
        """Return the `wanted` rows of the block's output, or else all."""
        # Only the first branch looks at the layout.
        kept_layout = KernelLayout(attn_rows.layout if attn_rows else layout, self.attention_kernel)
        mixing, tokenwise = (functools.partial(self._run, branch, kept_layout) for branch in self.branches())
        x = self._add_branch(x, mixing, attn_rows)
        if wanted is None:
            return self._add_branch(x, tokenwise, mlp_rows)

        wanted_x = x.index_select(0, wanted)
        if mlp_rows is None:
            return self._add_branch(wanted_x, tokenwise, None)
        # Few rows are left, so the dropped ones are computed too, and scaled by 0.
        scale = x.new_zeros(len(x), 1).index_copy_(0, mlp_rows.rows, mlp_rows.scale)[wanted]
        return torch.addcmul(wanted_x, self._scaled(tokenwise, wanted_x), scale)

    def _add_branch(self, x: Tensor, branch: BranchFunction, kept: DropPathRows | None) -> Tensor:
        """Return x + scale * branch(x) on the kept rows, and x on the others."""
        if kept is not None:
            x, taken = TakeRows.apply(x, kept.rows)
            return PutRows.apply(x, kept.rows, torch.addcmul(taken, self._scaled(branch, taken), kept.scale))
        # A network in training rounds alike with and without gradients, so that KoLeo can recognize exact duplicates.
        if self.training or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return x + self._scaled(branch, x)
        output, gamma = branch(x)
        return x.add_(output) if gamma is None else x.addcmul_(output, gamma)

    def _scaled(self, branch: BranchFunction, x: Tensor) -> Tensor:
        """Return a branch's output with its LayerScale."""

        def run(x: Tensor) -> Tensor:
            output, gamma = branch(x)
            return output if gamma is None else output * gamma

        return _checkpoint(run, x) if self.activation_checkpointing and torch.is_grad_enabled() else run(x)

    def _run(self, branch: Branch, layout: Layout, x: Tensor) -> tuple[Tensor, Tensor | None]:
        norm, body, scale = branch
        if not isinstance(body, MixingLayers):
            return scale(body(norm(x))), None
        first, last = body.ends()
        is_usual = type(norm) is LayerNorm and type(scale) in (LayerScale, nn.Identity)
        if not (is_usual and isinstance(first, OpenLinear) and isinstance(last, OpenLinear)):
            return scale(body(norm(x), layout)), None  # The weights of other layers may not say all that they compute.

        weights = self._cast(x.dtype, norm, first, last, scale)
        normalized = F.layer_norm(x, x.shape[1:], weights.norm_weight, weights.norm_bias, norm.eps)
        hidden = self.linear(normalized, weights.first_weight, weights.first_bias)
        hidden = first.with_other_gradients(hidden, normalized)
        del normalized  # Without a backward pass, this frees it.

        def mix_and_project(hidden: Tensor) -> Tensor:
            return self._project(body.mix(hidden, layout), weights)

        limit = self.recompute_mix_above if body.is_tokenwise else None
        is_recomputed = limit is not None and hidden.requires_grad and hidden.numel() * hidden.element_size() > limit
        output = _checkpoint(mix_and_project, hidden) if is_recomputed else mix_and_project(hidden)
        # `_project` has applied the LayerScale in training. In a teacher, the residual sum does it for nothing.
        return output, None if self.training else weights.gamma

    def _project(self, x: Tensor, weights: BranchWeights) -> Tensor:
        """Run a branch's last layer. In training that includes gamma, since gamma (W x + b) = (gamma W) x + gamma b."""
        weight, bias, gamma = weights.last_weight, weights.last_bias, weights.gamma
        if gamma is None or not self.training:
            return self.linear(x, weight, bias)
        if x.dtype == torch.float16:
            return scaled_linear(x, weight, bias, gamma)
        return self.linear(x, weight * gamma[:, None], None if bias is None else bias * gamma)

    def _cast(
        self, dtype: torch.dtype, norm: nn.LayerNorm, first: OpenLinear, last: OpenLinear, scale: nn.Module
    ) -> BranchWeights:
        gamma = scale.gamma if isinstance(scale, LayerScale) else None
        matrices = (first.effective_weight(dtype), last.effective_weight(dtype))
        stored = BranchWeights(norm.weight, norm.bias, *matrices, first.bias, last.bias, gamma)
        present = {name: weight for name, weight in zip(BranchWeights._fields, stored) if weight is not None}
        # A block is recomputed because memory is short, so it keeps no copies either.
        cast = self.caster.cast(list(present.values()), dtype, may_keep=not self.activation_checkpointing)
        return BranchWeights(**dict(zip(present, cast)))


def _layout_of(sequences: list[Tensor]) -> PackedLayout:
    return packed_layout(tuple((batch.shape[0], batch.shape[1]) for batch in sequences), sequences[0].device)


def _checkpoint(function: Callable[..., Tensor], *args: object) -> Tensor:
    # Nothing inside a block draws random numbers, so there is no generator state to keep.
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
