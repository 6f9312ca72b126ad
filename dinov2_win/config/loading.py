"""Building a `Config` from layers: the defaults, then a YAML file, then `key=value` arguments.

A layer maps dotted keys to values, and remembers where each was written so that a message can point there.
"""

import copy
import dataclasses
import difflib
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dinov2_win.config import original, spellings, yaml_text
from dinov2_win.config.schema import DECLARATIONS, Config, defaults, flatten
from dinov2_win.config.validation import validate
from dinov2_win.errors import UserError
from dinov2_win.system.text import read_text

log = logging.getLogger(__name__)

# A wheel has the presets inside the package. A checkout has them beside it.
_PACKAGE = Path(__file__).parent.parent
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_DEFAULTS = defaults()
_SECTIONS = {key.partition(".")[0] for key in _DEFAULTS if "." in key}
_TEXT_KEYS = {key for key, declaration in DECLARATIONS.items() if declaration.annotation is str}
_LEAST_SIMILARITY = 0.75  # of a key that is worth suggesting
_YAML_MERGE_KEY = "<<"

AnyConfig = TypeVar("AnyConfig", bound=Config)


class Setting(NamedTuple):
    """A value as the user wrote it, and the place where they did."""

    value: Any
    origin: str


Settings = dict[str, Setting]


def find_config(name: str) -> Path:
    """Return the existing file of that name, or else the shipped preset."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    preset = PRESETS / (path.name.removesuffix(".yaml") + ".yaml")
    if path.parent.name in ("", "configs") and preset.is_file():
        return preset
    presets = ", ".join(sorted(file.stem for file in PRESETS.glob("*.yaml")))
    raise UserError(f"There is no config file {name}. Give the path of a YAML file, or a preset: {presets}.")


def preset_name(name: str) -> str:
    """Return the name of the shipped preset that `name` finds, or an empty string for a file of the user's."""
    path = find_config(name)
    return path.stem if path.resolve().parent == PRESETS.resolve() else ""


def read_settings(path: Path, skips_unknown: bool = False) -> Settings:
    """Return the layer that a YAML file holds. With `skips_unknown`, keys that are not ours only get a notice."""
    root = yaml_text.parse(read_text(path, yaml_text.MAX_BYTES, "a config file"), str(path))
    if root is None:
        log.warning("%s holds no settings, so the defaults apply.", path)
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path}, line {root.start_mark.line + 1}: expected sections of `key: value` lines.")
    if not skips_unknown:
        return _to_layer(_walk_mapping(root, path))
    entries = dict(_walk_mapping(root, path, is_lenient=True))
    if unknown := [key for key in entries if key not in _DEFAULTS and not original.is_known(key)]:
        log.info("Leaving out what %s says of %s.", path, ", ".join(unknown[:10]))
    return {key: setting for key, setting in entries.items() if key in _DEFAULTS}


def parse_overrides(overrides: Sequence[str]) -> Settings:
    """Return the layer that `section.key=value` arguments make."""
    entries = []
    for override in overrides:
        key, equals_sign, text = override.partition("=")
        if not equals_sign:
            raise UserError(f"Cannot make sense of '{override}'. Settings are written as section.key=value.")
        value: Any = text
        is_one_pattern = key in ("data.include", "data.exclude") and not (text.startswith("[") and text.endswith("]"))
        if key not in _TEXT_KEYS and not is_one_pattern:  # Text, such as a path, must not be read as YAML.
            value = _node_value(yaml_text.parse(text, override), override)
        entries.append((key, Setting(value, "The command line")))
    return _to_layer(entries)


def with_divisible_batch(preset: Settings, typed: Settings) -> Settings:
    """Return a `preset` whose global batch is a multiple of any micro-batch that the user has `typed`."""
    key = "train.global_batch_size"
    if key not in preset or key in typed or "train.batch_size_per_gpu" not in typed:
        return preset
    size = build_config(preset, typed, {key: Setting(None, "")}).train.batch_size_per_gpu
    wanted = int(preset[key].value)
    nearest = size * max(round(wanted / size), 1)
    if nearest != wanted:
        log.info("Micro-batches of %d do not divide the preset's step of %d, so it takes %d.", size, wanted, nearest)
    return preset | {key: preset[key]._replace(value=nearest)}


def build_config(*layers: Settings) -> Config:
    """Merge `layers` over the defaults, the last one winning, and check the result."""
    return _merge(Config(), map(_with_whole_augment_preset, layers))


def with_values(config: AnyConfig, changes: dict[str, Any]) -> AnyConfig:
    """Return a checked copy of `config`, of the same type, with `changes` by dotted key."""
    current = flatten(config)
    return _merge(config, [{key: Setting(new, "The config") for key, new in changes.items() if new != current[key]}])


def dump_config(config: Config) -> str:
    """Return YAML text that `read_settings` reads back as the same settings."""
    values = dataclasses.asdict(config)
    for section in (values["train"], values["evaluation"]):
        if "\n" in section["dataset_path"]:
            section["dataset_path"] = section["dataset_path"].split("\n")
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=10_000)


