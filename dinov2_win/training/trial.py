"""`train` without data: a few steps on the bundled images, to show what a model needs. Nothing is saved."""

import dataclasses
import logging
import statistics

from dinov2_win.config import ResolvedConfig, with_values
from dinov2_win.data.datasets.specs import BUNDLED_TRAIN
from dinov2_win.data.loading.corrupt_images import CorruptImageReport
from dinov2_win.distributed.context import DistContext
from dinov2_win.parallel.planner.card_choice import LeftOpen
from dinov2_win.parallel.planner.planner import Planner
from dinov2_win.system import hardware
from dinov2_win.training import train_state
from dinov2_win.training.start import resume
from dinov2_win.training.start.run_data import RunRequest
from dinov2_win.training.start.setup import resolve_new_run
from dinov2_win.training.step_runner import StepRunner
from dinov2_win.training.train_step import TrainStep

log = logging.getLogger(__name__)

_STEPS = {"cpu": 3, "cuda": 10}
_CPU_BATCH_SIZE = 4  # more would only take longer
_MAX_WORKERS = 4  # more would take longer to start than the trial lasts


def run_trial(dist_ctx: DistContext, request: RunRequest) -> None:
    """Do one rank's part of a trial, and report its speed and memory."""
    log.info("This is a trial on the bundled images, as no --data was given. Nothing is saved.")
    bundled = {"train.dataset_path": BUNDLED_TRAIN, "evaluation.dataset_path": "", "evaluation.masks_path": ""}
    request = dataclasses.replace(request, config=with_values(request.config, bundled), given=frozenset())
    full_config, tensors, record, data, *_ = resolve_new_run(dist_ctx, request)
    dataset = data.train
    config = _with_one_micro_batch_each(dist_ctx, _with_few_workers(dist_ctx, full_config))
    left_open = LeftOpen.of(request.config)._replace(global_batch=True)  # Each rank takes one micro-batch.
    precision = resume.resolve_precision(dist_ctx, config.train.precision, record)
    config = with_values(config, {resume.PRECISION: precision})
    plan = Planner(dist_ctx, config, record[resume.METHOD]).plan(left_open)
    log.info("Drawing the weights.")
    train_step = TrainStep(dist_ctx, config, plan, record[resume.METHOD])
    train_state.initialize(train_step, tensors)

    step_seconds = []
    with StepRunner(train_step, dataset, CorruptImageReport(len(dataset), 0)) as runner:
        steps = _STEPS[dist_ctx.device.type]
        log.info("Taking %d steps. The first is the slowest.", steps)
        for step in range(1, steps + 1):
            result = runner.step()
            step_seconds.append(result.times_by_rank[0].iter_time)
            log.info("Step %d: loss %.4f, %.2f s.", step, result.metrics["total_loss"], step_seconds[-1])

    peak_bytes = max(dist_ctx.all_gather_object(hardware.peak_memory(dist_ctx.device)))
    log.info(
        "The trial is complete: %.2f images/s with %d of the preset's %d images for each rank, and a peak memory of "
        "%.1f GiB. Add --data FOLDER to train.",
        config.global_batch / statistics.fmean(step_seconds[1:]),  # the first step pays for starting up
        config.train.batch_size_per_gpu,
        full_config.train.batch_size_per_gpu,
        peak_bytes / hardware.GIB,
    )


def _with_few_workers(dist_ctx: DistContext, config: ResolvedConfig) -> ResolvedConfig:
    workers = config.train.num_workers
    if workers is None:
        workers = hardware.worker_count(dist_ctx.device, dist_ctx.local_size)
    return with_values(config, {"train.num_workers": min(workers, _MAX_WORKERS)})


def _with_one_micro_batch_each(dist_ctx: DistContext, config: ResolvedConfig) -> ResolvedConfig:
    size = config.train.batch_size_per_gpu
    if dist_ctx.device.type == "cpu":
        size = min(size, _CPU_BATCH_SIZE)
    return with_values(config, {"train.batch_size_per_gpu": size, "train.global_batch_size": size * dist_ctx.size})
