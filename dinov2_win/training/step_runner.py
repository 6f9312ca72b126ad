"""Feeds the training step from the loader, and after each step tells every rank what the others know."""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from dinov2_win.data.corrupt_images import CorruptImageReport
from dinov2_win.data.dataset import Dataset
from dinov2_win.data.loader import Loader, MicroBatch
from dinov2_win.distributed.agreement import as_run_error, failing_together
from dinov2_win.errors import PeerError, RunError
from dinov2_win.system import waiting
from dinov2_win.training.load_balancer import LoadBalancer
from dinov2_win.training.timing import StepTimes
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


class StepRunner:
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
        self._loader = Loader(
            dataset, config, self._dist_ctx.device, plan.dtype, plan.workers, ahead=max(self.balancer.counts)
        )
        self._micro_batch_ids = range(0)
        self._stream: Iterator[MicroBatch] = iter(())

    def __enter__(self) -> "StepRunner":
        return self

    def __exit__(self, *_: object) -> None:
        self._loader.__exit__()

    def step(self) -> StepResult:
        """Load this rank's micro-batches, learn from them, and exchange news with the other ranks."""
        clock = self._train_step.clock
        clock.start()
        with _between_steps(), failing_together(self._dist_ctx), clock.loading():
            micro_batches = self._load()
        metrics = self._train_step.update(self._forward_backward(micro_batches))

        corrupt = self._new_corrupt_images(micro_batches)
        statuses = self._exchange_status(len(corrupt))
        self._report_corrupt_images(corrupt, statuses)
        self.balancer.observe([status.forward_seconds for status in statuses], statuses[0].iter_time)
        return StepResult(
            metrics,
            times_by_rank=[status.times for status in statuses],
            stop_requested=any(status.stop_requested for status in statuses),
            elapsed_seconds=statuses[0].elapsed_seconds,
        )

    def _load(self) -> list[MicroBatch]:
        micro_batch_ids = self.balancer.micro_batch_ids(self._dist_ctx.rank)
        if micro_batch_ids != self._micro_batch_ids:
            self._micro_batch_ids = micro_batch_ids
            self._stream = self._loader.stream(itertools.count(self._train_step.steps_done), micro_batch_ids)
        return list(itertools.islice(self._stream, len(micro_batch_ids)))

    def _forward_backward(self, micro_batches: list[MicroBatch]) -> StepLosses:
        try:
            return self._train_step.forward_backward(micro_batches)
        except torch.OutOfMemoryError as error:
            if self._dist_ctx.size > 1:  # the other ranks wait in a collective, and cannot be told
                raise
            raise StoppedBetweenSteps(as_run_error(error)) from error

    def _exchange_status(self, new_corrupt_images: int) -> list[_RankStatus]:
        times, forward_seconds = self._train_step.clock.read()
        status = _RankStatus(
            **times._asdict(),
            forward_seconds=forward_seconds,
            stop_requested=waiting.stop_requested.is_set(),
            new_corrupt_images=new_corrupt_images,
            elapsed_seconds=time.perf_counter() - self._started,
        )
        rows = self._dist_ctx.all_gather(torch.tensor(status)).tolist()
        return [_RankStatus._make(row) for row in rows]

    def _new_corrupt_images(self, micro_batches: list[MicroBatch]) -> dict[str, str]:
        reasons: dict[str, str] = {}
        for batch in micro_batches:
            reasons |= batch.corrupt_images
        return self._corrupt_images.unknown(reasons)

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
