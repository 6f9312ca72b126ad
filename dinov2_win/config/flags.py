"""Declaring a command's options once, as dataclass fields. Flags, help and the API's keywords all follow from that."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any


class Form(enum.Enum):
    """How an option is given, and what its field then holds."""

    VALUE = enum.auto()  # --steps 5
    OPTIONAL_VALUE = enum.auto()  # --eval, with a value or without
    SWITCH = enum.auto()  # --quick
    LIST = enum.auto()  # --nb-knn 10 20
    REPEATED = enum.auto()  # --exclude a --exclude b
    PAIRS = enum.auto()  # --recipe a "x=1" --recipe b "x=2"
    SOURCES = enum.auto()  # --data a --data b, as one text with a line for each
    WORD = enum.auto()  # a word without a flag
    WORDS = enum.auto()  # any number of them


@dataclasses.dataclass(frozen=True)
class Flag:
    """Everything that is known about one option. One without `help` is not shown."""

    default: Any
    help: str
    spellings: tuple[str, ...]
    form: Form
    parse: Callable[[str], Any]  # It raises ValueError, with what it expected.
    metavar: str | None
    choices: Sequence[str] | None
    setting: str  # the key of the config that it sets, if any
    heading: str = ""  # of its group in the help


REQUIRED: Any = dataclasses.MISSING


def flag(
    default: Any,
    help: str,
    *spellings: str,
    form: Form = Form.VALUE,
    parse: Callable[[str], Any] | None = None,
    metavar: str | None = None,
    choices: Sequence[str] | None = None,
    setting: str = "",
) -> Any:
    """Return a dataclass field that is an option. Without `spellings`, `batch_size` is given as `--batch-size`."""
    parse = parse or (type(default) if type(default) in (int, float) else str)
    declared = Flag(
        default, help, spellings, Form.SWITCH if default is False else form, parse, metavar, choices, setting
    )
    return dataclasses.field(default=default, metadata={"flag": declared})


@functools.cache
def flags_of(options: type) -> Mapping[str, Flag]:
    """Return a dataclass's options by their fields' names, its own first. A base class may have a `heading`."""
    fields = {own.name: own.metadata["flag"] for own in dataclasses.fields(options) if "flag" in own.metadata}
    flags: dict[str, Flag] = {}
    for owner in options.__mro__:
        for name in (name for name in vars(owner).get("__annotations__", {}) if name in fields.keys() - flags.keys()):
            spellings = fields[name].spellings or ("--" + name.replace("_", "-"),)
            flags[name] = dataclasses.replace(fields[name], spellings=spellings, heading=vars(owner).get("heading", ""))
    return flags


def whole_number(least: int = 1, most: float = math.inf) -> Callable[[str], int]:
    """Return a parser of an integer in that range."""

    def parse(text: str) -> int:
        if not (text.isdecimal() and int(text) >= least):
            raise ValueError(f"expected a whole number, {least} or more, not '{text}'")
        if int(text) > most:
            raise ValueError(f"{text} is over the limit of {most:,}")
        return int(text)

    return parse


def above_zero(text: str) -> float:
    """Parse a finite number above 0."""
    if not 0 < float(text) < math.inf:
        raise ValueError(f"expected a number above 0, not '{text}'")
    return float(text)


def dataset_flag(default: Any, help: str, *spellings: str, setting: str = "") -> Any:
    """Return an option that names a dataset."""
    return flag(default, help, *spellings, form=Form.SOURCES, metavar="DIR|FILE", setting=setting)
