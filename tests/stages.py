"""The ways to go on from a model, each with the tiny one: adapters, frozen blocks, kept heads and distillation."""

import torch
from helpers import tiny_config

from dinov2_win.config import resolve
from dinov2_win.data.loading.loader import Loader
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.methods import method_class
from dinov2_win.parallel.planner.plan import Plan
from dinov2_win.training import train_state
from dinov2_win.training.train_step import TrainStep

_OTHER_STUDENT = ("student.embed_dim=24", "student.patch_size=8", "student.num_register_tokens=0")
STAGES = {
    "adapters": ("student.pretrained_weights={run}", "adapt.lora_rank=3", "adapt.lora_scale=2"),
    "last block": ("student.pretrained_weights={run}", "adapt.train_last_blocks=1"),
    "high resolution": ("student.pretrained_weights={run}", "student.keep_heads=true", "crops.global_crops_size=24"),
    "distilled by heads": ("distill.teacher={run}", *_OTHER_STUDENT, "dino.head_bottleneck_dim=12"),
    "distilled features": ("distill.teacher={run}", *_OTHER_STUDENT, "distill.loss=features"),
}


def stage_settings(stage, run):
    """Return the settings of a stage that goes on from `run`."""
    return [setting.format(run=run) for setting in STAGES[stage]]


def first_step(*settings, dist_ctx=None, **plan):
    """Return the `TrainStep` of a new run of the tiny model, which has taken no step."""
    dist_ctx = dist_ctx or DistContext()
    config = tiny_config(*settings)
    start = method_class(config).start(config, frozenset())
    train_step = TrainStep(dist_ctx, resolve(start.config), Plan(**plan), start.record)
    train_state.initialize(train_step, start.tensors)
    return train_step


def next_micro_batches(train_step, photos):
    """Return this rank's share of the next step."""
    dist_ctx = train_step.dist_ctx
    count = train_step.config.micro_batches // dist_ctx.size
    own = range(dist_ctx.rank * count, (dist_ctx.rank + 1) * count)
    with Loader(open_dataset(str(photos)), train_step.config, dist_ctx.device, train_step.plan.dtype, 0) as loader:
        return list(loader.stream([train_step.steps_done], own))


def whole_state(train_step):
    """Return a copy on the CPU of all that a checkpoint would hold."""
    tensors, _ = train_state.split_state(train_step.state_dict())
    return {name: tensor.to("cpu", torch.float32, copy=True) for name, tensor in train_state.gather_tensors(tensors)}


def after_steps(dist_ctx, photos, settings, steps=4, **plan):
    """Take steps of four micro-batches. Return what each logged, and how far the student and its average moved."""
    train_step = first_step(*settings, "train.global_batch_size=16", dist_ctx=dist_ctx, **plan)
    start = whole_state(train_step)
    logged = [train_step(next_micro_batches(train_step, photos)) for _ in range(steps)]
    end = whole_state(train_step)
    # The keys' bias has no true gradient, so Adam moves it by rounding errors alone.
    names = [name for name in end if name.startswith(("student.", "teacher.")) and not name.endswith("qkv.bias")]
    return logged, torch.cat([(end[name] - start[name]).flatten() for name in names]).numpy()
