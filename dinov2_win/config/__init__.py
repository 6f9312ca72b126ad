"""Settings: the typed schema, and reading it from YAML files and the command line."""

from dinov2_win.config.loading import (
    build_config,
    dump_config,
    find_config,
    flatten,
    parse_overrides,
    read_settings,
    with_values,
)
from dinov2_win.config.schema import Config

__all__ = [
    "Config",
    "build_config",
    "dump_config",
    "find_config",
    "flatten",
    "parse_overrides",
    "read_settings",
    "with_values",
]
