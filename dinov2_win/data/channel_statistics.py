"""Measuring the range of deep images, and the channels of those for which ImageNet's statistics mean nothing."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.images.decoding import Decoding, decode, sample_values, subsample, value_limits
from dinov2_win.data.images.formats import read_header
from dinov2_win.data.images.image_ref import ImageRef, UnreadableImage
from dinov2_win.data.loading.corrupt_images import Skipped, too_many
from dinov2_win.system import waiting

log = logging.getLogger(__name__)

T = TypeVar("T")

_SAMPLED_IMAGES = 64
_SAMPLED_SIDE = 64
_MIN_STD = 0.01  # A constant channel must not be divided by zero.
_FEWEST_LEVELS = 8  # of the 256, below which an image has lost its contrast


def measure_channel_statistics(dataset: Dataset, channels: int, given: Data) -> Data:
    """Return `given`, with what it leaves open filled in from a fixed sample of the images."""
    measured = dataclasses.replace(
        given, value_range=given.value_range or measure_value_range(dataset, channels, given)
    )
    if channels == 3:
        return measured

    decoding = Decoding(channels, measured.value_range, given.max_pixels)
    samples = _read_each(_sample(dataset), lambda ref: subsample(decode(ref, decoding), _SAMPLED_SIDE).copy())
    pixels = np.concatenate([values.reshape(-1, channels) for values in samples]) / 255
    mean = pixels.mean(axis=0).round(4).tolist()
    std = pixels.std(axis=0).clip(min=_MIN_STD).round(4).tolist()
    return dataclasses.replace(measured, mean=given.mean or mean, std=given.std or std)


def measure_value_range(dataset: Dataset, channels: int, settings: Data) -> list[float] | None:
    """Return black and white for all deep images, or None if there are none that need them.

    One range for all keeps what an image's level means, as with temperatures. Of many bands each gets its own, which
    keeps a dim one's contrast. Gray and RGB files that state their range, as DICOM's do by a window, keep that.
    """
    is_gray_or_rgb = channels in (1, 3)
    samples = [] if is_gray_or_rgb and settings.stretch_each_image else deep_samples(dataset, channels, settings)
    if not samples:
        return None
    if not is_gray_or_rgb:
        return [limit for channel in np.concatenate(samples).T for limit in value_limits(channel)]

    low, high = value_limits(np.concatenate([values.ravel() for values in samples]))
    log.info("In all deep images, %g is black and %g is white (data.value_range).", low, high)
    flat = sum(np.ptp(value_limits(values)) < _FEWEST_LEVELS / 256 * (high - low) for values in samples)
    if 4 * flat > len(samples):
        log.warning(
            "That range leaves %d of %d sampled images almost without contrast. If their scales differ, and their "
            "levels mean nothing, set data.stretch_each_image=true.",
            flat,
            len(samples),
        )
    return [low, high]


def deep_samples(dataset: Dataset, channels: int, settings: Data) -> list[np.ndarray]:
    """Return some values [pixels, C] of each of a few images that have over 8 bits, and need a range to be shown."""
    decoding = Decoding(channels, max_pixels=settings.max_pixels)
    images = []
    for ref in _sample(dataset):
        waiting.heartbeat()
        with contextlib.suppress(UnreadableImage):  # It is reported when it is needed.
            if read_header(ref, channels).bits > 8:
                images.append(sample_values(ref, decoding, _SAMPLED_SIDE))
    if channels in (1, 3) and any(image.value_range for image in images):
        return []
    return [image.values.reshape(-1, image.values.shape[2]) for image in images if image.values.dtype != np.uint8]


def _sample(dataset: Dataset) -> list[ImageRef]:
    indices = np.linspace(0, len(dataset) - 1, _SAMPLED_IMAGES).astype(int)
    return [dataset.ref(index) for index in np.unique(indices).tolist()]


def _read_each(refs: Sequence[ImageRef], read: Callable[[ImageRef], T]) -> list[T]:
    results = []
    corrupt_images: Skipped = {}
    for ref in refs:
        waiting.heartbeat()
        try:
            results.append(read(ref))
        except UnreadableImage as error:
            corrupt_images[ref.name] = str(error)
    if not results:
        raise too_many(corrupt_images)
    return results
