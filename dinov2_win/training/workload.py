"""How much there is of everything in a step. The estimates of memory and of time both start from these counts."""

import math

import torch
from torch import nn

from dinov2_win.config import ResolvedConfig
from dinov2_win.data.batches import even_slices
from dinov2_win.method.network import BackboneWithHeads
from dinov2_win.model.drop_path import block_drop_rates

_MASK_VARIATION = 1.15  # the deviation of a crop's masked patches over their mean, with the paper's settings


class Workload:
    """Counts the parameters, and the tokens for each image, of a config on `ranks` ranks."""

    def __init__(self, config: ResolvedConfig, ranks: int) -> None:
        arch = config.architecture
        crops = config.crops
        self.config = config
        self.arch = arch
        self.ranks = ranks
        self.micro_batch = config.train.batch_size_per_gpu
        self.micro_batches = math.ceil(config.micro_batches / ranks)  # of the busiest rank
        self.images = self.micro_batches * self.micro_batch

        with torch.device("meta"):
            network = BackboneWithHeads(config)
        self.parameters = count_parameters(network)
        self.backbone_parameters = count_parameters(network.backbone)
        self.block_parameters = count_parameters(network.backbone.blocks[0])
        self.head_mlp_parameters = sum(count_parameters(head.mlp) for head in network.heads)
        self.prototype_parameters = sum(head.last_layer.weight_v.numel() for head in network.heads)

        self.global_tokens = 2 * arch.sequence_length(crops.global_crops_size)
        self.tokens = self.global_tokens + crops.local_crops_number * arch.sequence_length(crops.local_crops_size)
        self.class_tokens = 2 + crops.local_crops_number
        mean_mask_ratio = config.ibot.mask_sample_probability * sum(config.ibot.mask_ratio_min_max) / 2
        self.masked_patches = 2 * mean_mask_ratio * arch.grid**2 if config.ibot.loss_weight else 0
        pixels = 2 * crops.global_crops_size**2 + crops.local_crops_number * crops.local_crops_size**2
        self.crop_values = pixels * arch.in_chans

        drop_rates = block_drop_rates(config.student.drop_path_rate, arch.depth, config.student.drop_path_uniform)
        self.keep_rates = [1 - rate for rate in drop_rates]

    def most_masked_patches(self, images: int) -> float:
        """Return a bound on the masked patches of this many images. In a part of a micro-batch, they vary."""
        left_out = max(0, 1 - images / self.micro_batch)
        relative_deviation = _MASK_VARIATION * math.sqrt(left_out / (2 * images))  # of a sample without replacement
        return images * self.masked_patches * (1 + 3 * relative_deviation)

    def passes(self, images_per_forward: int) -> list[int]:
        """Return the images in each of the busiest rank's passes, as `regroup` makes them. The first is the largest."""
        if images_per_forward >= self.micro_batch:
            groups = even_slices(self.micro_batches, longest=images_per_forward // self.micro_batch)
            return [(group.stop - group.start) * self.micro_batch for group in groups]
        parts = even_slices(self.micro_batch, longest=images_per_forward)
        return [part.stop - part.start for part in parts] * self.micro_batches


def count_parameters(module: nn.Module) -> int:
    """Return the number of values in the weights of `module`."""
    return sum(weight.numel() for weight in module.parameters())
