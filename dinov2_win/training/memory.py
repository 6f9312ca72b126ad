"""An estimate of one rank's peak memory. `scripts/check_planner.py` holds it to what the CUDA allocator counts.

The peak is what a rank holds all the time, plus the largest of a few phases. All sizes are in bytes.
"""

import math

import torch

from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.evaluation.features import Resources
from dinov2_win.method.balancing import SINKHORN_BLOCKS
from dinov2_win.method.cross_entropy import LogitsFormat
from dinov2_win.model.architecture import Architecture
from dinov2_win.training.fsdp import PENDING_REDUCTIONS, blocks_in_a_unit
from dinov2_win.training.plan import Candidate, logits_format
from dinov2_win.training.workload import Workload

_FP32 = 4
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
        self._patch_head = work.config.patch_head
        self._logits_size = LogitsFormat.choose(device_type, dtype).dtype.itemsize
        self._ffn_width = _ffn_width(work.arch)

    def peak(self, candidate: Candidate) -> int:
        """Return the most that a rank holds during a run."""
        work = self._work
        trained = 4 * work.held_parameters(candidate.strategy)  # the student, its average and AdamW's two moments
        frozen = work.parameters - work.trained_parameters + work.frozen_teacher_parameters
        state = _FP32 * (trained + frozen + work.averaged_offsets)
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
        # The targets are made from the teacher's normalized prototypes, which therefore last until the update.
        targets = self._logits_size * (work.prototype_parameters + work.images * self._bottleneck_values())
        if work.regresses_features:
            targets = self._dtype.itemsize * work.images * work.global_tokens * work.teacher_arch.embed_dim
        whole_step = self._crops(work.images) + targets + gathered

        gradients = self._gradients(strategy, len(passes))
        earlier_gradients = gradients if len(passes) > 1 else 0
        casts = self._casts(candidate)
        saved = casts + self._saved_by_backbone(candidate.recomputed_blocks, images)
        later_casts = casts if len(passes) > 1 else 0
        reductions = self._reductions(strategy)
        first_block = self._block_backward(candidate.recomputed_blocks > work.first_backward_block, images)
        last_block = self._block_backward(candidate.recomputed_blocks == self._arch.depth, images)
        logits = logits_format(self._config, self._device_type, self._dtype, candidate.recomputed_blocks)
        chunk_bytes = logits.chunk_bytes
        teachers_weights = 0 if work.frozen_teacher_parameters else gathered + casts
        teacher = teachers_weights + self._teacher_block(images)
        heads_share = work.sharded_parameters["fsdp_heads"] / (
            work.sharded_parameters[strategy] or work.trained_parameters
        )
        heads_gradients = 0 if earlier_gradients else gradients * heads_share
        saved_during_sinkhorn = saved * min(1, SINKHORN_BLOCKS / self._arch.depth)
        if work.regresses_features:
            loss = self._regression(images)
        else:
            loss = self._heads_and_loss(strategy, images, chunk_bytes)
        phases = {
            "teacher": teacher + _FP32 * work.prototype_parameters,
            "Sinkhorn-Knopp": saved_during_sinkhorn + self._sinkhorn(chunk_bytes),
            "loss": earlier_gradients + saved + loss,
            "start of backward": earlier_gradients + heads_gradients + saved + reductions + last_block,
            "end of backward": gradients + later_casts + reductions + first_block,
            "loading the next step": gradients + self._loading(),
        }
        phases["DDP's new buckets, in the second step"] = self._ddp_buckets(strategy) + casts
        return {name: whole_step + size for name, size in phases.items()}

    def _knn(self) -> float:
        """Return what a k-NN measurement adds: a copy of the teacher's backbone, at work on one batch.

        The search for neighbors is left out. It depends on the dataset, and takes about 0.3 GiB at most by default.
        """
        if self._config.evaluation.knn_every == 0:
            return 0
        work = self._work
        weights = self._dtype.itemsize * max(work.backbone_parameters, work.frozen_teacher_parameters)
        tokens = Resources.batch_size * self._arch.sequence_length(Preprocessing.from_config(self._config).image_size)
        per_token = max(4 * arch.embed_dim + 2 * _ffn_width(arch) for arch in (self._arch, work.teacher_arch))
        return self._crops(work.images) + weights + self._dtype.itemsize * tokens * per_token

    def _ddp_buckets(self, strategy: str) -> float:
        """Return the size of the gradients of the weights that stay whole, which several ranks hold all the time."""
        work = self._work
        return _FP32 * (work.trained_parameters - work.sharded_parameters[strategy]) if work.ranks > 1 else 0

    def _gradients(self, strategy: str, passes: int) -> float:
        """Return the size of the other gradients."""
        work = self._work
        if work.ranks == 1:
            return _FP32 * work.trained_parameters
        is_reduced_in_each_pass = passes == 1 or strategy == "fsdp_full"
        return _FP32 * work.sharded_parameters[strategy] / (work.ranks if is_reduced_in_each_pass else 1)

    def _reductions(self, strategy: str) -> float:
        """Return the size of the whole gradients that FSDP is still reducing."""
        block = self._work.block_parameters
        in_units = (PENDING_REDUCTIONS + 1) * blocks_in_a_unit(block, strategy) * block
        return _FP32 * min(in_units, self._work.sharded_parameters[strategy])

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
        folded_weights = width * (width + self._arch.hidden_dim) if self._arch.layerscale else 0
        values = 0.0
        for index in range(work.first_backward_block, self._arch.depth):
            attention_tokens = images * work.tokens * work.keep_rates[index]
            selects_rows = index == self._arch.depth - 1 and not work.regresses_features
            mlp_tokens = images * (work.class_tokens + work.masked_patches) if selects_rows else attention_tokens
            if index < recomputed_blocks:
                values += (attention_tokens + mlp_tokens) * width
            elif index < work.frozen_blocks:
                # Only a weight's gradient needs its layer's input, and the adapter's is the only one.
                values += attention_tokens * self._saved_by_attention()
                values += mlp_tokens * (width + self._ffn_width) + folded_weights
            else:
                values += attention_tokens * self._saved_by_attention() + mlp_tokens * self._saved_by_mlp()
                values += folded_weights
        # A trained patch embedding saves the crops again, cut into patches.
        trains_patch_embedding = self._config.adapt.trains_everything or self._config.adapt.train_patch_embedding
        return (self._crops(images) if trains_patch_embedding else 0) + self._dtype.itemsize * values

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
            padded_length = math.ceil(work.global_tokens / 2 / _ATTENTION_TILE) * _ATTENTION_TILE
            in_attention += _FP32 * work.class_tokens * padded_length * width
        residual_gradient = per_token * width
        return images * (max(in_mlp, in_attention) * max(work.keep_rates) + residual_gradient)

    def _heads_and_loss(self, strategy: str, images: int, chunk_bytes: int) -> float:
        work = self._work
        dino = self._config.dino
        patch_head = self._patch_head
        class_rows = images * work.class_tokens
        patch_rows = work.most_masked_patches(images)

        # Each hidden layer is saved before and after its activation.
        hidden_width = 2 * (dino.head_nlayers - 1) * dino.head_hidden_dim + 2 * self._arch.embed_dim
        hidden = self._dtype.itemsize * (class_rows + patch_rows) * hidden_width
        is_half = self._dtype != torch.float32
        cast_weights = self._dtype.itemsize * work.head_mlp_parameters if is_half and strategy == "ddp" else 0

        normalized = _FP32 * work.prototype_parameters
        # DINO and iBOT each take the gradient of their prototypes, even if they share them.
        sizes = [head.head_n_prototypes * head.head_bottleneck_dim for head in (dino, patch_head)]
        gradients = _FP32 * sum(sizes)
        cast_for_logits = self._logits_size * sizes[1] if self._logits_size != _FP32 else 0

        # The targets, the log-probabilities and their difference exist together, for one chunk of rows.
        all_logits = max(class_rows * dino.head_n_prototypes, patch_rows * patch_head.head_n_prototypes)
        logits = 3 * min(self._logits_size * all_logits, chunk_bytes)
        class_targets = self._logits_size * 2 * images * dino.head_n_prototypes
        of_prototypes = normalized + gradients + cast_for_logits
        return hidden + cast_weights + of_prototypes + logits + class_targets

    def _regression(self, images: int) -> float:
        """Return the size of the projected tokens, their targets and their gradient, which are all in fp32."""
        work = self._work
        projectors_inputs = 3 * self._dtype.itemsize * images * work.tokens * self._arch.embed_dim
        return projectors_inputs + 3 * _FP32 * images * work.global_tokens * work.teacher_arch.embed_dim

    def _sinkhorn(self, chunk_bytes: int) -> float:
        if self._config.train.centering != "sinkhorn_knopp" or self._work.regresses_features:
            return 0
        rows = self._work.images * max(2, self._work.masked_patches)
        prototypes = max(self._config.dino.head_n_prototypes, self._patch_head.head_n_prototypes)
        return 2 * min(self._logits_size * rows * prototypes, chunk_bytes)

    def _teacher_block(self, images: int) -> float:
        """Return what the teacher's forward pass holds, in a block's feed-forward layer."""
        arch = self._work.teacher_arch
        per_token = 2 * arch.embed_dim + _ffn_width(arch) + arch.hidden_dim
        return self._dtype.itemsize * images * self._work.global_tokens * per_token

    def _loading(self) -> float:
        """Return the size of the crops while they are augmented or regrouped, besides their finished form."""
        augmenting = _AUGMENTATION_COPIES * _FP32 * self._work.micro_batch * self._work.crop_values
        return max(augmenting, self._crops(self._work.images))

    def _crops(self, images: int) -> int:
        return self._dtype.itemsize * images * self._work.crop_values

    def _bottleneck_values(self) -> float:
        width = max(self._config.dino.head_bottleneck_dim, self._patch_head.head_bottleneck_dim)
        return (2 + self._work.masked_patches) * width


def _ffn_width(arch: Architecture) -> int:
    """Return the feed-forward layer's values for each token, before the activation."""
    return arch.hidden_dim * (2 if arch.ffn_layer == "swiglu" else 1)
