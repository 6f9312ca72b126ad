"""Feeds the training step from the loader, and after each step tells every rank what the others know."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.loading.batches import Batch, MicroBatch
from dinov2_win.data.loading.corrupt_images import CorruptImageReport, Skipped
from dinov2_win.data.loading.loader import Loader
from dinov2_win.distributed.agreement import as_run_error, failing_together
from dinov2_win.errors import PeerError, RunError
from dinov2_win.parallel.load_balancer import LoadBalancer
from dinov2_win.parallel.timing import StepTimes
from dinov2_win.system import waiting
from dinov2_win.system.compilation import compiling
from dinov2_win.training.train_step import StepLosses, TrainStep


class StoppedBetweenSteps(RunError):
    """All ranks raise this together while their state is whole, so they can save before they report its `cause`."""

    def __init__(self, cause: RunError) -> None:
        super().__init__(*cause.args)
        self.cause = cause


class StepResult(NamedTuple):
    """What all ranks know after a step. Since they know the same, they decide alike on saving and stopping."""

    metrics: dict[str, float]
    times_by_rank: list[StepTimes]
    stop_requested: bool  # on any rank
    elapsed_seconds: float  # on the main rank's clock, since this start


class _RankStatus(NamedTuple):
    """What each rank reports after a step. All fields are numbers, so that one small tensor carries them."""

    iter_time: float
    data_time: float
    compute_time: float
    communication_time: float
    forward_seconds: float
    stop_requested: float
    new_corrupt_images: float
    elapsed_seconds: float

    @property
    def times(self) -> StepTimes:
        return StepTimes(self.iter_time, self.data_time, self.compute_time, self.communication_time)


class _Place(NamedTuple):
    """This rank's part of a step."""

    step: int
    micro_batch_ids: range


class _LoadedStep(NamedTuple):
    """The images of a `_Place`, on the device."""

    place: _Place
    batches: list[Batch]
    corrupt_images: Skipped


class StepRunner(contextlib.AbstractContextManager["StepRunner"]):
    """A context manager that owns the loader's workers."""

    def __init__(self, train_step: TrainStep, dataset: Dataset, corrupt_images: CorruptImageReport) -> None:
        config = train_step.config
        plan = train_step.plan
        self._train_step = train_step
        self._dist_ctx = train_step.dist_ctx
        self._corrupt_images = corrupt_images
        self._started = time.perf_counter()

        may_balance = config.parallel.balance and plan.strategy != "fsdp_full"  # that needs equal work on all ranks
        self.balancer = LoadBalancer(config.micro_batches, self._dist_ctx.size, enabled=may_balance)
        ahead = max(self.balancer.counts)
        spec = train_step.method.batch_spec(config)
        self._loader = Loader(dataset, config, self._dist_ctx.device, plan.dtype, plan.workers, ahead, spec)
        self._stream: Iterator[MicroBatch] = iter(())
        self._stream_place: _Place | None = None  # what the stream yields next
        self._next: _LoadedStep | Exception | None = None  # what came of loading the next step early

    def __exit__(self, *_: object) -> None:
        self._loader.__exit__()

    def step(self, is_last: bool = False) -> StepResult:
        """Learn from this rank's micro-batches, load the next step's, and exchange news with the other ranks."""
        train_step = self._train_step
        train_step.clock.start()
        self._loader.waited_seconds = 0.0
        metrics = None
        while metrics is None:
            with _between_steps(), failing_together(self._dist_ctx):
                _, batches, corrupt = self._take_loaded_step()
            step_losses = self._forward_backward(batches)
            batches.clear()  # which makes room for the next ones

            # A GPU still has most of the step to do. Whatever the host does now costs no time, unlike between steps.
            if self._dist_ctx.device.type == "cuda" and not is_last:
                self._load_next_step()
            metrics = train_step.update(step_losses)
            del step_losses

        corrupt = self._corrupt_images.unknown(corrupt)
        statuses = self._exchange_status(len(corrupt))
        self._report_corrupt_images(corrupt, statuses)
        self.balancer.observe([status.forward_seconds for status in statuses], statuses[0].iter_time)
        return StepResult(
            metrics,
            times_by_rank=[status.times for status in statuses],
            stop_requested=any(status.stop_requested for status in statuses),
            elapsed_seconds=statuses[0].elapsed_seconds,
        )

    def _take_loaded_step(self) -> _LoadedStep:
        loaded = self._next
        self._next = None
        if isinstance(loaded, Exception):
            raise loaded
        step = self._train_step.steps_done
        if loaded and loaded.place == self._place(step):
            return loaded
        del loaded  # The step is being repeated, or the balancer has given this rank other micro-batches.
        return self._load(step)

    def _place(self, step: int) -> _Place:
        return _Place(step, self.balancer.micro_batch_ids(self._dist_ctx.rank))

    def _load_next_step(self) -> None:
        try:
            self._next = self._load(self._train_step.steps_done + 1)
        except Exception as error:  # It is raised between the steps, where all ranks can still save.
            self._next = error

    def _load(self, step: int) -> _LoadedStep:
        place = self._place(step)
        if place != self._stream_place:
            self._stream = self._loader.stream(itertools.count(step), place.micro_batch_ids)
        with compiling(self._train_step.plan.compile):
            micro_batches = list(itertools.islice(self._stream, len(place.micro_batch_ids)))
        self._stream_place = place._replace(step=step + 1)
        corrupt: Skipped = {}
        for micro_batch in micro_batches:
            corrupt |= micro_batch.corrupt_images
        return _LoadedStep(place, self._train_step.regroup(micro_batches), corrupt)

    def _forward_backward(self, batches: list[Batch]) -> StepLosses:
        try:
            return self._train_step.forward_backward(batches)
        except torch.OutOfMemoryError as error:
            if self._dist_ctx.size > 1:  # the other ranks wait in a collective, and cannot be told
                raise
            raise StoppedBetweenSteps(as_run_error(error)) from error

    def _exchange_status(self, new_corrupt_images: int) -> list[_RankStatus]:
        times, forward_seconds = self._train_step.clock.read(self._loader.waited_seconds)
        status = _RankStatus(
            **times._asdict(),
            forward_seconds=forward_seconds,
            stop_requested=waiting.stop_requested.is_set(),
            new_corrupt_images=new_corrupt_images,
            elapsed_seconds=time.perf_counter() - self._started,
        )
        rows = self._dist_ctx.all_gather(torch.tensor(status)).tolist()
        return [_RankStatus._make(row) for row in rows]

    def _report_corrupt_images(self, own: dict[str, str], statuses: list[_RankStatus]) -> None:
        reasons: dict[str, str] = {}
        if any(status.new_corrupt_images for status in statuses):  # most steps can skip this slower exchange
            for rank_reasons in self._dist_ctx.all_gather_object(own):
                reasons |= rank_reasons
        with _between_steps():
            self._corrupt_images.add(reasons, self._train_step.config.global_batch)


@contextlib.contextmanager
def _between_steps() -> Iterator[None]:
    """Mark the errors of a block as ones that leave the training state whole."""
    try:
        yield
    except PeerError:  # saving needs every rank
        raise
    except RunError as error:
        raise StoppedBetweenSteps(error) from error