def _with_whole_augment_preset(layer: Settings) -> Settings:
    """A layer that names a preset gets all of it, except for what that same layer sets."""
    preset = layer.get("augment.preset")
    if preset is None:
        return layer
    return {key: Setting(None, preset.origin) for key in _DEFAULTS if key.startswith("augment.")} | layer


def _merge(base: AnyConfig, layers: Iterable[Settings]) -> AnyConfig:
    config = copy.deepcopy(base)
    for layer in layers:
        for key, setting in layer.items():
            section, _, name = key.rpartition(".")
            setattr(getattr(config, section) if section else config, name, _converted(key, setting))
    validate(config)
    return config


def _converted(key: str, setting: Setting) -> Any:
    """Let OmegaConf give a value its declared type. Merging whole configs would take it fifty times as long."""
    if setting.value == "???":  # OmegaConf's mark for a missing value
        raise _bad_value(key, setting, reason="Fill in a value")
    holder = OmegaConf.structured(_holder_of(DECLARATIONS[key].annotation))
    try:
        OmegaConf.update(holder, "value", spellings.for_omegaconf(key, setting.value))
        return cast(dict, OmegaConf.to_container(holder, resolve=True))["value"]
    except OmegaConfBaseException as error:
        raise _bad_value(key, setting, reason=spellings.what_it_takes(key)) from error
    except ValueError as error:
        raise _bad_value(key, setting, reason=str(error)) from None


@functools.cache
def _holder_of(annotation: Any) -> type:
    return dataclasses.make_dataclass("Holder", [("value", annotation)])


def _bad_value(key: str, setting: Setting, reason: str) -> UserError:
    return UserError(f"{setting.origin}: {key} cannot be {setting.value!r}. {reason}.")


def _walk_mapping(
    mapping: yaml.MappingNode, path: Path, prefix: str = "", is_lenient: bool = False
) -> Iterator[tuple[str, Setting]]:
    """Yield the dotted key and the setting of each value in a YAML mapping, at any depth."""
    # Entries that are merged in with `<<` come first, so that the mapping's own entries win.
    entries = sorted(mapping.value, key=lambda entry: entry[0].value != _YAML_MERGE_KEY)
    seen = set()
    for key_node, value_node in entries:
        key = f"{prefix}{key_node.value}"
        origin = f"{path}, line {key_node.start_mark.line + 1}"
        if key in seen:
            raise UserError(f"{origin}: {key} appears twice. Keep one.")
        seen.add(key)

        is_empty_section = key in _SECTIONS and yaml_text.is_null(value_node)
        if isinstance(value_node, yaml.MappingNode):
            inner_prefix = prefix if key_node.value == _YAML_MERGE_KEY else f"{key}."
            yield from _walk_mapping(value_node, path, inner_prefix, is_lenient)
        elif is_lenient and key not in _DEFAULTS:  # Its value may have any form.
            yield key, Setting(None, origin)
        elif not is_empty_section:
            yield key, Setting(_node_value(value_node, origin), origin)


def _node_value(node: yaml.Node | None, origin: str) -> Any:
    """Return a node's text, list of texts, or None. The schema decides later what a text stands for."""
    if node is None or yaml_text.is_null(node):
        return None
    if isinstance(node, yaml.ScalarNode):
        return node.value
    if all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    raise UserError(f"{origin}: expected a value, or a plain list such as [0.1, 0.5].")


def _to_layer(entries: Iterable[tuple[str, Setting]]) -> Settings:
    """Translate the keys of the original DINOv2, and refuse any key that the schema lacks."""
    layer: Settings = {}
    renamed: Settings = {}
    for written_key, setting in entries:
        try:
            translation = original.translate(written_key, setting.value)
        except ValueError as error:
            raise _bad_value(written_key, setting, reason=str(error)) from None
        if translation is None:
            continue
        key, value = translation
        _check_key(key, setting.origin)
        if key == written_key:
            layer[key] = Setting(value, setting.origin)
        else:
            renamed[key] = Setting(value, setting.origin)

    # Where a setting is given under both names, ours wins unless it is left empty.
    for key, setting in renamed.items():
        if key not in layer or not layer[key].value:
            layer[key] = setting
    return layer


def _check_key(key: str, origin: str) -> None:
    if key in _SECTIONS:
        raise UserError(f"{origin}: {key} is a section. Put `key: value` lines under it, indented.")
    if key not in _DEFAULTS:
        nearest = max(_DEFAULTS, key=lambda known: _similarity(key.lower(), known.lower()))
        is_near = _similarity(key.lower(), nearest.lower()) >= _LEAST_SIMILARITY
        advice = f"Did you mean {nearest}?" if is_near else "docs/configuration.md lists them all."
        raise UserError(f"{origin}: there is no setting {key}. {advice}")


def _similarity(first: str, second: str) -> float:
    """Compare two keys by their last parts as well as whole, since a key may sit in the wrong section."""
    whole = difflib.SequenceMatcher(a=first, b=second)
    last_parts = difflib.SequenceMatcher(a=first.rpartition(".")[2], b=second.rpartition(".")[2])
    return 0.2 * whole.ratio() + 0.8 * last_parts.ratio()
