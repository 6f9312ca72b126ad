"""Counts what a card does during a call: by torch's profiler, or on a simulated card by its own counters."""

import importlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from dinov2_win.system import gpus, hardware

_BUS_COPIES = ("Memcpy HtoD", "Memcpy DtoH")


class Activity(NamedTuple):
    """A card's work."""

    launches: float  # of kernels and copies
    busy_seconds: float  # in kernels; copies over the bus run beside them


def measure_activity(call: Callable[[], object], device: torch.device) -> Activity:
    """Return what `call` makes the card do."""
    hardware.synchronize(device)
    if gpus.is_simulated(hardware.device_name(device)):
        cardsim = importlib.import_module("cardsim")
        before = cardsim.counters()
        call()
        after = cardsim.counters()
        return Activity(after.launches - before.launches, after.busy_seconds - before.busy_seconds)

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        call()
        hardware.synchronize(device)
    return summarize(event for event in profiler.events() or [] if event.device_type == DeviceType.CUDA)


def summarize(events: Iterable[Any]) -> Activity:
    """Add up the profiler's `events`."""
    spans = [(event.name, event.time_range.elapsed_us()) for event in events]
    microseconds = sum(elapsed for name, elapsed in spans if not name.startswith(_BUS_COPIES))
    return Activity(len(spans), microseconds / 1e6)
