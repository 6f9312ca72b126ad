"""The trainer, fed from the loader: one call for each step, after which all ranks know the same things."""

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
from dinov2_win.training.timing import Times
from dinov2_win.training.train_step import TrainStep


class StoppedBetweenSteps(RunError):
    """All ranks raise this together while their state is whole, so they can save before they report its `cause`."""

    def __init__(self, cause: RunError) -> None:
        super().__init__(*cause.args)
        self.cause = cause


class Outcome(NamedTuple):
    values: dict[str, float]
    times: list[Times]  # each rank's
    stop_requested: bool  # of any rank
    now: float  # the first rank's clock, in seconds since this stepper was made


class StepRunner:
    def __init__(self, trainer: TrainStep, dataset: Dataset, damage: CorruptImageReport) -> None:
        dist_ctx, config, plan = trainer.dist_ctx, trainer.config, trainer.plan
        self._trainer, self._damage = trainer, damage
        self.balancer = LoadBalancer(
            config.micro_batches, dist_ctx.size, config.parallel.balance and plan.strategy != "fsdp_full"
        )
        self._loader = Loader(dataset, config, dist_ctx.device, plan.dtype, plan.workers, max(self.balancer.counts))
        self._share, self._started = range(0), time.perf_counter()

    def __enter__(self) -> "StepRunner":
        return self

    def __exit__(self, *_: object) -> None:
        self._loader.__exit__()

    def step(self) -> Outcome:
        trainer, dist_ctx = self._trainer, self._trainer.dist_ctx
        trainer.clock.start()
        with _between_steps(), failing_together(dist_ctx), trainer.clock.loading():
            batches = self._load()
        values = trainer.update(self._backward(batches))
        times, work = trainer.clock.read()

        damaged = self._damage.unknown({name: why for batch in batches for name, why in batch.corrupt_images.items()})
        own = [*times, work, waiting.stop_requested.is_set(), len(damaged), time.perf_counter() - self._started]
        news = dist_ctx.all_gather(torch.tensor(own))
        *_, works, stops, damages, clocks = news.T.tolist()
        everyones = dist_ctx.all_gather_object(damaged) if any(damages) else []
        with _between_steps():
            skipped = {name: why for found in everyones for name, why in found.items()}
            self._damage.add(skipped, trainer.config.global_batch)
        ranks = [Times(*row) for row in news[:, : len(times)].tolist()]
        self.balancer.observe(works, ranks[0].iter_time)
        return Outcome(values, ranks, any(stops), clocks[0])

    def _load(self) -> list[MicroBatch]:
        share = self.balancer.share(self._trainer.dist_ctx.rank)
        if share != self._share:
            self._share, self._stream = share, self._loader.stream(itertools.count(self._trainer.steps_done), share)
        return list(itertools.islice(self._stream, len(share)))

    def _backward(self, batches: list[MicroBatch]) -> dict[str, torch.Tensor]:
        try:
            return self._trainer.backward(batches)
        except torch.OutOfMemoryError as error:
            if self._trainer.dist_ctx.size > 1:  # the other ranks wait in a collective, and cannot be told
                raise
            raise StoppedBetweenSteps(as_run_error(error)) from error


@contextlib.contextmanager
def _between_steps() -> Iterator[None]:
    try:
        yield
    except PeerError:  # saving needs every rank
        raise
    except RunError as error:
        raise StoppedBetweenSteps(error) from error
