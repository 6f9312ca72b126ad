"""The settings that a run's weights pass on to later commands: what its images are, and how they may be changed."""

import logging
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from dinov2_win.config.loading import AnyConfig, with_values
from dinov2_win.config.schema import Config, defaults, flatten
from dinov2_win.models.architecture import ARCH_OVERRIDE_KEYS

log = logging.getLogger(__name__)

TILES = ("data.tile_size", "data.min_tile_contrast")
FILTERS = ("data.include", "data.exclude")
AUGMENTATION = tuple(key for key in defaults() if key.startswith("augment."))


class Given(NamedTuple):
    """The settings of a command on finished weights, which may pass on any others."""

    config: Config
    keys: frozenset[str] = frozenset()  # that the user has set, even if to their defaults

    @property
    def arch_overrides(self) -> dict[str, Any]:
        """What the user has set of the architecture, which weights from other projects do not show in full."""
        return {key: getattr(self.config.student, key) for key in ARCH_OVERRIDE_KEYS if f"student.{key}" in self.keys}


def inherited_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a run's settings that its weights keep."""
    return {key: values[key] for key in (*TILES, *FILTERS, *AUGMENTATION)}


def inheriting(config: AnyConfig, stored: Mapping[str, Any], given: Collection[str], source: str) -> AnyConfig:
    """Return `config` with the settings that are `stored` with `source`, except for those that the user has `given`."""
    if "augment.preset" in given:
        given = {*given, *AUGMENTATION}
    current = flatten(config)
    changes = {key: value for key, value in stored.items() if key not in given and value != current[key]}
    # A resolved config spells its preset out, which is no news.
    shown = {key: value for key, value in changes.items() if current[key] is not None}
    if shown:
        log.info("Following %s: %s.", source, ", ".join(f"{key}={value}" for key, value in shown.items()))
    return with_values(config, changes) if changes else config
