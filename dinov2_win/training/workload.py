"""How much there is of everything in a step. The estimates of memory and of time both start from these counts."""

import copy
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from dinov2_win.config import ResolvedConfig
from dinov2_win.data.batches import even_slices
from dinov2_win.distributed.context import DistContext
from dinov2_win.method.cross_entropy import LogitsFormat
from dinov2_win.method.distillation import FeatureDistillation, build_method
from dinov2_win.method.frozen_teacher import FrozenTeacher
from dinov2_win.model.drop_path import block_drop_rates
from dinov2_win.model.head import DINOHead
from dinov2_win.training.plan import STRATEGIES, sharded_weights

_MASK_VARIATION = 1.15  # the deviation of a crop's masked patches over their mean, with the paper's settings


class Workload:
    """Counts the parameters, and the tokens for each image, of a config on `ranks` ranks."""

    def __init__(self, config: ResolvedConfig, ranks: int, frozen_teacher: FrozenTeacher | None = None) -> None:
        arch = config.architecture
        crops = config.crops
        self.config = config
        self.arch = arch
        self.ranks = ranks
        self.micro_batch = config.train.batch_size_per_gpu

        logits_format = LogitsFormat.choose("cpu", torch.float32)
        method = build_method(
            config, frozen_teacher, torch.device("meta"), DistContext().start_all_gather, logits_format
        )
        student = method.student.module
        self.parameters = count_values(student.parameters())
        self.trained_parameters = count_values(weight for weight in student.parameters() if weight.requires_grad)
        self.sharded_parameters = {name: count_values(sharded_weights(student, name).values()) for name in STRATEGIES}
        self.backbone_parameters = count_values(student.backbone.parameters())
        self.block_parameters = count_values(student.backbone.blocks[-1].parameters())
        heads = [head for head in student.heads if isinstance(head, DINOHead)]
        self.head_mlp_parameters = sum(count_values(head.mlp.parameters()) for head in heads)
        self.prototype_parameters = sum(head.last_layer.weight_v.numel() for head in heads)

        # Backward passes through the frozen blocks only if something before or in them is trained.
        self.frozen_blocks = config.first_trained_block
        self.first_backward_block = 0 if config.adapt.reaches_the_input else self.frozen_blocks
        adapted_blocks = self.frozen_blocks if config.adapt.lora_rank else 0
        self.averaged_offsets = adapted_blocks * 2 * arch.embed_dim**2

        teacher = method.teacher.module
        self.teacher_arch = teacher.backbone.arch
        self.teacher_block_parameters = count_values(teacher.backbone.blocks[-1].parameters())
        self.frozen_teacher_parameters = count_values(teacher.parameters()) if frozen_teacher else 0
        self.regresses_features = isinstance(method, FeatureDistillation)

        mask_probability = config.ibot.mask_sample_probability
        global_looks = 2 * (1 + mask_probability) if self.regresses_features else 2  # Masked crops are seen twice.
        self.global_tokens = 2 * arch.sequence_length(crops.global_crops_size)
        local_tokens = crops.local_crops_number * arch.sequence_length(crops.local_crops_size)
        self.tokens = global_looks * arch.sequence_length(crops.global_crops_size) + local_tokens
        self.class_tokens = 2 + crops.local_crops_number
        self.global_patches = 2 * (crops.global_crops_size // arch.patch_size) ** 2
        pixels = 2 * crops.global_crops_size**2 + crops.local_crops_number * crops.local_crops_size**2
        self.crop_values = pixels * arch.in_chans

        # The patches that iBOT scores.
        self._scores_every_patch = frozen_teacher is not None
        scored_share = 1 if self._scores_every_patch else mask_probability * sum(config.ibot.mask_ratio_min_max) / 2
        has_ibot = config.ibot.loss_weight and not self.regresses_features
        self.masked_patches = scored_share * self.global_patches if has_ibot else 0

        drop_rates = block_drop_rates(config.student.drop_path_rate, arch.depth, config.student.drop_path_uniform)
        self.keep_rates = [1 - rate for rate in drop_rates]

    @property
    def micro_batches(self) -> int:
        """The micro-batches of the busiest rank."""
        return math.ceil(self.config.micro_batches / self.ranks)

    @property
    def images(self) -> int:
        """The images of the busiest rank."""
        return self.micro_batches * self.micro_batch

    def held_parameters(self, strategy: str) -> float:
        """Return how many trained values a rank holds and updates."""
        return self.trained_parameters - self.sharded_parameters[strategy] * (1 - 1 / self.ranks)

    def on_other_ranks(self, config: ResolvedConfig, ranks: int) -> "Workload":
        """Return the workload of the same networks on this many `ranks`. `config` may have another global batch."""
        other = copy.copy(self)
        other.config = config
        other.ranks = ranks
        return other

    def most_masked_patches(self, images: int) -> float:
        """Return a bound on the scored patches of this many images. In a part of a micro-batch, they vary."""
        left_out = 0 if self._scores_every_patch else max(0, 1 - images / self.micro_batch)
        relative_deviation = _MASK_VARIATION * math.sqrt(left_out / (2 * images))  # of a sample without replacement
        return images * self.masked_patches * (1 + 3 * relative_deviation)

    def passes(self, images_per_forward: int) -> list[int]:
        """Return the images in each of the busiest rank's passes, as `regroup` makes them. The first is the largest."""
        if images_per_forward >= self.micro_batch:
            groups = even_slices(self.micro_batches, longest=images_per_forward // self.micro_batch)
            return [(group.stop - group.start) * self.micro_batch for group in groups]
        parts = even_slices(self.micro_batch, longest=images_per_forward)
        return [part.stop - part.start for part in parts] * self.micro_batches


def count_values(weights: Iterable[Tensor]) -> int:
    """Return the number of values in all `weights`."""
    return sum(weight.numel() for weight in weights)
