"""A GPU's peak memory without a GPU: the real step on fake tensors, under torch's memory tracker."""

import sys

import numpy as np
import torch

from dinov2_win.config import Config, with_values
from dinov2_win.data.loader import MicroBatch
from dinov2_win.data.masks import draw_masks
from dinov2_win.model import layers
from dinov2_win.runtime import torch_private
from dinov2_win.runtime.hardware import GIB
from dinov2_win.runtime.world import World
from dinov2_win.training import losses, parallelize
from dinov2_win.training.memory import MemoryModel
from dinov2_win.training.parallelize import local
from dinov2_win.training.planner import Plan
from dinov2_win.training.step import Trainer


def peak_memory(_: World, config: Config, ranks: int, strategy: str, recompute: bool) -> tuple[float, float]:
    """One rank's GiB in bf16, as tracked and as the planner estimates. Call it in a process of its own."""
    size, crops = config.train.batch_size_per_gpu, config.crops
    config = with_values(config, {"train.global_batch_size": size * ranks})
    plan, rng = Plan("bf16", strategy, recompute), np.random.default_rng(0)
    estimate = MemoryModel(config, ranks, plan.dtype, "cuda").peak(strategy, recompute, size)
    # Take the paths that a GPU takes.
    losses.CHUNK_LOGITS["cpu"], layers.WORTH_RECOMPUTING = losses.CHUNK_LOGITS["cuda"], sys.maxsize
    parallelize.ONE_UNIT_LIMIT = 0
    group = torch_private.fake_group(ranks) if ranks > 1 else None
    world = World(size=ranks, device_group=group, host_group=group)
    shapes = [(2 * size, crops.global_crops_size), (crops.local_crops_number * size, crops.local_crops_size)]
    masks = draw_masks(rng, 2 * size, crops.global_crops_size // config.student.patch_size, config.ibot)

    trainer = Trainer(world, config, plan)  # real, but its memory is hardly touched
    resident = [*map(local, (*trainer.pair.student_weights.values(), *trainer.pair.teacher_weights.values()))]
    resident += [*trainer.optimizer.exp_avg.values(), *trainer.optimizer.exp_avg_sq.values()]
    with torch_private.fake_memory() as peak:
        images = [torch.empty(count, config.student.in_chans, side, side, dtype=plan.dtype) for count, side in shapes]
        trainer.backward([MicroBatch.of(images, masks, rng)])  # the update adds nothing: it works in place
    return (peak() + sum(tensor.nbytes for tensor in resident)) / GIB, estimate / GIB
