"""Finding a table's labels: in a column, in one-hot columns, or nowhere. What is doubtful is refused."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from dinov2_win.data.manifest.manifest import FOLDERS, NONE
from dinov2_win.data.manifest.tables.table import Table
from dinov2_win.errors import UserError

log = logging.getLogger(__name__)

_USUAL_NAMES = "classname labelname label class category labels classes target species diagnosis dx breed classid y"
_NEVER_LABELS = {"id", "index", "nr", "no", "width", "height", "size", "bytes", "date", "url", "md5", "unnamed0"}
_NOT_AVAILABLE = {"NA", "N/A", "n/a", "NaN", "nan", "#N/A", "#NV", "<NA>", "NULL", "null", "?"}
_TRUTHS = dict.fromkeys(["1", "1.0", "true", "yes", "wahr", "vrai", "verdadero", "vero", "waar"], True)
_TRUTHS |= dict.fromkeys(["", "0", "0.0", "false", "no", "falsch", "faux", "falso", "onwaar"], False)
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)[.,]0+")
_NUMBER = re.compile(r"[+-]?(\d+|\d*[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_FEW_ROWS = 10  # Up to this many, each row may have a class of its own.
_MOST_CLASSES_THAT_NEED_NO_REPEATS = 20


class Labels(NamedTuple):
    """Each row's label, and the columns that they come from."""

    values: list[str]
    columns: list[int]
    is_guessed: bool = False  # for being the only column that could hold them


def read_labels(table: Table, given: str, taken: Collection[int]) -> Labels | None:
    """Return None if the table has nothing that could be a label. Columns that are `taken` have other roles."""
    if given == FOLDERS:
        return None
    if given == NONE:
        return Labels([""] * len(table.rows), [])
    if given:
        return _of_column(table, table.given(given), is_given=True)

    free = [column for column in table.columns if column not in taken]
    usual = [column for column in table.named(_USUAL_NAMES.split()) if column in free]
    if usual:
        return _of_column(table, usual[0])
    if one_hot := _one_hot(table, free):
        return one_hot
    candidates = [column for column in free if _could_be_labels(table, column)]
    if len(candidates) > 1:
        raise UserError(
            f"Several columns of {table.name} could hold the labels: {table.show(candidates)}. Name or number one with "
            f"--label-column, or pass --label-column {FOLDERS}."
        )
    return _of_column(table, candidates[0])._replace(is_guessed=True) if candidates else None


def as_truth(cell: str) -> bool | None:
    """Return what a cell says, if it is a truth value. Excel writes those in its own language."""
    return _TRUTHS.get(cell.casefold())


def cleaned(cells: list[str]) -> list[str]:
    """Return cells in which `1.0` has become `1`, and `NA` and its like nothing."""
    meanings = {}
    for cell in set(cells):
        whole = _WHOLE_NUMBER.fullmatch(cell)
        meanings[cell] = whole[1] if whole else "" if cell in _NOT_AVAILABLE else cell
    return [meanings[cell] for cell in cells]


def _of_column(table: Table, column: int, is_given: bool = False) -> Labels:
    values = cleaned(table.cells(column))
    distinct = set(values) - {""}
    if content := _other_than_classes(distinct, len(values)):
        finding = f"In {table.name}, the column {table.show([column])} holds {content}, and not classes."
        if not is_given:
            raise UserError(
                f"{finding} Choose another with --label-column, or to take each of its {len(distinct)} values for a "
                f"class, pass --label-column {table.title(column)}."
            )
        log.warning("%s As it was asked for, each of its %d values counts as one.", finding, len(distinct))

    spellings = defaultdict(list)
    for label in sorted(distinct):
        spellings[label.casefold()].append(label)
    if twins := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        examples = "; ".join(twins[:5])
        log.warning("Some labels in %s differ only in case, and count as two classes: %s.", table.name, examples)
    return Labels(values, [column])


def _one_hot(table: Table, columns: list[int]) -> Labels | None:
    """Return the labels if some columns hold truth values, of which no row has two and most rows have one."""
    truths = {}
    for column in columns:
        cells = table.cells(column)
        meanings = {cell: as_truth(cell) for cell in set(cells)}
        if None not in meanings.values():
            truths[column] = [meanings[cell] for cell in cells]
    if len(truths) < 2:
        return None
    is_marked = np.array(list(truths.values()))  # [columns, rows]
    marks = is_marked.sum(0)
    if marks.max() > 1 or marks.mean() < 0.9:
        return None
    titles = np.array([table.title(column) for column in truths], object)
    return Labels(np.where(marks, titles[is_marked.argmax(0)], "").tolist(), list(truths))


def _could_be_labels(table: Table, column: int) -> bool:
    values = [value for value in cleaned(table.cells(column)) if value]
    distinct = set(values)
    is_row_name = column == 0 and bool(table.header) and not table.heading(column)  # as pandas and R write them
    if not distinct or is_row_name or table.heading(column) in _NEVER_LABELS:
        return False
    if len(values) <= _FEW_ROWS:
        return len(distinct) < 3 or values not in ([str(n + first) for n in range(len(values))] for first in (0, 1))
    is_measured = all(map(_NUMBER.fullmatch, distinct)) and not all(map(str.isdecimal, distinct))
    return len(distinct) > 1 and (len(distinct) < len(values) or is_measured)


def _other_than_classes(distinct: set[str], rows: int) -> str:
    """Return what a column with these values holds, if that is not classes."""
    if distinct and all(map(_NUMBER.fullmatch, distinct)):
        are_whole = all(value.lstrip("+-").isdecimal() for value in distinct)
        rarely_repeat = len(distinct) > max(rows / 2, _MOST_CLASSES_THAT_NEED_NO_REPEATS)
        return "measured numbers" if rarely_repeat or not are_whole else ""
    return "lists of tags" if _are_lists(distinct) else ""


def _are_lists(distinct: set[str]) -> bool:
    """Tags recur in other company, or alone. The words of `Boeing 707` and `Boeing 747` mostly do not."""
    for separator in "|;, ":
        lists = [[tag.strip("[]()'\" ") for tag in value.split(separator)] for value in distinct]
        alone = {tags[0] for tags in lists if len(tags) == 1}
        several = [tags for tags in lists if len(tags) > 1]
        tags_in_all = {tag for tags in lists for tag in tags}
        recur = len(tags_in_all) < sum(map(len, lists))
        if several and recur and (separator in "|;" or 2 * len(tags_in_all) < len(lists)):
            return True
        if 2 * sum(alone.issuperset(tags) for tags in several) > len(several):
            return True
    return False
