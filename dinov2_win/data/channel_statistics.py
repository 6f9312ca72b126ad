"""Measuring images that are not RGB, for which ImageNet's statistics mean nothing."""

import dataclasses
from collections.abc import Callable

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.corrupt_images import Skipped, too_many
from dinov2_win.data.dataset import Dataset
from dinov2_win.data.decoding import Decoding, Source, UnreadableImage, decode, read_channels, thinned, value_limits
from dinov2_win.system import waiting

_IMAGES = 64


def measure_channel_statistics(dataset: Dataset, channels: int, given: Data) -> Data:
    """`given`, with what it leaves open filled in from a fixed sample of the images."""
    if channels == 3:
        return given
    value_range = given.value_range
    if value_range is None and channels > 1:
        # One range for each band and all images keeps both a dim band's contrast and each image's spectrum.
        decoding = Decoding(channels, None, given.max_pixels)
        deep = [rows for rows in _sample(dataset, lambda s: read_channels(s, decoding)[0]) if rows.dtype != np.uint8]
        if deep:
            value_range = [limit for band in np.concatenate(deep).T for limit in value_limits(band)]
    decoding = Decoding(channels, value_range, given.max_pixels)
    pixels = np.concatenate(_sample(dataset, lambda source: decode(source, decoding))) / 255
    mean, std = pixels.mean(0).round(4).tolist(), pixels.std(0).clip(min=0.01).round(4).tolist()
    return dataclasses.replace(given, value_range=value_range, mean=given.mean or mean, std=given.std or std)


def _sample(dataset: Dataset, read: Callable[[Source], np.ndarray]) -> list[np.ndarray]:
    """[pixels, bands] from each of some evenly spaced images."""
    found, skipped = [], Skipped()
    for index in np.unique(np.linspace(0, len(dataset) - 1, _IMAGES).astype(int)):
        waiting.heartbeat()
        source = dataset.source(index)
        try:
            values = thinned(read(source), 64)
            found.append(values.reshape(-1, values.shape[2]).copy())
        except UnreadableImage as error:
            skipped[source.name] = str(error)
    if not found:
        raise too_many(skipped)
    return found
