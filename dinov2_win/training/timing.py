"""Where a step's time goes, and what to do about it."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dinov2_win.training.stopwatch import Stopwatch, blocked_seconds

_NOTABLE = 0.15  # of a step


class Times(NamedTuple):
    """In seconds. The three parts add up to the first."""

    iter_time: float
    data_time: float
    compute_time: float
    communication_time: float  # only what computation did not hide, waiting for slower ranks included


class StepClock:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.forward, self.gathering, self.waiting = (Stopwatch(device) for _ in range(3))
        self.start()

    def start(self) -> None:
        self._started, self._blocked, self._loading = time.perf_counter(), blocked_seconds(self._device), 0.0

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._loading += time.perf_counter() - start

    def watch_backward(self, first_layer: nn.Module) -> None:
        """Once backward has reached `first_layer`, all that is left of it is waiting for the other ranks."""

        def after_forward(_module: nn.Module, _inputs: object, output: Tensor) -> None:
            output.register_hook(lambda _: self.waiting.start())

        first_layer.register_forward_hook(after_forward)

    def read(self) -> tuple[Times, float]:
        """The times since `start`, and that of the forward passes alone, which shows this rank's own speed."""
        total, gathering = time.perf_counter() - self._started, self.gathering.take()
        communication = self.waiting.take() + gathering + blocked_seconds(self._device) - self._blocked
        times = Times(total, self._loading, max(0.0, total - self._loading - communication), communication)
        return times, self.forward.take() - gathering


def bottleneck(ranks: list[Times], device: torch.device) -> str:
    """Judged over all ranks, since one rank's slow loader or card looks like communication to the others."""
    step = max(times.iter_time for times in ranks)
    data = max(times.data_time for times in ranks) / step
    least, most = (pick(times.communication_time for times in ranks) / step for pick in (min, max))
    if data > max(_NOTABLE, least):
        remedy = "Raise train.num_workers, move the images to a faster disk, or shrink very large ones once."
        return f"loading images ({data:.0%} of a step). {remedy}"
    if least > _NOTABLE:
        remedy = "A larger train.global_batch_size exchanges gradients less often; parallel.strategy=ddp sends least."
        return f"communication ({least:.0%} of a step). {remedy}"
    if most > 2 * _NOTABLE:
        remedy = "A larger train.global_batch_size gives more micro-batches to share out by speed."
        return f"a slower rank, for which others wait {most:.0%} of a step. {remedy}"
    remedy = (
        "Only more cards or a smaller model would help much." if device.type == "cuda" else "A GPU would help most."
    )
    return f"computation, as it should be. {remedy}"
