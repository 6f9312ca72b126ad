"""Keeping count of the images that could not be read."""

import logging

from dinov2_win.errors import UserError

log = logging.getLogger(__name__)

Skipped = dict[str, str]  # the reason, by image


class CorruptImageReport:
    def __init__(self, dataset_size: int, max_fraction: float) -> None:
        self._size, self._max_fraction = dataset_size, max_fraction
        self._known: Skipped = {}
        self._read = 0

    def unknown(self, skipped: Skipped) -> Skipped:
        return {name: reason for name, reason in skipped.items() if name not in self._known}

    def add(self, skipped: Skipped, images_read: int) -> None:
        """Count `images_read` more, and log each skipped one once. A few pass, unless they are most of the dataset."""
        for name, reason in self.unknown(skipped).items():
            log.warning("Skipping %s: %s.", name, reason.rstrip("."))
        self._known |= skipped
        self._read = min(self._read + images_read, self._size)
        expected = self._max_fraction * self._read
        chance = 4 * (expected * (1 - self._read / self._size)) ** 0.5  # what has been read is only a sample
        if len(self._known) > max(expected + chance, min(10, self._size / 2)) and self._max_fraction < 1:
            raise too_many(self._known)


def too_many(skipped: Skipped) -> UserError:
    name, reason = next(iter(skipped.items()))
    return UserError(
        f"Too many images cannot be read ({len(skipped)} so far), such as {name}: {reason.rstrip('.')}. To go on "
        "without them, raise data.max_damaged_fraction, or remove them (a run then needs --accept-changed-data)."
    )
