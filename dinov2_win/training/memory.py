"""An estimate of one rank's peak memory. `scripts/check_planner.py` holds it to what the CUDA allocator counts.

The peak is what a rank holds all the time, plus the largest of a few phases. All sizes are in bytes.
"""

import math

import torch
from torch import nn

from dinov2_win.config import ResolvedConfig
from dinov2_win.data.preprocessing import Preprocessing
from dinov2_win.evaluation.features import Resources
from dinov2_win.method.cross_entropy import CHUNK_LOGITS
from dinov2_win.method.network import BackboneWithHeads

_FP32 = 4
_CUBLAS_WORKSPACES = 17 << 20  # one for the main thread and one for autograd's
_LAYERSCALE_SHARE = 0.4  # of a block's weights: the last linear layer of each branch


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


class MemoryModel:
    """Estimates the peak for one config on `ranks` ranks, under any strategy and micro-batch size."""

    def __init__(self, config: ResolvedConfig, ranks: int, dtype: torch.dtype, device_type: str) -> None:
        self._config = config
        self._arch = config.architecture
        self._ranks = ranks
        self._dtype = dtype
        self._device_type = device_type

        with torch.device("meta"):
            network = BackboneWithHeads(config)
        heads = [head for head in (network.dino_head, network.ibot_head) if head is not None]
        self.parameters = _count(network)
        self._backbone_parameters = _count(network.backbone)
        self._head_mlp_parameters = sum(_count(head.mlp) for head in heads)
        self._prototypes = _FP32 * sum(head.last_layer.weight_v.numel() for head in heads)
        self._keep_rates = [1 - rate for rate in network.drop_rates]
        # The feed-forward layer's values for each token, before the activation.
        self._ffn_width = self._arch.hidden_dim * (2 if self._arch.ffn_layer == "swiglu" else 1)

    def peak(self, strategy: str, activation_checkpointing: bool, batch: int) -> int:
        """Return the peak for micro-batches of `batch` images."""
        shards = 1 if strategy == "ddp" else self._ranks
        state = 4 * _FP32 * self.parameters / shards  # the student, the teacher and AdamW's two moments
        workspaces = _CUBLAS_WORKSPACES if self._device_type == "cuda" else 0
        ddp_buckets = _FP32 * self.parameters if strategy == "ddp" and self._ranks > 1 else 0
        return int(
            state + workspaces + ddp_buckets + max(self._step(strategy, activation_checkpointing, batch), self._knn())
        )

    def _step(self, strategy: str, activation_checkpointing: bool, batch: int) -> float:
        """Return the most that a training step adds."""
        accumulation_steps = math.ceil(self._config.global_batch / (batch * self._ranks))
        # `fsdp` keeps a whole copy of each network in the compute dtype while the step uses it.
        gathered = self._dtype.itemsize * self.parameters if strategy == "fsdp" else 0
        # The targets are made from the teacher's normalized prototypes, which therefore last until the update.
        whole_step = accumulation_steps * self._inputs(batch) + gathered + self._prototypes

        gradients = self._gradients(strategy, accumulation_steps)
        earlier_gradients = gradients if accumulation_steps > 1 else 0
        saved = self._saved_by_backbone(activation_checkpointing, batch) + self._saved_weights(
            strategy, activation_checkpointing
        )
        block = self._block_backward(activation_checkpointing, batch)
        phases = {
            "teacher": gathered + self._prototypes / 2 + self._inference(2 * batch, self._arch.image_size),
            "loss": earlier_gradients + saved + self._heads_and_loss(strategy, batch),
            "start of backward": earlier_gradients + saved + self._prototypes + block,
            "end of backward": gradients + block,
        }
        if strategy == "ddp" and self._ranks > 1:
            phases["DDP's new buckets, in the second step"] = _FP32 * self.parameters
        return whole_step + max(phases.values())

    def _knn(self) -> float:
        """Return what a k-NN measurement adds: a copy of the teacher's backbone, at work on one batch.

        The search for neighbors is left out. It depends on the dataset, and takes about 0.3 GiB at most by default.
        """
        if self._config.evaluation.knn_every == 0:
            return 0
        weights = self._dtype.itemsize * self._backbone_parameters
        return weights + self._inference(Resources.batch_size, Preprocessing.from_config(self._config).image_size)

    def _gradients(self, strategy: str, accumulation_steps: int) -> float:
        whole = _FP32 * self.parameters
        if strategy == "ddp":
            return whole if self._ranks == 1 else 0  # on several ranks they lie in DDP's buckets
        if strategy == "fsdp" and accumulation_steps > 1:
            return whole  # they are sharded only after the last micro-batch
        return whole / self._ranks

    def _inputs(self, batch: int) -> float:
        """Return the size of a micro-batch's crops, and of the teacher's bottleneck features for them."""
        bottleneck = max(self._config.dino.head_bottleneck_dim, self._config.ibot.head_bottleneck_dim)
        return self._crops(batch) + _FP32 * (2 * batch + self._masked_patches(batch)) * bottleneck

    def _saved_by_backbone(self, activation_checkpointing: bool, batch: int) -> float:
        """Return the size of the activations that the student's backbone saves for backward."""
        width = self._arch.embed_dim
        in_blocks = (
            width * self._arch.depth if activation_checkpointing else self._saved_by_block() * sum(self._keep_rates)
        )
        final_norm = width
        patch_embedding = self._crops(batch)  # it saves the crops again, cut into patches
        return patch_embedding + self._dtype.itemsize * self._tokens(batch) * (in_blocks + final_norm)

    def _saved_by_block(self) -> int:
        """Return how many values a block saves for each token."""
        width = self._arch.embed_dim
        norms = 4 * width  # the input and the output of each
        attention = 5 * width  # q, k, v, the output, and its packed copy
        ffn = self._ffn_width * (1 if self._device_type == "cpu" else 2)  # a CPU does not keep it activated
        # In fp16, LayerScale is not folded into the weights, so each branch's output is saved for it.
        layerscale = 2 * width if self._dtype == torch.float16 and self._arch.layerscale else 0
        return norms + attention + ffn + layerscale

    def _saved_weights(self, strategy: str, activation_checkpointing: bool) -> float:
        """Return the size of the weights that backward keeps because they were cast, or had LayerScale folded in."""
        in_backbone = 0 if activation_checkpointing else self._backbone_parameters
        if strategy == "ddp" and self._dtype != torch.float32:
            return self._dtype.itemsize * (in_backbone + self._head_mlp_parameters)
        folded = self._arch.layerscale and self._dtype != torch.float16
        return self._dtype.itemsize * in_backbone * _LAYERSCALE_SHARE if folded else 0

    def _block_backward(self, activation_checkpointing: bool, batch: int) -> float:
        """Return what the backward pass of one block adds."""
        recomputed = self._saved_by_block() if activation_checkpointing else 0
        in_branches = (recomputed + self._ffn_width) * max(self._keep_rates)
        residual_gradient = self._arch.embed_dim
        return self._dtype.itemsize * self._tokens(batch) * (in_branches + residual_gradient)

    def _heads_and_loss(self, strategy: str, batch: int) -> float:
        dino = self._config.dino
        patch_head = self._config.ibot if self._config.ibot.separate_head else dino
        class_rows = batch * (2 + self._config.crops.local_crops_number)
        patch_rows = self._masked_patches(batch)

        # Each hidden layer is saved before and after its activation.
        hidden_width = 2 * (dino.head_nlayers - 1) * dino.head_hidden_dim
        hidden = self._dtype.itemsize * (class_rows + patch_rows) * hidden_width

        normalized = self._prototypes
        cast_to_fp32 = self._prototypes if strategy != "ddp" and self._dtype != torch.float32 else 0
        # DINO and iBOT each take the gradient of their prototypes, even if they share them.
        gradients = _FP32 * sum(head.head_n_prototypes * head.head_bottleneck_dim for head in (dino, patch_head))

        # The targets, the logits and their log-softmax exist together, for one chunk of rows.
        all_logits = max(class_rows * dino.head_n_prototypes, patch_rows * patch_head.head_n_prototypes)
        logits = 3 * _FP32 * min(all_logits, CHUNK_LOGITS[self._device_type])
        class_targets = _FP32 * 2 * batch * dino.head_n_prototypes
        return hidden + normalized + cast_to_fp32 + gradients + logits + class_targets

    def _inference(self, images: int, size: int) -> float:
        """Return what a forward pass without gradients holds, in a block's feed-forward layer."""
        per_token = 4 * self._arch.embed_dim + 2 * self._ffn_width
        return self._dtype.itemsize * images * self._sequence_length(size) * per_token

    def _crops(self, batch: int) -> int:
        crops = self._config.crops
        pixels = 2 * crops.global_crops_size**2 + crops.local_crops_number * crops.local_crops_size**2
        return self._dtype.itemsize * batch * pixels * self._arch.in_chans

    def _tokens(self, batch: int) -> int:
        crops = self._config.crops
        in_global_crops = 2 * self._sequence_length(crops.global_crops_size)
        in_local_crops = crops.local_crops_number * self._sequence_length(crops.local_crops_size)
        return batch * (in_global_crops + in_local_crops)

    def _sequence_length(self, size: int) -> int:
        return 1 + self._arch.num_register_tokens + (size // self._arch.patch_size) ** 2

    def _masked_patches(self, batch: int) -> float:
        ibot = self._config.ibot
        if not ibot.loss_weight:
            return 0
        mean_ratio = sum(ibot.mask_ratio_min_max) / 2
        return 2 * batch * ibot.mask_sample_probability * mean_ratio * self._arch.grid**2
