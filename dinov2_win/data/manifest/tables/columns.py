"""Finding a table's columns of splits, groups and masks."""

import logging
import re
from typing import NamedTuple

from dinov2_win.data.manifest.layout import Split, split_named
from dinov2_win.data.manifest.levels import PEOPLE
from dinov2_win.data.manifest.manifest import NONE
from dinov2_win.data.manifest.mask_names import names_a_mask
from dinov2_win.data.manifest.tables.labels import as_truth, cleaned
from dinov2_win.data.manifest.tables.rows import has_image_extension, sample
from dinov2_win.data.manifest.tables.table import Table
from dinov2_win.errors import UserError
from dinov2_win.system.text import counted

log = logging.getLogger(__name__)

_SURE_SPLIT_NAMES = ["split", "partition", "datasplit"]
_SPLIT_NAMES = [*_SURE_SPLIT_NAMES, "set", "subset", "usage", "dataset", "phase"]
_TRUTH_HEADING = re.compile(r"(?:is|in|for)?(.+?)(?:image|img)?")  # as in `is_valid` and `is_training_image`
_GROUP_THINGS = f"{PEOPLE}|lesion|case|study|series|exam|scan|slide|wsi|specimen|scene|video|clip|recording|group"
_GROUP_HEADING = re.compile(
    rf"(?:{_GROUP_THINGS}|sequence|seq)(?:id|uid|instanceuid|name|number|num|no|nr|code)|(?:id)?(?:{_GROUP_THINGS})"
)
_PERSON_HEADING = re.compile(rf"(?:{PEOPLE}).+")
_ID_HEADING = re.compile(r"(?i:(?:^[a-z]?|[\W_])u?id)$|[a-z]I[Dd]$")  # as in PID, animal_id and plantId, but not valid
_CLASS_HEADING = re.compile("class|label|category|species")
_FEWEST_GROUPS = 3  # A column `group` with fewer values holds the arms of a study.
_FEWEST_UNNAMED_GROUPS = 10


class Splits(NamedTuple):
    """Each row's split, and the column that they come from."""

    values: list[Split]
    column: int


def read_splits(table: Table, given: str) -> Splits | None:
    """Return None if there is no such column. `given` may also be `COLUMN=VALUE`, which marks the validation rows."""
    if given == NONE:
        return None
    name, has_value, value = given.partition("=")
    if has_value:
        column = table.given(name)
        cells = cleaned(table.cells(column))
        if value not in cells:
            raise UserError(f"No row of {table.name} has {value} in the column {table.show([column])}.")
        return Splits([Split.VAL if cell == value else Split.TRAIN for cell in cells], column)

    named = [table.given(given)] if given else table.named(_SPLIT_NAMES)
    for column in named if given else dict.fromkeys([*named, *table.columns]):
        if column == table.file_column:
            continue
        cells = cleaned(table.cells(column))
        distinct = set(cells)
        meanings = _by_truth(table.heading(column), distinct) or _by_words(distinct, is_named=column in named)
        if meanings is not None:
            unknown = [cell for cell, split in meanings.items() if cell and split is Split.NONE]
            if unknown:
                row = min(map(cells.index, unknown))
                advice = f"Write train, val or test, or pass --split-column {NONE}."
                raise table.error(row, f"the split is {cells[row]!r}. {advice}")
            return Splits([meanings[cell] for cell in cells], column)
        if distinct - {""} and (given or table.heading(column) in _SURE_SPLIT_NAMES):
            raise UserError(
                f"In {table.name}, the column {table.show([column])} does not say which rows are for validation. Say "
                f"which value marks them, as in --split-column {table.title(column)}={max(distinct)}, or pass "
                f"--split-column {NONE}."
            )
    return None


def find_group_columns(table: Table, given: str) -> list[int]:
    """Return the columns whose equal values join rows, such as `patient_id` and `lesion_id`."""
    if given:
        return [] if given == NONE else [table.given(given)]
    named = [own for own in table.columns if own != table.file_column and _GROUP_HEADING.fullmatch(table.heading(own))]
    fewest = {column: 2 if _PERSON_HEADING.fullmatch(table.heading(column)) else _FEWEST_GROUPS for column in named}
    return [column for column in named if len(set(table.cells(column))) >= fewest[column]]


