"""How fast the ranks compute and communicate, from a short trial at the start.

The figures are rounded coarsely, so that the same cards and free memory give the same plan each time.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from dinov2_win.distributed.context import DistContext
from dinov2_win.distributed.gradient_sums import GradientSums
from dinov2_win.system import card_speed, hardware

_ASSUMED_FLOPS = 0.16e12
_ASSUMED_LINK_BYTES_PER_SECOND = 12e9
_ASSUMED_NETWORK_BYTES_PER_SECOND = 1.2e9  # 10 Gbit/s

# Each lane count and generation of PCIe reaches a little over this times a power of two, so none lies near a boundary.
_PCIE_BYTES_PER_SECOND = 3e9
SLOTS = {3e9: "PCIe 3.0 x4", 6e9: "PCIe 4.0 x4 or 3.0 x8", 12e9: "PCIe 4.0 x8 or 3.0 x16", 24e9: "PCIe 4.0 x16"}
_SUMS_IN_A_TIMING = 3
_SUM_LENGTHS = (1 << 16, 1 << 18, 1 << 20, 1 << 22, 1 << 24)
_LONG_ENOUGH_SECONDS = 0.03
_TIMINGS = 3
_MOST_SECONDS_FOR_A_LENGTH = 0.25
_STILL_RISING = 1.5  # times the rate of the sums before


class Card(NamedTuple):
    """What one rank has found out about its device."""

    name: str
    free_bytes: int
    best_precision: str
    flops: dict[str, float]  # of a large matrix product, by precision
    slot_bytes_per_second: float


class Machine(NamedTuple):
    """The devices of all ranks, and the link between them."""

    cards: list[Card]
    link_bytes_per_second: float  # in each direction, as gradients cross it

    @property
    def least_free_bytes(self) -> int:
        """The free memory of the tightest rank."""
        return min(card.free_bytes for card in self.cards)

    def describe_link(self) -> str:
        """Return a sentence for the user."""
        speed = self.link_bytes_per_second
        like = f", as {SLOTS[speed]} does" if speed in SLOTS else ""
        return f"The link between the cards carries about {speed / 1e9:.2g} GB/s{like}."

    def only(self, ranks: Sequence[int]) -> "Machine":
        """Return what would be left with only these ranks. Without the slowest slot, the link is that much faster."""
        slots = self.slot_speeds()
        gain = min(slots[rank] for rank in ranks) / min(slots)
        return Machine([self.cards[rank] for rank in ranks], gain * self.link_bytes_per_second)

    def flops(self, precision: str) -> list[float]:
        """Return each rank's FLOP/s."""
        return _rounded([card.flops[precision] for card in self.cards], unit=1e12, factor=math.sqrt(2))

    def slot_speeds(self) -> list[float]:
        """Return the bytes that each rank's slot copies in a second."""
        return _rounded([card.slot_bytes_per_second for card in self.cards], unit=_PCIE_BYTES_PER_SECOND, factor=2)


def measure_machine(dist_ctx: DistContext, precision: str) -> Machine:
    """Measure the free memory and the speeds, in `precision` and in each card's best. All ranks take part."""
    device = dist_ctx.device
    free_bytes = hardware.free_memory(device, dist_ctx.device_ranks, dist_ctx.local_size)
    best_precision = card_speed.best_precision(device)
    precisions = sorted({precision, *dist_ctx.all_gather_object(best_precision)})

    # On a CPU a resumed run repeats bit for bit, if it has the same plan. So there the speeds are only assumed.
    flops = dict.fromkeys(precisions, _ASSUMED_FLOPS)
    slot = _ASSUMED_LINK_BYTES_PER_SECOND
    link = slot if dist_ctx.local_size == dist_ctx.size else _ASSUMED_NETWORK_BYTES_PER_SECOND
    if device.type == "cuda" and min(dist_ctx.all_gather_object(free_bytes)) > card_speed.TRIAL_BYTES:
        flops = {name: card_speed.product_flops(device, hardware.DTYPES[name]) for name in precisions}
        if dist_ctx.size > 1:
            slot = card_speed.slot_bytes_per_second(device)
            link = _measure_link(dist_ctx)
        hardware.forget_trials(device)

    own = Card(hardware.device_name(device), free_bytes, best_precision, flops, slot)
    return Machine(dist_ctx.all_gather_object(own), link)


def _measure_link(dist_ctx: DistContext) -> float:
    """Time sums of gradients, as a step makes them."""
    sums = GradientSums(dist_ctx, torch.float16)

    def time_sums(length: int) -> float:
        buckets = [torch.zeros(length, device=dist_ctx.device) for _ in range(_SUMS_IN_A_TIMING)]
        hardware.synchronize(dist_ctx.device)
        dist_ctx.barrier()
        start = time.perf_counter()
        for bucket in buckets:
            sums.start(bucket, bucket)
        sums.wait()
        hardware.synchronize(dist_ctx.device)
        return max(dist_ctx.all_gather_object(time.perf_counter() - start))

    bytes_per_element = _SUMS_IN_A_TIMING * sums.dtype.itemsize * 2 * (1 - 1 / dist_ctx.size)
    return _nearest(bytes_per_element * highest_rate(time_sums), unit=_PCIE_BYTES_PER_SECOND, factor=2)


def highest_rate(seconds_for: Callable[[int], float]) -> float:
    """Time ever longer sums, and return the most elements in a second. A delay can only lower a rate.

    A slow link stops at shorter sums, once two lengths in a row have taken long at much the same rate. A delay does
    not grow with the length, so under one the rate keeps rising.
    """
    highest = 0.0
    was_long = False
    for length in _SUM_LENGTHS:
        timings: list[float] = []
        while len(timings) < _TIMINGS and sum(timings) < _MOST_SECONDS_FOR_A_LENGTH:
            timings.append(seconds_for(length))
        rate = length / min(timings)
        is_level = highest / _STILL_RISING < rate < highest * _STILL_RISING
        highest = max(highest, rate)
        is_long = min(timings) > _LONG_ENOUGH_SECONDS
        if was_long and is_long and is_level:
            break
        was_long = is_long
    return highest


def _rounded(speeds: list[float], unit: float, factor: float) -> list[float]:
    """Round the highest speed, and the others' shares of it, so that nearly equal speeds come out equal."""
    highest = max(speeds)
    return [_nearest(highest, unit, factor) * _nearest(speed / highest, 1, factor) for speed in speeds]


def _nearest(value: float, unit: float, factor: float) -> float:
    """Round `value` to `unit` times a whole power of `factor`."""
    return unit * factor ** round(math.log(value / unit, factor))
