"""How much there is of everything in a step. The estimates of memory and of time both start from these counts."""

import copy
import math
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from dinov2_win.config import ResolvedConfig
from dinov2_win.data.loading.batches import even_slices
from dinov2_win.methods import build_method
from dinov2_win.methods.base import Context
from dinov2_win.methods.network import Network
from dinov2_win.models.drop_path import block_drop_rates
from dinov2_win.parallel.planner.plan import STRATEGIES, sharded_weights


class Workload:
    """Counts the parameters, and the tokens for each image, of a config's method on `ranks` ranks."""

    def __init__(self, config: ResolvedConfig, ranks: int, method_record: Mapping[str, Any] | None = None) -> None:
        self.config = config
        self.arch = arch = config.architecture
        self.ranks = ranks
        self.micro_batch = config.train.batch_size_per_gpu
        self.method = method = build_method(Context(config, method_record or {}))

        student = method.student.module
        self.parameters = count_values(student.parameters())
        self.trained_parameters = count_values(weight for weight in student.parameters() if weight.requires_grad)
        self.sharded_parameters = {name: count_values(sharded_weights(method, name).values()) for name in STRATEGIES}
        self.backbone_parameters = count_values(student.backbone.parameters())
        self.block_parameters = block_parameters(method.student)
        self.trained_copies = 3 + len(method.averages)  # the student, AdamW's two moments, and each average
        self.untrained_parameters = self.parameters - self.trained_parameters
        self.untrained_parameters += sum(network.own_values() for network in method.networks.values())

        # Backward passes through frozen blocks only if something before or in them is trained.
        backbone = student.backbone
        trained = {name for name, weight in backbone.named_parameters() if weight.requires_grad}
        self.frozen_blocks = config.first_trained_block
        self.trains_patch_embedding = any(name.startswith("patch_embed.") for name in trained)
        reaches_the_input = any(not name.startswith(("blocks.", "norm.")) for name in trained)
        self.first_backward_block = 0 if reaches_the_input else self.frozen_blocks

        *self.passes_without_gradients, self.student_pass = method.passes()
        self.tokens = self.student_pass.tokens
        pixels = sum(view.size**2 for views in method.batch_spec(config).views for view in views)
        self.crop_values = pixels * arch.in_chans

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

    def passes(self, images_per_forward: int) -> list[int]:
        """Return the images in each of the busiest rank's passes, as `regroup` makes them. The first is the largest."""
        if images_per_forward >= self.micro_batch:
            groups = even_slices(self.micro_batches, longest=images_per_forward // self.micro_batch)
            return [(group.stop - group.start) * self.micro_batch for group in groups]
        parts = even_slices(self.micro_batch, longest=images_per_forward)
        return [part.stop - part.start for part in parts] * self.micro_batches


def block_parameters(network: Network) -> int:
    """Return the number of values in a network's last block."""
    return count_values(network.module.backbone.blocks[-1].parameters())


def count_values(weights: Iterable[Tensor]) -> int:
    """Return the number of values in all `weights`."""
    return sum(weight.numel() for weight in weights)
