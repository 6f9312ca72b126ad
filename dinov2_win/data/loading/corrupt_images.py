"""Keeping count of the images that could not be read, and stopping when they are too many."""

import logging
import math

from dinov2_win.errors import UserError

log = logging.getLogger(__name__)

Skipped = dict[str, str]  # Why each image could not be read, by its name.

_ALWAYS_TOLERATED = 10  # So few corrupt images pass, unless they are most of the dataset.


class CorruptImageReport:
    """Logs each corrupt image once, and raises once their share of the dataset clearly exceeds `max_fraction`."""

    def __init__(self, dataset_size: int, max_fraction: float) -> None:
        self._dataset_size = dataset_size
        self._max_fraction = max_fraction
        self.reasons: Skipped = {}  # of all images that have been skipped so far
        self._images_read = 0

    def unknown(self, skipped: Skipped) -> Skipped:
        """Return those of `skipped` that have not been reported yet."""
        return {name: reason for name, reason in skipped.items() if name not in self.reasons}

    def add(self, skipped: Skipped, images_read: int) -> None:
        """Record that `images_read` more images were read, and that `skipped` were corrupt."""
        for name, reason in self.unknown(skipped).items():
            log.warning("Skipping %s: %s.", name, reason.rstrip("."))
        self.reasons |= skipped
        self._images_read = min(self._images_read + images_read, self._dataset_size)
        if self._max_fraction < 1 and len(self.reasons) > self._tolerated_count():
            raise too_many(self.reasons)

    def adopt(self, other: "CorruptImageReport") -> None:
        """Take on the count of `other`, which is a copy of this report that has seen more images."""
        self.reasons = other.reasons
        self._images_read = other._images_read

    def _tolerated_count(self) -> float:
        """Allow four standard deviations for chance, since the images read so far are only a sample."""
        expected = self._max_fraction * self._images_read
        unread_fraction = 1 - self._images_read / self._dataset_size
        deviation = math.sqrt(expected * unread_fraction)
        return max(expected + 4 * deviation, min(_ALWAYS_TOLERATED, self._dataset_size / 2))


def too_many(skipped: Skipped) -> UserError:
    """Return the error that ends a command because of these corrupt images."""
    name, reason = next(iter(skipped.items()))
    return UserError(
        f"Too many images cannot be read ({len(skipped)} so far), such as {name}: {reason.rstrip('.')}. To go on "
        "without them, raise data.max_damaged_fraction, or remove them (a run then needs --accept-changed-data)."
    )
