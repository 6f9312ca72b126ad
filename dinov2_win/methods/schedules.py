"""The values that change over a run, as functions of the step alone."""

import math
from typing import NamedTuple

from fvcore.common.param_scheduler import CosineParamScheduler, LinearParamScheduler

from dinov2_win.config import ResolvedConfig


class ScheduleValues(NamedTuple):
    """The values for one step. The metrics file stores them under these names, like the original."""

    lr: float  # the learning rate of the heads
    last_layer_lr: float  # of their prototypes
    backbone_lr: float  # of the backbone, before layer-wise decay
    adapter_lr: float  # of weights that were added to it, likewise
    wd: float  # weight decay
    mom: float  # the teacher's momentum
    teacher_temp: float


def schedule_at(config: ResolvedConfig, step: int) -> ScheduleValues:
    """Return the values for `step`, counted from 0."""
    optim = config.optim
    teacher = config.teacher
    progress = min(step / config.total_steps, 1)

    lr = _learning_rate(config, step)
    last_layer_is_frozen = step < _steps_in(config, optim.freeze_last_layer_epochs)
    backbone_is_frozen = step < _steps_in(config, optim.freeze_backbone_epochs)
    weight_decay = CosineParamScheduler(optim.weight_decay, optim.weight_decay_end)
    momentum = CosineParamScheduler(teacher.momentum_teacher, teacher.final_momentum_teacher)
    temperature = LinearParamScheduler(teacher.warmup_teacher_temp, teacher.teacher_temp)
    temperature_warmup_steps = _steps_in(config, teacher.warmup_teacher_temp_epochs)

    return ScheduleValues(
        lr=lr,
        last_layer_lr=0.0 if last_layer_is_frozen else lr,
        backbone_lr=0.0 if backbone_is_frozen else lr * optim.backbone_lr_mult,
        adapter_lr=0.0 if backbone_is_frozen else lr,
        wd=weight_decay(progress),
        mom=momentum(progress),
        teacher_temp=temperature(_warmup_progress(step, temperature_warmup_steps)),
    )


def warmup_outlasts_the_run(config: ResolvedConfig) -> bool:
    """Return whether the learning rate is still rising at the last step."""
    return _steps_in(config, config.optim.warmup_epochs) > config.total_steps


def _learning_rate(config: ResolvedConfig, step: int) -> float:
    """The rate rises in a line to its peak, which grows with the root of the batch size, and falls along a cosine."""
    peak = config.optim.base_lr * math.sqrt(config.global_batch / 1024)
    warmup_steps = _steps_in(config, config.optim.warmup_epochs)
    if step < warmup_steps:
        return LinearParamScheduler(0.0, peak)(_warmup_progress(step, warmup_steps))
    decay_progress = (step - warmup_steps) / max(config.total_steps - warmup_steps, 1)
    return CosineParamScheduler(peak, config.optim.min_lr)(min(decay_progress, 1))


def _warmup_progress(step: int, warmup_steps: int) -> float:
    """A warm-up reaches its end value at its own last step, as in the original."""
    if step >= warmup_steps:
        return 1.0
    return step / max(warmup_steps - 1, 1)


def _steps_in(config: ResolvedConfig, epochs: float) -> int:
    """A phase keeps its share of `optim.epochs`, whatever the run's length."""
    return round(epochs * config.total_steps / config.optim.epochs)
