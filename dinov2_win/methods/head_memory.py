"""The memory of DINOv2's heads, targets and losses. `scripts/check_planner.py` holds it to the CUDA allocator."""

import math

import torch

from dinov2_win.config import Config
from dinov2_win.config.schema import Head
from dinov2_win.methods.costs import FP32, Footprint, Sizes
from dinov2_win.methods.cross_entropy import LogitsFormat
from dinov2_win.methods.encoders import Encoder
from dinov2_win.methods.targets import SINKHORN_BLOCKS
from dinov2_win.models.head import DINOHead

_MASK_VARIATION = 1.15  # the deviation of a crop's masked patches over their mean, with the paper's settings


def most_masked_patches(mean: float, images: int, micro_batch: int) -> float:
    """Return a bound on the masked patches of this many images. In a part of a micro-batch, they vary."""
    left_out = max(0, 1 - images / micro_batch)
    relative_deviation = _MASK_VARIATION * math.sqrt(left_out / (2 * images))  # of a sample without replacement
    return images * mean * (1 + 3 * relative_deviation)


def heads_footprint(config: Config, student: Encoder, sizes: Sizes, patches: float, patch_rows: float) -> Footprint:
    """iBOT scores `patches` of each image on average, and at most `patch_rows` in a pass."""
    dino = config.dino
    patch_head = config.patch_head
    heads = [head for head in student.heads if isinstance(head, DINOHead)]
    prototypes = sum(head.last_layer.weight_v.numel() for head in heads)
    form = LogitsFormat.choose(sizes.device_type, sizes.dtype, sizes.memory_is_short)
    logit = form.dtype.itemsize
    value = sizes.dtype.itemsize
    prototype_bytes = value if sizes.dtype == torch.float16 else FP32

    # The targets are made from the teacher's normalized prototypes, which therefore last until the update.
    bottlenecks = (2 + patches) * max(dino.head_bottleneck_dim, patch_head.head_bottleneck_dim)
    targets = logit * (prototypes + sizes.step_images * bottlenecks)

    # Each hidden layer is saved before and after its activation.
    class_rows = sizes.pass_images * (2 + config.crops.local_crops_number)
    hidden_width = 2 * (dino.head_nlayers - 1) * dino.head_hidden_dim + 2 * student.backbone.arch.embed_dim
    hidden = value * (class_rows + patch_rows) * hidden_width
    mlp_weights = sum(weight.numel() for head in heads for weight in head.mlp.parameters())
    cast_weights = value * mlp_weights if sizes.casts_heads else 0

    def during_loss(head: Head, rows: float) -> float:
        """Return the size of its prototypes' gradient and cast, and of a chunk's targets, logits and difference."""
        values = head.head_n_prototypes * head.head_bottleneck_dim
        chunk = min(logit * rows * head.head_n_prototypes, form.chunk_bytes)
        return FP32 * values + (logit * values if logit < prototype_bytes else 0) + 3 * chunk

    class_targets = logit * 5 * sizes.pass_images * dino.head_n_prototypes
    # By the time of iBOT's loss, DINO's has left a gradient, and freed any prototypes of its own.
    left = dino.head_n_prototypes * dino.head_bottleneck_dim * (FP32 - (prototype_bytes if len(heads) > 1 else 0))
    of_losses = max(during_loss(dino, class_rows) + class_targets, during_loss(patch_head, patch_rows) + left)
    cast_directions = prototype_bytes * prototypes if sizes.casts_heads and prototype_bytes < FP32 else 0
    loss = hidden + cast_weights + cast_directions + prototype_bytes * prototypes + of_losses

    step_logits = sizes.step_images * max(2, patches) * max(dino.head_n_prototypes, patch_head.head_n_prototypes)
    sinkhorn = 2 * min(logit * step_logits, form.chunk_bytes) if config.train.centering == "sinkhorn_knopp" else 0
    return Footprint(targets, FP32 * prototypes, loss, SINKHORN_BLOCKS, sinkhorn)
