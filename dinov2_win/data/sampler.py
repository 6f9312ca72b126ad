"""Sample order and random numbers, as functions of the seed and the position in the run alone."""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    """Separate streams of random numbers. The values are part of what makes a run repeatable."""

    ORDER = 0
    SPARES = 1
    CROPS = 2
    MASKS = 3
    COLOR = 4
    DEPTH = 5


def random_stream(seed: int, purpose: Purpose, step: int = 0, micro_batch: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, step, micro_batch])


class Sampler:
    """An endless sequence of passes over `size` images, each in a fresh order."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed = size, seed
        self._pass, self._order = -1, np.empty(0, np.uint32)

    def take(self, start: int, count: int) -> list[int]:
        return [self._at(*divmod(position, self.size)) for position in range(start, start + count)]

    def _at(self, number: int, offset: int) -> int:
        if number != self._pass:
            self._pass, self._order = number, np.arange(self.size, dtype=np.uint32)
            random_stream(self.seed, Purpose.ORDER, number).shuffle(self._order)
        return int(self._order[offset])
