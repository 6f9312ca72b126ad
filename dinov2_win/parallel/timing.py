"""Measuring where a step's time goes, without making the host wait for the GPU."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dinov2_win.distributed.backend import scheduling


class StepTimes(NamedTuple):
    """One rank's seconds for one step. The three parts add up to the first. The metrics file stores these names."""

    iter_time: float
    data_time: float  # spent waiting for the loader's workers
    compute_time: float
    communication_time: float  # only what computation did not hide, including the wait for slower ranks


class Stopwatch:
    """Adds up spans of a device's time: by CUDA events on a GPU, and by the clock on a CPU.

    On a CPU it stands still during blocking collectives, whose time the backend counts.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._on_cuda = device.type == "cuda"
        self._started: Any = None
        self._spans: list[tuple[Any, Any]] = []

    def start(self) -> None:
        """Begin a span. If one is open, it begins afresh."""
        self._started = self._now()

    def stop(self) -> None:
        """End the open span, if there is one."""
        if self._started is not None:
            self._spans.append((self._started, self._now()))
        self._started = None

    @property
    def is_running(self) -> bool:
        """Whether a span is open."""
        return self._started is not None

    def take(self) -> float:
        """Return the seconds since the last call. This waits until the device has passed the last span."""
        spans = self._spans
        self._spans = []
        if not self._on_cuda:
            return sum(end - start for start, end in spans)
        if spans:
            spans[-1][1].synchronize()
        return sum(start.elapsed_time(end) for start, end in spans) / 1000

    def _now(self) -> Any:
        if self._on_cuda:
            return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter() - scheduling.blocked_seconds


class StepClock:
    """Divides each step into loading, computation and communication. Hooks on the networks drive its stopwatches."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.waiting = Stopwatch(device)  # for other ranks, outside the forward passes
        self._forward = Stopwatch(device)
        self._gathering = Stopwatch(device)  # FSDP's weights and Sinkhorn's sums, inside the forward passes
        self.start()

    def start(self) -> None:
        """Begin a step."""
        self._started = time.perf_counter()
        self._blocked_before = self._blocked_seconds()

    @contextlib.contextmanager
    def waiting_for_ranks(self) -> Iterator[None]:
        """Count a block as communication."""
        stopwatch = self._gathering if self._forward.is_running else self.waiting
        stopwatch.start()
        yield
        stopwatch.stop()

    def watch_forward(self, network: nn.Module) -> None:
        """Time the forward passes of `network`."""
        network.register_forward_pre_hook(lambda *_: self._forward.start(), prepend=True)
        network.register_forward_hook(lambda *_: self._forward.stop())

    def watch_gathering(self, unit: nn.Module) -> None:
        """Time the hook in which FSDP gathers the weights of `unit`, by one hook before it and one after."""
        unit.register_forward_pre_hook(lambda *_: self._gathering.start(), prepend=True)
        unit.register_forward_pre_hook(lambda *_: self._gathering.stop())

    def watch_backward(self, first_layer: nn.Module) -> None:
        """Start `waiting` when backward reaches `first_layer`, since only the exchange of gradients is then left."""

        def after_forward(_module: nn.Module, _inputs: object, output: Tensor) -> None:
            if output.requires_grad:
                output.register_hook(lambda _: self.waiting.start())

        first_layer.register_forward_hook(after_forward)

    def read(self, loading_seconds: float = 0.0) -> tuple[StepTimes, float]:
        """Return the times since `start`, and that of the forward passes alone, which shows this rank's own speed."""
        total = time.perf_counter() - self._started
        gathering = self._gathering.take()
        blocked = self._blocked_seconds() - self._blocked_before
        communication = self.waiting.take() + gathering + blocked
        times = StepTimes(
            iter_time=total,
            data_time=loading_seconds,
            compute_time=max(0.0, total - loading_seconds - communication),
            communication_time=communication,
        )
        return times, self._forward.take() - gathering

    def _blocked_seconds(self) -> float:
        """A GPU goes on working while its host is blocked in a collective, so only a CPU loses that time."""
        return scheduling.blocked_seconds if self._device.type == "cpu" else 0.0
