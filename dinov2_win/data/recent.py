"""Keeping what was costly to read of the latest files, since their frames and tiles are asked for one by one."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the values that were used last, as long as their sizes add up to no more than `limit`, and always one."""

    def __init__(self, limit: int, size_of: Callable[[T], int] = lambda _: 1) -> None:
        self._limit = limit
        self._size_of = size_of
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._size = 0

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the value of `key`, which is made if it has not been kept."""
        if key not in self._values:
            self._values[key] = make()
            self._size += self._size_of(self._values[key])
        self._values.move_to_end(key)
        while self._size > self._limit and len(self._values) > 1:
            _, oldest = self._values.popitem(last=False)
            self._size -= self._size_of(oldest)
        return self._values[key]
