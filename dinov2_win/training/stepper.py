"""The trainer, fed from the loader: one call for each step, after which all ranks know the same things."""

import itertools
import time
from typing import NamedTuple

import torch

from dinov2_win.data.damage import DamageReport
from dinov2_win.data.dataset import Dataset
from dinov2_win.data.loader import Loader
from dinov2_win.runtime import waiting
from dinov2_win.training.balance import Balancer
from dinov2_win.training.step import Trainer
from dinov2_win.training.timing import Times


class Outcome(NamedTuple):
    values: dict[str, float]
    times: list[Times]  # each rank's
    stop_requested: bool  # of any rank
    now: float  # the first rank's clock, in seconds since this stepper was made


class Stepper:
    def __init__(self, trainer: Trainer, dataset: Dataset, damage: DamageReport) -> None:
        world, config, plan = trainer.world, trainer.config, trainer.plan
        self._trainer, self._damage = trainer, damage
        self.balancer = Balancer(
            config.micro_batches, world.size, config.parallel.balance and plan.strategy != "fsdp_full"
        )
        self._loader = Loader(dataset, config, world.device, plan.dtype, plan.workers, max(self.balancer.counts))
        self._share, self._started = range(0), time.monotonic()

    def __enter__(self) -> "Stepper":
        return self

    def __exit__(self, *_: object) -> None:
        self._loader.__exit__()

    def step(self) -> Outcome:
        trainer, world = self._trainer, self._trainer.world
        trainer.clock.start()
        with trainer.clock.loading():
            if (share := self.balancer.share(world.rank)) != self._share:
                self._share, self._stream = share, self._loader.stream(itertools.count(trainer.steps_done), share)
            batches = list(itertools.islice(self._stream, len(share)))
        values = trainer.step(batches)
        times, work = trainer.clock.read()

        damaged = self._damage.unknown({name: why for batch in batches for name, why in batch.skipped.items()})
        own = [*times, work, waiting.stop_requested.is_set(), len(damaged), time.monotonic() - self._started]
        news = world.stack(torch.tensor(own))
        *_, works, stops, damages, clocks = news.T.tolist()
        everyones = world.collect(damaged) if any(damages) else []
        self._damage.add({name: why for found in everyones for name, why in found.items()}, trainer.config.global_batch)
        ranks = [Times(*row) for row in news[:, : len(times)].tolist()]
        self.balancer.observe(works, ranks[0].iter_time)
        return Outcome(values, ranks, any(stops), clocks[0])
