"""An estimate of one rank's peak memory. `scripts/check_planner.py` holds it to what the CUDA allocator counts.

The peak is what a rank holds all the time, plus the largest of a few phases. All sizes are in bytes.
"""

import math

import torch

from dinov2_win.data.transforms.preprocessing import Preprocessing
from dinov2_win.evaluation.features import Resources
from dinov2_win.methods.costs import FP32, Sizes
from dinov2_win.models.architecture import Architecture
from dinov2_win.parallel.fsdp import PENDING_REDUCTIONS, blocks_in_a_unit
from dinov2_win.parallel.planner.plan import Candidate
from dinov2_win.parallel.planner.workload import Workload, count_values

_CUBLAS_WORKSPACES = 17 << 20  # one for the main thread and one for autograd's
_WIRE_BUFFERS = 64 << 20  # in which gradients are cast for the link, and added up
_ATTENTION_TILE = 64  # queries
_AUGMENTATION_COPIES = 4  # of a micro-batch's crops in fp32, while their hue is turned


class MemoryModel:
    """Estimates the peak of a workload under any `Candidate`."""

    def __init__(self, work: Workload, dtype: torch.dtype, device_type: str, attention: str = "packed") -> None:
        self._work = work
        self._config = work.config
        self._arch = work.arch
        self._dtype = dtype
        self._device_type = device_type
        self._attention = attention
        self._ffn_width = _ffn_width(work.arch)

    def peak(self, candidate: Candidate) -> int:
        """Return the most that a rank holds during a run."""
        work = self._work
        state = FP32 * (work.trained_copies * work.held_parameters(candidate.strategy) + work.untrained_parameters)
        workspaces = 0
        if self._device_type == "cuda":
            workspaces = _CUBLAS_WORKSPACES + (_WIRE_BUFFERS if work.ranks > 1 else 0)
        ddp_buckets = self._ddp_buckets(candidate.strategy)
        return int(state + workspaces + ddp_buckets + max(*self.phases(candidate).values(), self._knn()))

    def phases(self, candidate: Candidate) -> dict[str, float]:
        """Return what a training step adds, at each of its high points."""
        work = self._work
        strategy = candidate.strategy
        passes = work.passes(candidate.images_per_forward)
        images = passes[0]
        # While a step uses a network, it has a whole copy of what is sharded, in the compute dtype.
        gathered = 0 if strategy == "fsdp_full" else self._dtype.itemsize * work.sharded_parameters[strategy]
        is_short = candidate.recomputed_blocks == self._arch.depth
        casts_heads = self._dtype != torch.float32 and strategy == "ddp"
        own = work.method.footprint(Sizes(work.images, images, self._device_type, self._dtype, is_short, casts_heads))
        whole_step = self._crops(work.images) + own.targets + gathered

        gradients = self._gradients(strategy, len(passes))
        earlier_gradients = gradients if len(passes) > 1 else 0
        casts = self._casts(candidate)
        saved = casts + self._saved_by_backbone(candidate.recomputed_blocks, images)
        later_casts = casts if len(passes) > 1 else 0
        reductions = self._reductions(strategy)
        first_block = self._block_backward(candidate.recomputed_blocks > work.first_backward_block, images)
        last_block = self._block_backward(candidate.recomputed_blocks == self._arch.depth, images)
        heads_share = work.sharded_parameters["fsdp_heads"] / (
            work.sharded_parameters[strategy] or work.trained_parameters
        )
        heads_gradients = 0 if earlier_gradients else gradients * heads_share
        saved_by_first_blocks = saved * min(1, own.first_blocks / self._arch.depth)
        phases = {
            "targets": self._making_targets(images, gathered + casts) + own.making_targets,
            "first blocks": saved_by_first_blocks + own.during_first_blocks,
            "loss": earlier_gradients + saved + own.loss,
            "start of backward": earlier_gradients + heads_gradients + saved + reductions + last_block,
            "end of backward": gradients + later_casts + reductions + first_block,
            "loading the next step": gradients + self._loading(),
        }
        phases["DDP's new buckets, in the second step"] = self._ddp_buckets(strategy) + casts
        return {name: whole_step + size for name, size in phases.items()}

    def _knn(self) -> float:
        """Return what a k-NN measurement adds: a copy of the largest backbone, at work on one batch.

        The search for neighbors is left out. It depends on the dataset, and takes about 0.3 GiB at most by default.
        """
        if self._config.evaluation.knn_every == 0:
            return 0
        work = self._work
        backbones = [network.module.backbone for network in work.method.networks.values()]
        weights = self._dtype.itemsize * max(count_values(backbone.parameters()) for backbone in backbones)
        tokens = Resources.batch_size * self._arch.sequence_length(Preprocessing.from_config(self._config).image_size)
        per_token = max(4 * own.arch.embed_dim + 2 * _ffn_width(own.arch) for own in backbones)
        return self._crops(work.images) + weights + self._dtype.itemsize * tokens * per_token

    def _ddp_buckets(self, strategy: str) -> float:
        """Return the size of the gradients of the weights that stay whole, which several ranks hold all the time."""
        work = self._work
        return FP32 * (work.trained_parameters - work.sharded_parameters[strategy]) if work.ranks > 1 else 0

    def _gradients(self, strategy: str, passes: int) -> float:
        """Return the size of the other gradients."""
        work = self._work
        if work.ranks == 1:
            return FP32 * work.trained_parameters
        is_reduced_in_each_pass = passes == 1 or strategy == "fsdp_full"
        return FP32 * work.sharded_parameters[strategy] / (work.ranks if is_reduced_in_each_pass else 1)

    def _reductions(self, strategy: str) -> float:
        """Return the size of the whole gradients that FSDP is still reducing."""
        block = self._work.block_parameters
        in_units = (PENDING_REDUCTIONS + 1) * blocks_in_a_unit(block, strategy) * block
        return FP32 * min(in_units, self._work.sharded_parameters[strategy])

    def _casts(self, candidate: Candidate) -> float:
        """Return the size of the blocks' weights in the compute dtype. Recomputed blocks keep none."""
        if self._dtype == torch.float32:
            return 0
        unsharded_blocks = self._arch.depth if candidate.strategy in ("ddp", "fsdp_heads") else self._work.frozen_blocks
        blocks_with_copies = max(unsharded_blocks - candidate.recomputed_blocks, 0)
        return self._dtype.itemsize * blocks_with_copies * self._work.block_parameters

    def _saved_by_backbone(self, recomputed_blocks: int, images: int) -> float:
        """Return the size of what the student's backbone saves for backward."""
        work = self._work
        width = self._arch.embed_dim
        values = 0.0
        for index in range(work.first_backward_block, self._arch.depth):
            attention_tokens = images * work.tokens * work.keep_rates[index]
            used_tokens = work.student_pass.used_tokens if index == self._arch.depth - 1 else None
            mlp_tokens = images * used_tokens if used_tokens else attention_tokens
            if index < recomputed_blocks:
                values += (attention_tokens + mlp_tokens) * width
            elif index < work.frozen_blocks:
                # Only a weight's gradient needs its layer's input, and only the first layer may have one.
                values += attention_tokens * self._saved_by_attention()
                values += mlp_tokens * (width + self._ffn_width)
            else:
                values += attention_tokens * self._saved_by_attention() + mlp_tokens * self._saved_by_mlp()
        # A trained patch embedding saves the crops again, cut into patches.
        return (self._crops(images) if work.trains_patch_embedding else 0) + self._dtype.itemsize * values

    def _saved_by_attention(self) -> int:
        """Return how many values the attention branch saves for each token."""
        joined_copy = 0 if self._attention == "packed" else 1
        return self._saved_by_any_branch() + (4 + joined_copy) * self._arch.embed_dim  # q, k, v and the output

    def _saved_by_mlp(self) -> int:
        activated = 0 if self._device_type == "cpu" else self._arch.hidden_dim  # a CPU computes it again
        return self._saved_by_any_branch() + self._ffn_width + activated

    def _saved_by_any_branch(self) -> int:
        return 2 * self._arch.embed_dim  # the norm's input and output

    def _block_backward(self, is_recomputed: bool, images: int) -> float:
        """Return what the backward pass of one block adds."""
        work = self._work
        width = self._arch.embed_dim
        per_token = self._dtype.itemsize * work.tokens
        in_mlp = per_token * (self._ffn_width + width)
        in_attention = per_token * 5 * width
        if is_recomputed:
            in_mlp += per_token * self._saved_by_mlp()
            in_attention += per_token * self._saved_by_attention()
        if self._attention == "packed":  # Its kernel sums the queries' gradient in fp32, as if all crops were global.
            counts, sides = zip(*work.student_pass.crops, strict=True)
            padded_length = math.ceil(self._arch.sequence_length(max(sides)) / _ATTENTION_TILE) * _ATTENTION_TILE
            in_attention += FP32 * sum(counts) * padded_length * width
        residual_gradient = per_token * width
        return images * (max(in_mlp, in_attention) * max(work.keep_rates) + residual_gradient)

    def _making_targets(self, images: int, weights_in_use: float) -> float:
        """Return the most that a pass without gradients holds, which it does in a block's feed-forward layer."""
        sizes = [0.0]
        for own in self._work.passes_without_gradients:
            arch = own.network.module.backbone.arch
            per_token = 2 * arch.embed_dim + _ffn_width(arch) + arch.hidden_dim
            weights = 0 if own.network.is_frozen else weights_in_use
            sizes.append(0 if own.only_if_split else weights + self._dtype.itemsize * images * own.tokens * per_token)
        return max(sizes)

    def _loading(self) -> float:
        """Return the size of the crops while they are augmented or regrouped, besides their finished form."""
        augmenting = _AUGMENTATION_COPIES * FP32 * self._work.micro_batch * self._work.crop_values
        return max(augmenting, self._crops(self._work.images))

    def _crops(self, images: int) -> int:
        return self._dtype.itemsize * images * self._work.crop_values


def _ffn_width(arch: Architecture) -> int:
    """Return the feed-forward layer's values for each token, before the activation."""
    return arch.hidden_dim * (2 if arch.ffn_layer == "swiglu" else 1)
