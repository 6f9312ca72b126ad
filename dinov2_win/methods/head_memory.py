"""The memory of DINOv2's heads, targets and losses. `scripts/check_planner.py` holds it to the CUDA allocator."""

import math

from dinov2_win.config import Config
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

    # The targets are made from the teacher's normalized prototypes, which therefore last until the update.
    bottlenecks = (2 + patches) * max(dino.head_bottleneck_dim, patch_head.head_bottleneck_dim)
    targets = logit * (prototypes + sizes.step_images * bottlenecks)

    # Each hidden layer is saved before and after its activation.
    class_rows = sizes.pass_images * (2 + config.crops.local_crops_number)
    hidden_width = 2 * (dino.head_nlayers - 1) * dino.head_hidden_dim + 2 * student.backbone.arch.embed_dim
    hidden = value * (class_rows + patch_rows) * hidden_width
    mlp_weights = sum(weight.numel() for head in heads for weight in head.mlp.parameters())
    cast_weights = value * mlp_weights if sizes.casts_heads else 0

    # DINO and iBOT each take the gradient of their prototypes, even if they share them.
    of_dino, of_ibot = (head.head_n_prototypes * head.head_bottleneck_dim for head in (dino, patch_head))
    of_prototypes = FP32 * (prototypes + of_dino + of_ibot) + (logit * of_ibot if logit != FP32 else 0)

    # The targets, the log-probabilities and their difference exist together, for one chunk of rows.
    all_logits = max(class_rows * dino.head_n_prototypes, patch_rows * patch_head.head_n_prototypes)
    logits = 3 * min(logit * all_logits, form.chunk_bytes)
    class_targets = logit * 2 * sizes.pass_images * dino.head_n_prototypes
    loss = hidden + cast_weights + of_prototypes + logits + class_targets

    step_logits = sizes.step_images * max(2, patches) * max(dino.head_n_prototypes, patch_head.head_n_prototypes)
    sinkhorn = 2 * min(logit * step_logits, form.chunk_bytes) if config.train.centering == "sinkhorn_knopp" else 0
    return Footprint(targets, FP32 * prototypes, loss, SINKHORN_BLOCKS, sinkhorn)
