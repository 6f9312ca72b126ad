"""Write the tables of settings in docs/configuration.md from the schema: `python scripts/settings_manual.py`."""

import dataclasses
import inspect
import typing
from pathlib import Path
from typing import Any

from dinov2_win.config.declaration import Declaration, OnResume
from dinov2_win.config.schema import DECLARATIONS, Config

MANUAL = Path(__file__).parents[1] / "docs" / "configuration.md"
START_MARKER = "<!-- Generated from dinov2_win/config/schema.py by `python scripts/settings_manual.py`. -->"
END_MARKER = "<!-- End of the generated part. -->"

_TABLE_HEAD = ["| Key | Default | Meaning | Allowed values | May change on resume |", "|---|---|---|---|---|"]
_MAY_CHANGE = {OnResume.FIXED: "No", OnResume.FREE: "Yes", OnResume.LOCAL: "Yes, and by machine"}


def with_current_tables(manual: str) -> str:
    """Return the manual's text, with the part between the two markers generated anew."""
    before, rest = manual.split(START_MARKER)
    _, after = rest.split(END_MARKER)
    return f"{before}{START_MARKER}\n\n{_tables()}\n\n{END_MARKER}{after}"


def _tables() -> str:
    """Return a heading, an introduction and a table for each section, and then a table of the keys outside any."""
    blocks = []
    top_level_rows = []
    for field in dataclasses.fields(Config):
        if not dataclasses.is_dataclass(field.type):
            top_level_rows.append(_row(field.name))
            continue
        rows = [_row(f"{field.name}.{setting.name}") for setting in dataclasses.fields(field.type)]
        blocks += [f"### `{field.name}`", inspect.getdoc(field.type) or "", "\n".join(_TABLE_HEAD + rows)]
    blocks += ["### Outside the sections", "\n".join(_TABLE_HEAD + top_level_rows)]
    return "\n\n".join(blocks)


def _row(key: str) -> str:
    declaration = DECLARATIONS[key]
    cells = [
        f"`{key}`",
        f"`{_as_typed(declaration.default)}`",
        declaration.help,
        _allowed_values(declaration),
        _MAY_CHANGE[declaration.on_resume],
    ]
    return f"| {' | '.join(cells)} |"


def _as_typed(value: Any) -> str:
    """Return a value as a user would write it."""
    if value is None:
        return "auto"
    if isinstance(value, bool):
        return str(value).lower()
    if value == "":
        return "''"
    return str(value)


def _allowed_values(declaration: Declaration) -> str:
    annotation = declaration.annotation
    if declaration.choices:
        or_number = "" if annotation is str else ", or a whole number"
        return ", ".join(f"`{choice}`" for choice in declaration.choices) + or_number
    if type(None) in typing.get_args(annotation):
        annotation = typing.get_args(annotation)[0]  # The X of `X | None`.

    bounds = declaration.bounds.wording
    if annotation is str:
        return "Text"
    if annotation == list[str]:
        return "A list of texts"
    if annotation is bool:
        return "`true`, `false`"
    if declaration.min_max:
        return f"`[smallest, largest]`, each {bounds}"
    if typing.get_origin(annotation) is list:
        return f"A list, each {bounds}"
    if annotation is int:
        return f"A whole number, {bounds}"
    return bounds.capitalize()


def main() -> None:
    """Rewrite the manual of this checkout."""
    manual = with_current_tables(MANUAL.read_text(encoding="utf-8"))
    MANUAL.write_text(manual, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
