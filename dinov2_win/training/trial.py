"""`train` without data: a few steps on the bundled images, to show what a model needs. Nothing is saved."""

import logging

from dinov2_win.config import with_values
from dinov2_win.data.corrupt_images import CorruptImageReport
from dinov2_win.data.specs import BUNDLED_TRAIN, open_dataset
from dinov2_win.distributed.context import DistContext
from dinov2_win.system import hardware
from dinov2_win.training import settings, train_state
from dinov2_win.training.planner import Planner
from dinov2_win.training.request import TrainRequest
from dinov2_win.training.step_runner import StepRunner
from dinov2_win.training.train_step import TrainStep

log = logging.getLogger(__name__)

_STEPS = {"cpu": 3, "cuda": 10}
_CPU_BATCH = 4  # more would only take longer
_MAX_WORKERS = 4  # more would take longer to start than the trial lasts


def run(dist_ctx: DistContext, request: TrainRequest) -> None:
    log.info("This is a trial on the bundled images, as no --data was given. Nothing is saved.")
    dataset = open_dataset(BUNDLED_TRAIN)
    config, initial = settings.for_new_run(dist_ctx, request, dataset)
    workers = config.train.num_workers
    if workers is None:
        workers = hardware.worker_count(dist_ctx.device, dist_ctx.local_size)
    config = with_values(config, {"train.num_workers": min(workers, _MAX_WORKERS)})
    full = config.train.batch_size_per_gpu
    limit = min(full, _CPU_BATCH) if dist_ctx.device.type == "cpu" else full
    for size in (size for size in range(limit, 0, -1) if full % size == 0):
        config = with_values(
            config, {"train.batch_size_per_gpu": size, "train.global_batch_size": size * dist_ctx.size}
        )
        if (planner := Planner(dist_ctx, config)).fits():
            break
    trainer = TrainStep(dist_ctx, config, planner.plan())
    train_state.initialize(trainer, initial)
    seconds = []
    with StepRunner(trainer, dataset, CorruptImageReport(len(dataset), 0)) as stepper:
        for step in range(1, _STEPS[dist_ctx.device.type] + 1):
            values, times, *_ = stepper.step()
            seconds.append(times[0].iter_time)
            log.info("Step %d: loss %.4f, %.2f s.", step, values["total_loss"], seconds[-1])
    log.info(
        "The trial is complete: %.2f images/s with %d of the preset's %d images for each rank, and a peak memory of "
        "%.1f GiB. Add --data FOLDER to train.",
        config.global_batch * len(seconds[1:]) / sum(seconds[1:]),
        size,
        full,
        max(dist_ctx.all_gather_object(hardware.peak_memory(dist_ctx.device))) / hardware.GIB,
    )
