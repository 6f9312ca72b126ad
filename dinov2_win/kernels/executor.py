"""The fast executor of a ViT's residual branches. It differs from the plain one in these ways, but not in its result.

1. Global and local crops share one matrix of tokens, so each linear layer is one large product.
2. Sequences that stochastic depth drops are not computed.
3. LayerScale and the factors of stochastic depth are folded into the layer before them, which saves their passes.
4. The weights of a branch are cast together.
5. The last branch runs only on the tokens that the losses use, which are about a tenth.

It sees any branch as norm, first layer, mix, last layer and LayerScale, and leaves the mix to the model.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from dinov2_win.kernels.attention import AttentionKernel, KernelLayout, sdpa
from dinov2_win.kernels.casting import WeightCaster
from dinov2_win.kernels.layer_scale import Folding, add_scaled_product_, scaled_linear
from dinov2_win.kernels.linear import OpenLinear
from dinov2_win.kernels.packing import (
    UNSCALED,
    DropPathRows,
    PackedLayout,
    Span,
    drop_path_rows,
    factor_column,
    pack,
    packed_layout,
    times_factors,
    unpack,
)
from dinov2_win.kernels.products import linear_with_fp16_sums
from dinov2_win.kernels.residual import add_to_rows, normalize_rows, normalize_then_add_, take_rows
from dinov2_win.kernels.rotation import PackedRotations
from dinov2_win.models.drop_path import BranchScales
from dinov2_win.models.layers import BatchLayout, Block, Branch, LayerNorm, LayerScale, Layout, MixingLayers
from dinov2_win.models.vit import Sequences, VisionTransformer
from dinov2_win.system.compilation import fusible, is_compiling
from dinov2_win.system.torch_private import foreach_norm


class PackedViT(VisionTransformer):
    """A `VisionTransformer` whose blocks are `PackedBlock`s."""

    def transform_last(self, sequences: list[Sequences], scales: BranchScales | None, count: int) -> list[list[Tensor]]:
        layout = _layout_of(sequences)
        return [unpack(x, layout) for x in self._transform_packed(sequences, layout, scales, count, wanted=None)]

    def transform_and_select(self, sequences: list[Sequences], scales: BranchScales | None, patches: Tensor) -> Tensor:
        layout = _layout_of(sequences)
        crop = patches // (layout.shapes[0][1] - self.first_patch)
        patch_rows = patches + (crop + 1) * self.first_patch  # skips the prefix of its own crop, and of earlier ones
        cls_rows = layout.starts[:-1]
        return self._transform_packed(sequences, layout, scales, count=1, wanted=torch.cat([cls_rows, patch_rows]))[0]

    def fit_fp16_sums(self) -> None:
        """Have the blocks keep their sums in fp16. Call this whenever the weights have changed. It waits for them."""
        blocks = cast(list[PackedBlock], list(self.blocks))
        gammas = [[own.gamma for own in block.children() if isinstance(own, LayerScale)] for block in blocks]
        all_gammas = [gamma.detach() for of_block in gammas for gamma in of_block]
        largest = iter(torch.stack(foreach_norm(all_gammas, math.inf)).tolist() if all_gammas else ())
        for block, of_block in zip(blocks, gammas, strict=True):
            block.linear = linear_with_fp16_sums
            block.folding = Folding.with_fp16_sums(max((next(largest) for _ in of_block), default=1))

    def _transform_packed(
        self,
        sequences: list[Sequences],
        layout: PackedLayout,
        scales: BranchScales | None,
        count: int,
        wanted: Tensor | None,
    ) -> list[Tensor]:
        x = pack([own.tokens for own in sequences])
        tables = [own.rotations for own in sequences if own.rotations is not None]
        rotations = PackedRotations(tables, layout) if tables else None
        sequences.clear()  # frees the unpacked copies
        rows = drop_path_rows(scales, layout, x) if scales else [None] * (2 * len(self.blocks))
        outputs = []
        for index, block in enumerate(self.blocks):
            blocks_left = len(self.blocks) - 1 - index
            attn_rows, mlp_rows = rows[2 * index : 2 * index + 2]
            rotation = rotations.of_block(index, attn_rows.rows if attn_rows else None) if rotations else None
            x = block(x, layout, attn_rows, mlp_rows, None if blocks_left else wanted, rotation)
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
    """A `Block` on packed tokens [tokens, D], which it may overwrite. `optimize` sets the attributes."""

    caster: WeightCaster
    attention_kernel: AttentionKernel = staticmethod(sdpa)
    linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = staticmethod(F.linear)
    folding: Folding | None = Folding()  # Without one, `linear` runs the last layers too.
    activation_checkpointing = False  # keep only each branch's input, and compute the rest again in backward
    recompute_mix_above: int | None = None  # bytes from which the same is done for a tokenwise mix

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        layout: PackedLayout,
        attn_rows: DropPathRows | None,
        mlp_rows: DropPathRows | None,
        wanted: Tensor | None,
        rotation: Tensor | None,
    ) -> Tensor:
        """Return the `wanted` rows of the block's output, or else all. The `rotation` is that of the `attn_rows`."""
        # Only the first branch looks at the layout.
        kept_layout = KernelLayout(attn_rows.layout if attn_rows else layout, self.attention_kernel, rotation)
        mixing, tokenwise = self.branches()
        x = self._add_branch(x, mixing, kept_layout, attn_rows)
        if wanted is None:
            return self._add_branch(x, tokenwise, kept_layout, mlp_rows)

        wanted_x = x.index_select(0, wanted)
        if mlp_rows is None:
            return self._add_branch(wanted_x, tokenwise, kept_layout, None)
        # Few rows are left, so the dropped ones are computed too, and scaled by 0.
        factors = x.new_zeros(len(x), 1).index_copy_(0, mlp_rows.rows, factor_column(mlp_rows.spans, x))[wanted]
        wanted_x, output = self._run_or_recompute(wanted_x, tokenwise, kept_layout, None, UNSCALED)
        return torch.addcmul(wanted_x, output, factors)

    def _add_branch(self, x: Tensor, branch: Branch, layout: Layout, kept: DropPathRows | None) -> Tensor:
        """Return x + factor * branch(x) on the kept rows, and x on the others."""
        # A network in training rounds alike with and without gradients, so that KoLeo can recognize exact duplicates.
        is_teacher = not (self.training or torch.is_grad_enabled())
        has_fp32_sums = self.folding is not None and not self.folding.has_fp16_sums
        if is_teacher and kept is None and has_fp32_sums and _is_open(branch):
            return self._add_in_place(x, branch, layout)
        rows, spans = (kept.rows, kept.spans) if kept else (None, UNSCALED)
        x, output = self._run_or_recompute(x, branch, layout, rows, spans)
        return add_to_rows(x, rows, output)

    def _add_in_place(self, x: Tensor, branch: Branch, layout: Layout) -> Tensor:
        """Without a backward pass, the last product can add to x as it writes. So only its bias needs a pass."""
        weights = self._cast(x.dtype, branch)
        gamma = x.new_ones(x.shape[1]) if weights.gamma is None else weights.gamma
        offset = None if weights.last_bias is None else weights.last_bias * gamma
        normalized = normalize_then_add_(x, offset, weights.norm_weight, weights.norm_bias, branch.norm.eps)
        hidden = self._first_layer(normalized, branch, weights)
        del normalized
        return add_scaled_product_(x, self._mix(hidden, branch, weights, layout), weights.last_weight, gamma)

    def _run_or_recompute(
        self, x: Tensor, branch: Branch, layout: Layout, rows: Tensor | None, spans: Sequence[Span]
    ) -> tuple[Tensor, Tensor]:
        """Return what is to be used in the place of x from now on, and factor * branch(x[rows])."""
        if not (self.activation_checkpointing and torch.is_grad_enabled()):
            return self._run(x, branch, layout, rows, spans)
        x, taken = take_rows(x, rows)
        return x, _checkpoint(lambda own: self._run(own, branch, layout, None, spans)[1], taken)

    def _run(
        self, x: Tensor, branch: Branch, layout: Layout, rows: Tensor | None, spans: Sequence[Span]
    ) -> tuple[Tensor, Tensor]:
        norm, body, _ = branch
        if not _is_open(branch):
            x, taken = take_rows(x, rows)
            return x, times_factors(branch.output(taken, layout), spans)

        weights = self._cast(x.dtype, branch)
        x, normalized = normalize_rows(x, rows, weights.norm_weight, weights.norm_bias, norm.eps)
        hidden = self._first_layer(normalized, branch, weights)
        del normalized  # Without a backward pass, this frees it.

        def mix_and_project(hidden: Tensor) -> Tensor:
            return self._project(self._mix(hidden, branch, weights, layout), weights, spans)

        limit = self.recompute_mix_above if body.is_tokenwise else None
        is_recomputed = limit is not None and hidden.requires_grad and hidden.numel() * hidden.element_size() > limit
        return x, _checkpoint(mix_and_project, hidden) if is_recomputed else mix_and_project(hidden)

    def _first_layer(self, normalized: Tensor, branch: Branch, weights: BranchWeights) -> Tensor:
        bias = None if _mix_is_compiled(branch) else weights.first_bias
        first, _ = _ends_of(branch)
        return first.with_other_gradients(self.linear(normalized, weights.first_weight, bias), normalized)

    def _mix(self, hidden: Tensor, branch: Branch, weights: BranchWeights, layout: Layout) -> Tensor:
        body = cast(MixingLayers, branch.body)
        return _bias_and_mix(hidden, weights.first_bias, body) if _mix_is_compiled(branch) else body.mix(hidden, layout)

    def _project(self, x: Tensor, weights: BranchWeights, spans: Sequence[Span]) -> Tensor:
        """Run a branch's last layer, and apply gamma and the factors."""
        weight, bias, gamma = weights.last_weight, weights.last_bias, weights.gamma
        if gamma is None:
            return times_factors(self.linear(x, weight, bias), spans)
        if self.folding:
            return scaled_linear(x, weight, bias, gamma, spans, self.folding)
        return times_factors(self.linear(x, weight * gamma[:, None], None if bias is None else bias * gamma), spans)

    def _cast(self, dtype: torch.dtype, branch: Branch) -> BranchWeights:
        norm, _, scale = branch
        first, last = _ends_of(branch)
        gamma = scale.gamma if isinstance(scale, LayerScale) else None
        matrices = (first.effective_weight(dtype), last.effective_weight(dtype))
        stored = BranchWeights(norm.weight, norm.bias, *matrices, first.bias, last.bias, gamma)
        present = {name: weight for name, weight in zip(BranchWeights._fields, stored) if weight is not None}
        # A block is recomputed because memory is short, so it keeps no copies either.
        copies = self.caster.cast(list(present.values()), dtype, may_keep=not self.activation_checkpointing)
        weights = BranchWeights(**dict(zip(present, copies)))
        if weights.first_bias is None:
            return weights
        return weights._replace(first_bias=first.effective_bias(weights.first_bias))


