"""Fixing what a config leaves open: the size of a step, the length of the run, and the augmentations."""

import math
from dataclasses import dataclass

from dinov2_win.config.loading import with_values
from dinov2_win.config.schema import Config


@dataclass
class ResolvedConfig(Config):
    """A config whose global batch and length are known. It comes from `resolve`."""

    @property
    def global_batch(self) -> int:
        """Return the number of images in one step, over all ranks."""
        assert self.train.global_batch_size is not None, "A resolved config cannot leave its global batch open."
        return self.train.global_batch_size

    @property
    def micro_batches(self) -> int:
        """Return the number of micro-batches in one step, over all ranks."""
        return self.global_batch // self.train.batch_size_per_gpu

    @property
    def total_steps(self) -> int:
        """Return the length of the run in steps."""
        return self.train.steps or self.optim.epochs * self.train.OFFICIAL_EPOCH_LENGTH


def resolve(config: Config, *, ranks: int = 1, dataset_size: int | None = None) -> ResolvedConfig:
    """Fix the global batch for this many ranks, turn `train.passes` into `train.steps`, and spell out the preset.

    Values that are fixed already stay as they are. Code that trains nothing may leave out `dataset_size`, and
    `train.passes` then has no effect.
    """
    train = config.train
    global_batch = train.global_batch_size or train.batch_size_per_gpu * ranks

    steps = train.steps
    if steps is None and train.passes and dataset_size is not None:
        fewest, most = train.steps_min_max
        steps = math.ceil(train.passes * dataset_size / global_batch)
        steps = min(max(steps, fewest), most)

    augmentations = {f"augment.{name}": value for name, value in config.augment.strengths().items()}
    fixed = with_values(config, augmentations | {"train.global_batch_size": global_batch, "train.steps": steps})
    return ResolvedConfig(**vars(fixed))
