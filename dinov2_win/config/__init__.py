"""The settings. schema.py declares them, loading.py merges what the user gave, and resolved.py fixes the rest."""

from dinov2_win.config.declaration import OnResume
from dinov2_win.config.loading import (
    build_config,
    dump_config,
    find_config,
    parse_overrides,
    read_settings,
    with_values,
)
from dinov2_win.config.resolved import ResolvedConfig, resolve
from dinov2_win.config.schema import Config, defaults, flatten, keys_with

__all__ = [
    "Config",
    "OnResume",
    "ResolvedConfig",
    "build_config",
    "defaults",
    "dump_config",
    "find_config",
    "flatten",
    "keys_with",
    "parse_overrides",
    "read_settings",
    "resolve",
    "with_values",
]
