"""Sample order and random numbers, as functions of the seed and the position in the run alone.

Nothing here needs saving in a checkpoint, and nothing depends on the number of ranks or workers.
"""

import zlib
from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """The separate streams of random numbers. Stored runs repeat only while these values stay as they are."""

    ORDER = 0  # The order of the images.
    SPARES = 1  # The images that stand in for corrupt ones.
    CROPS = 2  # Where each crop falls.
    MASKS = 3  # Which patches are hidden.
    COLOR = 4  # Flips, color jitter, grayscale, blur and solarization.
    DEPTH = 5  # Stochastic depth.


def random_stream(seed: int, purpose: Purpose | str, step: int = 0, micro_batch: int = 0) -> np.random.Generator:
    """Return the random numbers for one purpose in one micro-batch. Any name opens a further, independent stream."""
    stream_id = zlib.crc32(purpose.encode()) if isinstance(purpose, str) else purpose
    return np.random.default_rng([seed, stream_id, step, micro_batch])


class Sampler:
    """An endless sequence of epochs over `size` images, each epoch in a fresh order."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.seed = seed
        self._cached_epoch = -1
        self._cached_order = np.empty(0, np.uint32)

    def take(self, start: int, count: int) -> list[int]:
        """Return the indices of the `count` images from position `start` of the sequence."""
        indices = []
        for position in range(start, start + count):
            epoch, offset = divmod(position, self.size)
            indices.append(int(self._order_of(epoch)[offset]))
        return indices

    def _order_of(self, epoch: int) -> np.ndarray:
        if epoch != self._cached_epoch:
            self._cached_epoch = epoch
            self._cached_order = np.arange(self.size, dtype=np.uint32)
            random_stream(self.seed, Purpose.ORDER, epoch).shuffle(self._cached_order)
        return self._cached_order
