"""Copying between the host and the device, without waiting for the device. Uploaded arrays may be reused at once."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

log = logging.getLogger(__name__)

_ALIGNMENT = 16  # bytes, which the widest loads of a kernel need


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Return a copy of `array` on `device`."""
    tensor = torch.from_numpy(array)
    if device.type != "cuda":
        return tensor.clone()
    try:
        pinned = tensor.pin_memory()
    except RuntimeError as error:  # Windows limits how much memory all programs together may page-lock.
        uploaded = tensor.to(device)  # If the card itself has failed, this raises before the warning can mislead.
        _warn_once_of_pageable_memory(str(error).partition("\n")[0])
        return uploaded
    return pinned.to(device, non_blocking=True)


def upload_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    """Return a copy of each array on `device`, from one transfer. Each costs the host more than a kernel."""
    sizes = [math.ceil(array.nbytes / _ALIGNMENT) * _ALIGNMENT for array in arrays]
    starts = list(itertools.accumulate(sizes, initial=0))
    packed = np.zeros(starts.pop() + _ALIGNMENT, np.uint8)  # An empty buffer could not be viewed as another type.
    for array, start in zip(arrays, starts, strict=True):
        packed[start : start + array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)

    uploaded = upload_beside_kernels(packed, device)
    return [
        uploaded[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, start in zip(arrays, starts, strict=True)
    ]


def upload_beside_kernels(array: np.ndarray, device: torch.device) -> Tensor:
    """Return a copy of `array` on `device`. It crosses the bus while the kernels queued earlier still run.

    A card may take its uploads in order. Then one that waited for those kernels would hold up the other ranks' data.
    """
    if device.type != "cuda":
        return upload(array, device)
    with torch.cuda.stream(_upload_stream(device)):
        tensor = upload(array, device)
    compute_stream = torch.cuda.current_stream(device)
    compute_stream.wait_stream(_upload_stream(device))
    tensor.record_stream(compute_stream)
    return tensor


def start_download(tensor: Tensor) -> Callable[[], Tensor]:
    """Queue a copy of `tensor` to the host. Return a function that waits for it, but not for later kernels."""
    if not tensor.is_cuda:
        return lambda: tensor
    try:
        copy = torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)
    except RuntimeError:  # No more memory can be page-locked. Any other cause raises again.
        copy = tensor.cpu()
    arrival = torch.cuda.current_stream(tensor.device).record_event()

    def wait() -> Tensor:
        arrival.synchronize()
        return copy

    return wait


@functools.cache
def _warn_once_of_pageable_memory(reason: str) -> None:
    log.warning(
        "Memory cannot be page-locked (%s), so data reaches the card from pageable memory, more slowly.", reason
    )


@functools.cache
def _upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
