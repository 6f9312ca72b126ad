"""Timing a device's work without making the host wait for it."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from dinov2_win.distributed.backend import scheduling


class Stopwatch:
    """Adds up spans. On a CPU it stands still during blocking collectives, which `blocked_seconds` counts."""

    def __init__(self, device: torch.device) -> None:
        self._on_cuda = device.type == "cuda"
        self._started: Any = None
        self._spans: list[tuple[Any, Any]] = []

    def start(self) -> None:
        """If it is running, the span starts afresh."""
        self._started = self._now()

    def stop(self) -> None:
        if self._started is not None:
            self._spans.append((self._started, self._now()))
        self._started = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.start()
        yield
        self.stop()

    def take(self) -> float:
        """The seconds since the last call. This waits until the device has got past the last span."""
        spans, self._spans = self._spans, []
        if self._on_cuda and spans:
            spans[-1][1].synchronize()
        return sum(start.elapsed_time(end) / 1000 if self._on_cuda else end - start for start, end in spans)

    def _now(self) -> Any:
        if self._on_cuda:
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
        return time.perf_counter() - scheduling.blocked_seconds


def blocked_seconds(device: torch.device) -> float:
    """A running total. A GPU goes on working while its host is blocked, so there this says nothing."""
    return scheduling.blocked_seconds if device.type == "cpu" else 0.0