def _is_open(branch: Branch) -> bool:
    """Return whether the weights of a branch's layers say all that they compute."""
    norm, body, scale = branch
    has_open_ends = isinstance(body, MixingLayers) and all(isinstance(layer, OpenLinear) for layer in body.ends())
    return has_open_ends and type(norm) is LayerNorm and type(scale) in (LayerScale, nn.Identity)


def _ends_of(branch: Branch) -> tuple[OpenLinear, OpenLinear]:
    return cast(tuple[OpenLinear, OpenLinear], cast(MixingLayers, branch.body).ends())


def _mix_is_compiled(branch: Branch) -> bool:
    return is_compiling() and cast(MixingLayers, branch.body).is_tokenwise


@fusible
def _bias_and_mix(hidden: Tensor, bias: Tensor | None, body: MixingLayers) -> Tensor:
    """The first layer's bias is added here, so that one kernel takes the gradients of both the mix and the bias."""
    return body.mix(hidden if bias is None else hidden + bias, BatchLayout())


def _layout_of(sequences: list[Sequences]) -> PackedLayout:
    shapes = tuple((tokens.shape[0], tokens.shape[1]) for tokens, _ in sequences)
    return packed_layout(shapes, sequences[0].tokens.device)


def _checkpoint(function: Callable[..., Tensor], *args: object) -> Tensor:
    # Nothing inside a block draws random numbers, so there is no generator state to keep.
    return checkpoint(function, *args, use_reentrant=False, preserve_rng_state=False)