def check_group_keys(table: Table, column: int, keys: list[str]) -> None:
    """Refuse a column that names each group in its first row alone, and warn of other rows without a group."""
    blanks = keys.count("")
    if not blanks:
        return
    occur_once = len(set(keys)) - 1 == len(keys) - blanks
    if keys[0] and occur_once and blanks > len(keys) / 10:
        raise UserError(
            f"In {table.name}, the column {table.title(column)} is empty in {blanks:,} of {len(keys):,} rows. If those "
            f"belong to the row above them, fill it down. If they are independent, pass --group-column {NONE}."
        )
    rows = counted(blanks, "row has", "rows have")
    log.warning("In %s, %s no %s, which therefore joins them with no others.", table.name, rows, table.title(column))


def refuse_possible_groups(table: Table, unused: list[int], labels: list[str] | None) -> None:
    """Ask about columns that behave as those of patients do, under a name that we do not know."""
    possible = [column for column in unused if _could_be_groups(table, column, labels)]
    if possible:
        raise UserError(
            f"In {table.name}, a column may say which images belong together: {table.show(possible)}. To keep those on "
            f"one side of a split, pass --group-column {table.title(possible[0])}, or else --group-column {NONE}."
        )


def find_file_columns(table: Table) -> list[int]:
    """Return the further columns that name files."""
    some = Table(table.name, table.header, sample(table.rows), table.file_column)
    return [own for own in table.columns if own != table.file_column and any(map(has_image_extension, some.cells(own)))]


def find_mask_column(table: Table, given: str) -> int | None:
    """Return the column of files whose heading or whose files are named as masks are."""
    if given:
        return None if given == NONE else table.given(given)
    some = Table(table.name, table.header, sample(table.rows), table.file_column)
    candidates = [
        column
        for column in find_file_columns(table)
        if names_a_mask(table.title(column)) or any(map(names_a_mask, some.cells(column)))
    ]
    if len(candidates) > 1:
        raise UserError(f"{table.name} has several columns of masks: {table.show(candidates)}. Pass --mask-column.")
    return candidates[0] if candidates else None


def _could_be_groups(table: Table, column: int, labels: list[str] | None) -> bool:
    """Groups recur, and outnumber the classes. They are called ids, or else there are many, each of one class."""
    if _CLASS_HEADING.match(table.heading(column)):
        return False
    keys = cleaned(table.cells(column))
    groups = len(set(keys) - {""})
    files = len({file for file, key in zip(table.cells(table.file_column), keys, strict=True) if key})
    classes = len(set(labels or ()))
    if _ID_HEADING.search(table.title(column)):
        return max(classes, _FEWEST_GROUPS) < groups < files
    if not labels or classes < 2:
        return False
    fewest = max(2 * classes, _FEWEST_UNNAMED_GROUPS)
    if not fewest <= groups <= files / 2:
        return False
    labeled_groups = {(key, label) for key, label in zip(keys, labels, strict=True) if key}
    return len(labeled_groups) == groups


def _by_truth(heading: str, distinct: set[str]) -> dict[str, Split] | None:
    """A column such as fastai's `is_valid` says of each row whether it is in one split."""
    match = _TRUTH_HEADING.fullmatch(heading)
    marked = split_named(match[1]) if match else Split.NONE
    if marked is Split.NONE or any(as_truth(cell) is None for cell in distinct):
        return None
    if marked is not Split.TRAIN and not heading.startswith(("is", "in", "for", "test", "validation")):
        return None  # A column `valid` may as well say that a part is sound.
    other = Split.VAL if marked is Split.TRAIN else Split.TRAIN
    return {cell: marked if as_truth(cell) else other for cell in distinct}


def _by_words(distinct: set[str], is_named: bool) -> dict[str, Split] | None:
    """A column with another name needs nothing but such words, and more than `train`, which may be a class."""
    if not is_named and len(distinct) > 10:
        return None
    meanings = {cell: split_named(cell) for cell in distinct}
    splits = {split for cell, split in meanings.items() if cell}
    is_split = any(splits) if is_named else all(splits) and bool(splits - {Split.TRAIN})
    return meanings if is_split else None
