"""Defaults, then a YAML file, then `key=value` overrides, merged strictly into a `Config`."""

import dataclasses
import difflib
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dinov2_win.config import original, yaml_text
from dinov2_win.config.schema import Config
from dinov2_win.config.validation import validate
from dinov2_win.errors import UserError

log = logging.getLogger(__name__)

# A wheel has the presets inside the package. A checkout has them beside it.
_PACKAGE = Path(__file__).parent.parent
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class Setting(NamedTuple):
    value: Any
    origin: str  # where the user wrote it, for messages


Settings = dict[str, Setting]


def flatten(config: Config) -> dict[str, Any]:
    """Every value by its dotted key."""
    sections = dataclasses.asdict(config)
    version = sections.pop("version")
    return {"version": version} | {f"{name}.{key}": v for name, keys in sections.items() for key, v in keys.items()}


_DEFAULTS = flatten(Config())
_SECTIONS = {key.partition(".")[0] for key in _DEFAULTS if "." in key}


def find_config(name: str) -> Path:
    """An existing file, or else the shipped preset of that name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    preset = PRESETS / (path.name.removesuffix(".yaml") + ".yaml")
    if path.parent.name in ("", "configs") and preset.is_file():
        return preset
    presets = ", ".join(sorted(file.stem for file in PRESETS.glob("*.yaml")))
    raise UserError(f"There is no config file {name}. Give the path of a YAML file, or a preset: {presets}.")


def preset_name(name: str) -> str:
    """The name of the shipped preset that `name` finds, or an empty string for a file of the user's."""
    path = find_config(name)
    return path.stem if path.resolve().parent == PRESETS.resolve() else ""


def read_settings(path: Path) -> Settings:
    root = yaml_text.parse(yaml_text.read_text(path), str(path))
    if root is None:
        log.warning("%s holds no settings, so the defaults apply.", path)
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}, line {root.start_mark.line + 1}: expected sections of `key: value` lines.")
    return _checked(_leaves(root, "", str(path)))


def parse_overrides(overrides: Sequence[str]) -> Settings:
    settings = []
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UserError(f"Cannot make sense of '{override}'. Settings are written as section.key=value.")
        value: Any = text
        if not isinstance(_DEFAULTS.get(key), str):
            node = yaml_text.parse(text, override)
            value = None if node is None else _value(node, override)
        settings.append((key, Setting(value, "The command line")))
    return _checked(iter(settings))


def build_config(*layers: Settings) -> Config:
    """Merge `layers` over the defaults, the last one winning, and check the result."""
    merged = OmegaConf.structured(Config)
    for layer in layers:
        for key, (value, origin) in layer.items():
            try:
                OmegaConf.update(merged, key, _prepared(key, value), merge=False)
            except (OmegaConfBaseException, ValueError) as error:
                raise UserError(f"{origin}: {key} cannot be {value!r}. {str(error).splitlines()[0]}.") from error
    config = cast(Config, OmegaConf.to_object(merged))
    validate(flatten(config), config)
    return config


def with_values(config: Config, changes: dict[str, Any]) -> Config:
    """A checked copy, with `changes` by dotted key."""
    return build_config({key: Setting(value, "The config") for key, value in (flatten(config) | changes).items()})


def dump_config(config: Config) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True, width=10_000)


def _leaves(node: yaml.MappingNode, prefix: str, file: str) -> Iterator[tuple[str, Setting]]:
    seen = set()
    # Merged (`<<`) entries come first, so that the mapping's own entries win.
    for key_node, child in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
        key, origin = f"{prefix}{key_node.value}", f"{file}, line {key_node.start_mark.line + 1}"
        if key in seen:
            raise UserError(f"{origin}: {key} appears twice. Keep one.")
        seen.add(key)
        if isinstance(child, yaml.MappingNode):
            yield from _leaves(child, prefix if key_node.value == "<<" else f"{key}.", file)
        elif not (key in _SECTIONS and yaml_text.is_null(child)):
            yield key, Setting(_value(child, origin), origin)


def _value(node: yaml.Node, origin: str) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if yaml_text.is_null(node) else node.value
    if all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise UserError(f"{origin}: expected a value, or a plain list such as [0.1, 0.5].")


def _checked(settings: Iterator[tuple[str, Setting]]) -> Settings:
    result: Settings = {}
    renamed: Settings = {}
    for written_key, setting in settings:
        if translated := original.translate(written_key, setting.value):
            key, value = translated
            if key in _SECTIONS:
                raise UserError(f"{setting.origin}: {key} is a section. Put `key: value` lines under it, indented.")
            if key not in _DEFAULTS:
                raise UserError(f"{setting.origin}: there is no setting {key}. Did you mean {_nearest(key)}?")
            (result if key == written_key else renamed)[key] = Setting(value, setting.origin)
    # Our name wins over the original's, unless it is left empty.
    return result | {key: setting for key, setting in renamed.items() if not (key in result and result[key].value)}


def _nearest(key: str) -> str:
    """Judged by the last part as well as the whole, since a key may sit in the wrong section."""

    def likeness(known: str) -> float:
        pairs = [(key, known), (key.rpartition(".")[2], known.rpartition(".")[2])]
        return sum(difflib.SequenceMatcher(None, a.lower(), b.lower()).ratio() for a, b in pairs)

    return max(_DEFAULTS, key=likeness)


def _prepared(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_prepared(key, item) for item in value]
    if isinstance(_DEFAULTS[key], str) and value is None:
        return ""
    if not isinstance(value, str):
        return value
    if value == "???":
        raise ValueError("Fill in a value")
    if _DEFAULTS[key] is None and value == "auto":
        return None
    if not isinstance(_DEFAULTS[key], str) and re.fullmatch(r"\d{1,9}(\.0*)?([eE]\+?0?\d)?", value):
        return int(float(value))  # 1e5 and 100.0 are fine as counts
    # Paths are text: `${` must not start an OmegaConf interpolation.
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
