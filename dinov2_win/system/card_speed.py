"""Short trials of one card: how fast it multiplies, how fast its slot copies, and which precision suits it."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator

import torch

from dinov2_win.system.hardware import synchronize

TRIAL_BYTES = 1 << 28  # A card with less free memory is of no use at any speed.

_WARM_UP_PRODUCTS = 256  # An idle card runs at a low clock, and its slot at a low speed.
_SIDES = (256, 512, 1024, 2048, 4096)
_PRODUCTS_IN_A_TIMING = 4
_COPY_BYTES = (1 << 20, 4 << 20, 16 << 20)
_LONG_ENOUGH_SECONDS = 0.01  # to outweigh the cost of launching
_TRIAL_SECONDS = 0.08
_FP32_LEAD = 1.4  # by which its products must be faster, to make up for twice the bytes in all else

Trial = tuple[int, Callable[[], float]]  # an amount of work, and a function that does it and returns its seconds


def best_precision(device: torch.device) -> str:
    """Return the fastest precision in which `device` trains well. bf16 is as fast as fp16, but 8 times as coarse."""
    if device.type == "cpu":
        return "fp32"
    capability = torch.cuda.get_device_capability(device)
    if capability < (7, 0):
        return "fp32"
    if has_bf16(device):
        return "fp16"
    # The GTX 16 and T series share their capability with the RTX 20, but lack its tensor cores.
    is_slow = product_flops(device, torch.float32) > _FP32_LEAD * product_flops(device, torch.float16)
    return "fp32" if is_slow else "fp16"


def has_bf16(device: torch.device) -> bool:
    """Return whether `device` computes in bf16, as cards do from the RTX 30 on."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def product_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of large matrix products on a card. A slow card stops at smaller ones."""
    _warm_up(device)

    def trials() -> Iterator[Trial]:
        for side in _SIDES:
            matrix = torch.randn(side, side, device=device, dtype=dtype)
            multiply = functools.partial(_multiply, matrix, _PRODUCTS_IN_A_TIMING)
            multiply()  # The first call loads its kernel.
            yield _PRODUCTS_IN_A_TIMING * 2 * side**3, functools.partial(seconds_of, multiply, device)

    return rate_of(trials())


@functools.cache
def slot_bytes_per_second(device: torch.device) -> float:
    """Return how fast a card's memory is copied to the host's."""
    _warm_up(device)

    def trials() -> Iterator[Trial]:
        for size in _COPY_BYTES:
            on_card = torch.zeros(size, dtype=torch.uint8, device=device)
            copy = functools.partial(on_card.to, "cpu", non_blocking=True)
            yield size, functools.partial(seconds_of, copy, device)

    return rate_of(trials())


def rate_of(trials: Iterable[Trial]) -> float:
    """Return the work in a second at the first of ever larger `trials` that takes long enough, or else at the last.

    One long timing may be a passing delay, so it counts only if its repetitions are long too.
    """
    for amount, timing in trials:
        if timing() > _LONG_ENOUGH_SECONDS and (seconds := _least_seconds(timing)) > _LONG_ENOUGH_SECONDS:
            return amount / seconds
    return amount / _least_seconds(timing)


@functools.cache
def _warm_up(device: torch.device) -> None:
    _multiply(torch.zeros(32, 32, device=device), _WARM_UP_PRODUCTS)


def _multiply(matrix: torch.Tensor, times: int) -> None:
    for _ in range(times):
        torch.mm(matrix, matrix.T)


def _least_seconds(timing: Callable[[], float]) -> float:
    """Repeat a `timing` for a while, in which the card also reaches its full speed, and return the shortest time."""
    timings = [timing() for _ in range(3)]
    while sum(timings) < _TRIAL_SECONDS:
        timings.append(timing())
    return min(timings)


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Return how long the device takes for `work`."""
    synchronize(device)
    start = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - start
