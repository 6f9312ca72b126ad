"""Keeping count of the images that could not be read."""

import logging

from dinov2_win.errors import UserError

log = logging.getLogger(__name__)

Skipped = dict[str, str]  # the reason, by image


class DamageReport:
    def __init__(self, dataset_size: int, max_fraction: float) -> None:
        self._size, self._max_fraction = dataset_size, max_fraction
        self._known: Skipped = {}

    def unknown(self, skipped: Skipped) -> Skipped:
        return {name: reason for name, reason in skipped.items() if name not in self._known}

    def add(self, skipped: Skipped, images_read: int) -> None:
        """Log each image once. A few are always tolerated, unless they are most of the dataset."""
        for name, reason in self.unknown(skipped).items():
            log.warning("Skipping %s: %s.", name, reason.rstrip("."))
        self._known |= skipped
        limit = max(self._max_fraction * min(images_read, self._size), min(10, self._size / 2))
        if len(self._known) > limit and self._max_fraction < 1:
            raise too_many(self._known)


def too_many(skipped: Skipped) -> UserError:
    name, reason = next(iter(skipped.items()))
    return UserError(
        f"Too many images cannot be read ({len(skipped)} so far), such as {name}: {reason.rstrip('.')}. "
        "Repair or remove them, or raise data.max_damaged_fraction."
    )
