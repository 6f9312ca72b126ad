"""Resolving a new run's settings: from its initial weights, its images and its number of ranks."""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np

from dinov2_win.config import Config, OnResume, ResolvedConfig, flatten, keys_with, resolve, with_values
from dinov2_win.config.inheritance import inheriting
from dinov2_win.data.channel_statistics import measure_channel_statistics
from dinov2_win.distributed.context import DistContext
from dinov2_win.method.frozen_teacher import FrozenTeacher
from dinov2_win.training.initial_weights import InitialWeights, read_initial_weights
from dinov2_win.training.request import TrainRequest
from dinov2_win.training.run_data import RunData
from dinov2_win.weights import lineage
from dinov2_win.weights.backbone import BackboneWeights, Tensors

log = logging.getLogger(__name__)

_GLOBAL_BATCH = "train.global_batch_size"


class NewRun(NamedTuple):
    """What a run starts from."""

    config: ResolvedConfig  # with nothing left open that shapes the result
    tensors: Tensors  # on the main rank: any weights that are not drawn at random
    frozen_teacher: FrozenTeacher | None
    data: RunData
    seen: np.ndarray  # the keys of the files that those weights, and any frozen teacher, have trained on
    start: BackboneWeights | None  # on the main rank: the weights of `--init`, as they were read


def resolve_new_run(dist_ctx: DistContext, request: TrainRequest, holds_out: bool = False) -> NewRun:
    """Let the main rank read the weights and measure the images, and tell the others what follows from them."""
    initial = InitialWeights(request.config, {})
    if dist_ctx.is_main:
        initial = read_initial_weights(request.config, request.cli_keys)
    config, tensors, frozen_teacher, models = initial
    source = config.student.pretrained_weights
    start = models.get(source)
    if start:
        config = inheriting(config, lineage.passed_on(source, start), request.given, source)
    config = _as_on_the_main_rank(dist_ctx, config)
    seen = dist_ctx.broadcast_object(lineage.seen_by(models, warns=bool(config.evaluation.dataset_path)))

    data = RunData.open(config, holds_out, request.given, seen)
    if dist_ctx.is_main:
        data_settings = measure_channel_statistics(data.train, config.student.in_chans, config.data)
        config = dataclasses.replace(config, data=data_settings)
    config = _as_on_the_main_rank(dist_ctx, config)
    if request.preset and _GLOBAL_BATCH not in request.cli_keys:
        config = _with_work_for_all(config, dist_ctx.size)
    resolved = resolve(config, ranks=dist_ctx.size, dataset_size=len(data.train))
    return NewRun(resolved, tensors, dist_ctx.broadcast_object(frozen_teacher), data, seen, start)


def _with_work_for_all(config: Config, ranks: int) -> Config:
    """Let a preset's step grow if the user has asked for more ranks than it has micro-batches."""
    least = ranks * config.train.batch_size_per_gpu
    global_batch = config.train.global_batch_size
    if global_batch is None or global_batch >= least:
        return config
    log.warning("The preset's step of %d images has no work for %d ranks, so it takes %d.", global_batch, ranks, least)
    return with_values(config, {_GLOBAL_BATCH: least})


def _as_on_the_main_rank(dist_ctx: DistContext, config: Config) -> Config:
    """The main rank decides for all, except for the settings that belong to each machine."""
    main_values = dist_ctx.broadcast_object(flatten(config))
    local_keys = keys_with(OnResume.LOCAL)
    return with_values(config, {key: value for key, value in main_values.items() if key not in local_keys})
