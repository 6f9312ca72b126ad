"""Resolving a new run's settings: from its initial weights, its images and its number of ranks."""

import dataclasses
from typing import NamedTuple

from dinov2_win.config import OnResume, ResolvedConfig, flatten, keys_with, resolve, with_values
from dinov2_win.data.channel_statistics import measure_channel_statistics
from dinov2_win.data.dataset import Dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.method.frozen_teacher import FrozenTeacher
from dinov2_win.training.initial_weights import read_initial_weights
from dinov2_win.training.request import TrainRequest
from dinov2_win.weights.backbone import Tensors


class NewRun(NamedTuple):
    """What a run starts from."""

    config: ResolvedConfig  # with nothing left open that shapes the result
    tensors: Tensors  # on the main rank: any weights that are not drawn at random
    frozen_teacher: FrozenTeacher | None


def resolve_new_run(dist_ctx: DistContext, request: TrainRequest, dataset: Dataset) -> NewRun:
    """Let the main rank read the weights and measure the images, and tell the others what follows from them."""
    main_values = frozen_teacher = None
    tensors: Tensors = {}
    if dist_ctx.is_main:
        config, tensors, frozen_teacher = read_initial_weights(request.config, request.cli_keys)
        data_settings = measure_channel_statistics(dataset, config.student.in_chans, config.data)
        config = dataclasses.replace(config, data=data_settings)
        main_values = flatten(resolve(config, ranks=dist_ctx.size, dataset_size=len(dataset)))

    # The main rank decides for all, except for the settings that belong to each machine.
    main_values, frozen_teacher = dist_ctx.broadcast_object((main_values, frozen_teacher))
    local_keys = keys_with(OnResume.LOCAL)
    shared = {key: value for key, value in main_values.items() if key not in local_keys}
    return NewRun(resolve(with_values(request.config, shared)), tensors, frozen_teacher)
