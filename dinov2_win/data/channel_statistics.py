"""Measuring the channels of images that are not RGB, for which ImageNet's statistics mean nothing."""

import dataclasses
from collections.abc import Callable

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.corrupt_images import Skipped, too_many
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.decoding import Decoding, decode, sample_values, subsample, value_limits
from dinov2_win.data.source import Source, UnreadableImage
from dinov2_win.system import waiting

_SAMPLED_IMAGES = 64
_SAMPLED_SIDE = 64
_MIN_STD = 0.01  # A constant channel must not be divided by zero.


def measure_channel_statistics(dataset: Dataset, channels: int, given: Data) -> Data:
    """Return `given`, with what it leaves open filled in from a fixed sample of the images."""
    if channels == 3:
        return given

    value_range = given.value_range
    if value_range is None and channels > 1:
        value_range = _measure_value_range(dataset, Decoding(channels, max_pixels=given.max_pixels))

    decoding = Decoding(channels, value_range, given.max_pixels)
    samples = _sample_pixels(dataset, lambda source: decode(source, decoding))
    pixels = np.concatenate(samples) / 255
    mean = pixels.mean(axis=0).round(4).tolist()
    std = pixels.std(axis=0).clip(min=_MIN_STD).round(4).tolist()
    return dataclasses.replace(given, value_range=value_range, mean=given.mean or mean, std=given.std or std)


def _measure_value_range(dataset: Dataset, decoding: Decoding) -> list[float] | None:
    """Return the low and the high value of each channel in turn, or None if all images have 8 bits.

    One range for each channel, shared by all images, keeps both a dim channel's contrast and each image's spectrum.
    """
    samples = _sample_pixels(dataset, lambda source: sample_values(source, decoding, _SAMPLED_SIDE))
    deep_samples = [pixels for pixels in samples if pixels.dtype != np.uint8]
    if not deep_samples:
        return None
    value_range: list[float] = []
    for channel in np.concatenate(deep_samples).T:
        value_range.extend(value_limits(channel))
    return value_range


def _sample_pixels(dataset: Dataset, read: Callable[[Source], np.ndarray]) -> list[np.ndarray]:
    """Return some pixels [pixels, C] of each of some evenly spaced images."""
    samples = []
    corrupt_images: Skipped = {}
    indices = np.linspace(0, len(dataset) - 1, _SAMPLED_IMAGES).astype(int)
    for index in np.unique(indices):
        waiting.heartbeat()
        source = dataset.source(index)
        try:
            values = subsample(read(source), _SAMPLED_SIDE)
        except UnreadableImage as error:
            corrupt_images[source.name] = str(error)
        else:
            samples.append(values.reshape(-1, values.shape[2]).copy())  # A view would keep the whole image alive.
    if not samples:
        raise too_many(corrupt_images)
    return samples
