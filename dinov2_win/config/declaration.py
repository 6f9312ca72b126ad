"""The vocabulary in which schema.py declares a setting: its default, help, allowed values and resume policy."""

import copy
import dataclasses
import enum
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


class OnResume(enum.Enum):
    """Whether a setting may differ from the value that its run began with."""

    FIXED = "fixed"  # It shapes the result, so it must stay the same.
    FREE = "free"  # It may change from one start to the next.
    LOCAL = "local"  # It may change likewise, and may also differ between the machines of one run.


@dataclass(frozen=True)
class Bounds:
    """The numbers that a setting accepts. The wording completes the sentence "It must be ..."."""

    wording: str
    contains: Callable[[float], bool]


FINITE = Bounds("a finite number", math.isfinite)
NON_NEGATIVE = Bounds("0 or more", lambda x: x >= 0)
POSITIVE = Bounds("above 0", lambda x: x > 0)
FRACTION = Bounds("between 0 and 1", lambda x: 0 <= x <= 1)
NONZERO_FRACTION = Bounds("above 0 and at most 1", lambda x: 0 < x <= 1)
BELOW_ONE = Bounds("at least 0 and below 1", lambda x: 0 <= x < 1)


def up_to(most: int, least: int = 1) -> Bounds:
    """Return the bounds of a count. They turn a slip of the finger into a message, and not into minutes of work."""
    return Bounds(f"from {least} to {most:,}", lambda x: least <= x <= most)


@dataclass(frozen=True)
class Declaration:
    """Everything that is known about one setting. Validation, resuming and the manual all read this."""

    default: Any
    help: str
    bounds: Bounds
    choices: tuple[str, ...]
    min_max: bool
    on_resume: OnResume
    names_weights: bool
    annotation: Any = None  # the field's type, which `declared_in` fills in


def setting(
    default: Any,
    help: str,
    *,
    bounds: Bounds = NON_NEGATIVE,
    choices: tuple[str, ...] = (),
    min_max: bool = False,
    on_resume: OnResume = OnResume.FIXED,
    names_weights: bool = False,
) -> Any:
    """Return a dataclass field that carries a setting's declaration.

    Args:
        default: The value if nobody gives one. A run that is older than the setting resumes with this value too.
        help: The explanation in the manual, in Markdown.
        bounds: What a number, or each number of a list, must satisfy.
        choices: The only texts that are accepted, if there is such a list.
        min_max: Whether the value is a pair [smallest, largest].
        on_resume: Whether the value may change once a run has begun.
        names_weights: Whether the value names weights, which only the main rank of a new run reads.
    """
    declaration = Declaration(default, help, bounds, choices, min_max, on_resume, names_weights)
    metadata = {"declaration": declaration}
    if isinstance(default, list):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def declared_in(section: Any, prefix: str = "") -> Iterator[tuple[str, Declaration]]:
    """Yield the dotted key and the declaration of each setting in a dataclass, and in the dataclasses that it holds."""
    for field in dataclasses.fields(section):
        key = prefix + field.name
        if dataclasses.is_dataclass(field.type):
            yield from declared_in(field.type, prefix=f"{key}.")
        else:
            yield key, dataclasses.replace(field.metadata["declaration"], annotation=field.type)
