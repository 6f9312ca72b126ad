"""Builds training steps outside a run, as a run would, and measures their memory."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from dinov2_win.config import Config, resolve, with_values
from dinov2_win.data.loading.corrupt_images import CorruptImageReport
from dinov2_win.data.loading.loader import Loader
from dinov2_win.data.manifest.reading import open_dataset
from dinov2_win.diagnostics.suite import MemoryCase
from dinov2_win.distributed.context import DistContext
from dinov2_win.methods import method_class
from dinov2_win.parallel.planner.memory import MemoryModel
from dinov2_win.parallel.planner.plan import Candidate
from dinov2_win.parallel.planner.planner import Planner
from dinov2_win.parallel.planner.workload import Workload
from dinov2_win.system import hardware
from dinov2_win.training import train_state
from dinov2_win.training.start import resume
from dinov2_win.training.step_runner import StepRunner
from dinov2_win.training.train_step import TrainStep

log = logging.getLogger(__name__)


def build_train_step(dist_ctx: DistContext, config: Config, micro_batches: int = 1) -> TrainStep | None:
    """Return a first step with this many micro-batches for each rank, or None if it would not fit."""
    start = method_class(config).start(config, cli_keys=frozenset())
    precision = resume.resolve_precision(dist_ctx, config.train.precision, {resume.AVOIDS_FP16: not start.fits_fp16})
    config = with_values(start.config, {resume.PRECISION: precision})
    global_batch_size = config.train.batch_size_per_gpu * dist_ctx.size * micro_batches
    resolved = resolve(with_values(config, {"train.global_batch_size": global_batch_size, "evaluation.knn_every": 0}))
    planner = Planner(dist_ctx, resolved, start.record)
    if not planner.fits():
        log.info("One way to take the step does not fit in memory, and is left out.")
        return None
    train_step = TrainStep(dist_ctx, resolved, planner.plan(), start.record)
    train_state.initialize(train_step, start.tensors)
    return train_step


def build_step_runner(train_step: TrainStep, data: str | Path) -> StepRunner:
    """Return a runner that feeds `train_step` from a folder or a dataset spec, as a real run does."""
    dataset = open_dataset(str(data))
    return StepRunner(train_step, dataset, CorruptImageReport(len(dataset), 0))


def on_resident_batches(train_step: TrainStep, photos: Path) -> Callable[[], None]:
    """Return a function that takes a step on batches that stay on the device, so that no loading is timed."""
    dist_ctx = train_step.dist_ctx
    config = train_step.config
    count = config.micro_batches // dist_ctx.size
    own_ids = range(dist_ctx.rank * count, (dist_ctx.rank + 1) * count)
    spec = train_step.method.batch_spec(config)
    with Loader(open_dataset(str(photos)), config, dist_ctx.device, train_step.plan.dtype, 0, spec=spec) as loader:
        batches = train_step.regroup(list(loader.stream([0], own_ids)))

    def step() -> None:
        train_step.learn(batches)
        train_step.clock.read()  # as a real run does after each step

    return step


@contextlib.contextmanager
def resident_step(
    dist_ctx: DistContext, config: Config, micro_batches: int, photos: Path
) -> Iterator[Callable[[], None] | None]:
    """Build a step, and yield its `on_resident_batches`, or None if it would not fit."""
    train_step = build_train_step(dist_ctx, config, micro_batches)
    yield on_resident_batches(train_step, photos) if train_step else None


def measure_peak_gib(dist_ctx: DistContext, config: Config, photos: Path) -> float | None:
    """Return the peak memory of two steps. Call this in a fresh process: on a CPU it counts all that it ever held."""
    train_step = build_train_step(dist_ctx, with_values(config, {"train.num_workers": 0}))
    if train_step is None:
        return None
    with build_step_runner(train_step, photos) as runner:
        for _ in range(2):
            runner.step()
    return hardware.peak_memory(dist_ctx.device) / hardware.GIB


def estimate_peaks_gib(_dist_ctx: DistContext, config: Config, cases: list[MemoryCase]) -> list[float]:
    """Return the planner's estimates of a rank's memory for one micro-batch in one pass, on a GPU in fp16."""
    start = method_class(config).start(config, cli_keys=frozenset())
    resolved = resolve(with_values(start.config, {"train.global_batch_size": None}))
    estimates = []
    for case in cases:
        work = Workload(resolved, case.ranks, start.record)
        candidate = Candidate(case.strategy, work.arch.depth if case.activation_checkpointing else 0, work.micro_batch)
        estimates.append(MemoryModel(work, torch.float16, "cuda").peak(candidate) / hardware.GIB)
    return estimates
