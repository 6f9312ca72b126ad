"""What changes over a run, as a function of the step alone."""

import math
from typing import NamedTuple

from dinov2_win.config import ResolvedConfig


class ScheduleValues(NamedTuple):
    lr: float
    last_layer_lr: float
    backbone_lr: float
    wd: float
    mom: float
    teacher_temp: float


def schedule_at(config: ResolvedConfig, step: int) -> ScheduleValues:
    optim, teacher, total = config.optim, config.teacher, config.total_steps

    def steps_in(epochs: float) -> int:  # a run of another length keeps its proportions
        return round(epochs * total / optim.epochs)

    peak, warmup = optim.base_lr * math.sqrt(config.global_batch / 1024), steps_in(optim.warmup_epochs)
    if step < warmup:
        lr = _ramp(0, peak, step, warmup)
    else:
        lr = _cosine(peak, optim.min_lr, (step - warmup) / max(total - warmup, 1))
    return ScheduleValues(
        lr=lr,
        last_layer_lr=lr if step >= steps_in(optim.freeze_last_layer_epochs) else 0.0,
        backbone_lr=lr * optim.backbone_lr_mult if step >= steps_in(optim.freeze_backbone_epochs) else 0.0,
        wd=_cosine(optim.weight_decay, optim.weight_decay_end, step / total),
        mom=_cosine(teacher.momentum_teacher, teacher.final_momentum_teacher, step / total),
        teacher_temp=_ramp(
            teacher.warmup_teacher_temp, teacher.teacher_temp, step, steps_in(teacher.warmup_teacher_temp_epochs)
        ),
    )


def _ramp(start: float, end: float, step: int, length: int) -> float:
    return end if step >= length else start + (end - start) * step / max(length - 1, 1)


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1))) / 2
