"""The ways in which people write a setting's value, and how OmegaConf needs it."""

import re
import typing
from typing import Any

from dinov2_win.config.schema import DECLARATIONS

_WHOLE_NUMBER = re.compile(r"\d{1,9}(\.0*)?([eE]\+?0?\d)?")  # such as 100, 100.0 or 1e5
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")


def for_omegaconf(key: str, value: Any) -> Any:
    """Respell a value that OmegaConf would refuse or misread. Raise ValueError, with advice, if it is ambiguous."""
    declaration = DECLARATIONS[key]
    item_type, is_list = _item_type(key)
    if value is None or value in ("auto", "null"):
        if "auto" in declaration.choices:
            return "auto"
        if declaration.default is None:
            return None
    if value is None and (item_type is str or declaration.default == []):
        return [] if is_list else ""
    if key.endswith((".dataset_path", ".masks_path")) and isinstance(value, list):
        value = "\n".join(value)
    if not is_list:
        return _item(value, item_type)

    if isinstance(value, str) and item_type is not str:
        value = [item.strip() for item in value.strip("()").split(",")] if value.startswith("(") else [value]
    items = value if isinstance(value, list | tuple) else [value]
    return [_item(item, item_type) for item in items]


def what_it_takes(key: str) -> str:
    """Say in plain words what kind of value a setting takes."""
    item_type, is_list = _item_type(key)
    if is_list:
        return "It takes a list in square brackets" + ("" if item_type is str else ", of numbers such as [0.1, 0.5]")
    kinds = {
        int: "a whole number, without separators",
        float: "a number such as 0.5, with a point and no comma",
        bool: "true or false",
        str: "one text",
    }
    return f"It takes {kinds[item_type]}"


def _item_type(key: str) -> tuple[type, bool]:
    """Return the type of a setting's value, or of each item if it is a list, and whether it is one."""
    annotation = DECLARATIONS[key].annotation
    if typing.get_origin(annotation) not in (None, list):  # the X of `X | None`
        annotation = typing.get_args(annotation)[0]
    is_list = typing.get_origin(annotation) is list
    return typing.get_args(annotation)[0] if is_list else annotation, is_list


def _item(value: Any, item_type: type) -> Any:
    if not isinstance(value, str):
        return value
    if item_type is str:  # Escape `${`, and any backslashes before it, so that a path cannot start an interpolation.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    if "${" in value:
        raise ValueError("Write the value itself, since `${...}` is not expanded")
    if item_type is int and _DOTTED_THOUSANDS.fullmatch(value):
        raise ValueError(f"The dot could mark thousands or decimals: write {value.replace('.', '')} for thousands")
    return int(float(value)) if _WHOLE_NUMBER.fullmatch(value) else value
