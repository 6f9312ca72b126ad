"""Measured figures, and their table."""

from collections.abc import Sequence
from typing import NamedTuple


class Row(NamedTuple):
    name: str
    value: float
    unit: str


def milliseconds(seconds: dict[str, float]) -> list[Row]:
    return [Row(name, 1000 * value, "ms") for name, value in seconds.items()]


def table(title: str, rows: Sequence[Row]) -> str:
    return "\n".join([title, *(f"  {row.name:<52}{row.value:>10.2f} {row.unit}" for row in rows)])
