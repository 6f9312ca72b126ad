"""Finding a table's labels: in a column, in one-hot columns, or nowhere. What is doubtful is refused."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from dinov2_win.data.manifest.manifest import FOLDERS, NONE
from dinov2_win.data.manifest.tables.table import Table
from dinov2_win.data.manifest.targets import (
    CLASSIFY,
    MULTILABEL,
    NO_TAGS,
    TAG_SEPARATOR,
    are_measured,
    is_number,
    label_of,
    tags_of,
)
from dinov2_win.errors import UserError

log = logging.getLogger(__name__)

_SURE_NAMES = ["classname", "labelname", "label", "class", "labels", "classes"]
_USUAL_NAMES = ["category", "target", "species", "diagnosis", "dx", "breed", "classid", "y"]
_NEVER_LABELS = {"id", "index", "nr", "no", "width", "height", "size", "bytes", "date", "url", "md5", "unnamed0"}
_NOT_AVAILABLE = {"NA", "N/A", "n/a", "NaN", "nan", "#N/A", "#NV", "<NA>", "NULL", "null", "?"}
_TRUTHS = dict.fromkeys(["1", "1.0", "true", "yes", "wahr", "vrai", "verdadero", "vero", "waar"], True)
_TRUTHS |= dict.fromkeys(["", "0", "0.0", "false", "no", "falsch", "faux", "falso", "onwaar"], False)
_WHOLE_NUMBER = re.compile(r"([+-]?\d+)(?!,000$)[.,]0+")  # That one may be in thousands.
_LEAST_SHARE_OF_NUMBERS = 0.9
_FEW_ROWS = 10  # Up to this many, each row may have a class of its own.


class Labels(NamedTuple):
    """Each row's label, and the columns that they come from."""

    values: list[str]
    columns: list[int]
    is_guessed: bool = False  # for being the only column that could hold them
    are_one_hot: bool = False


def read_labels(table: Table, given: str, taken: Collection[int], task: str = "") -> Labels | None:
    """Return None if the table has nothing that could be a label. Columns that are `taken` have other roles.

    `given` has a line for each column that the user has named. Without a `task`, labels must be classes.
    """
    if given == FOLDERS:
        return None
    if given == NONE:
        return Labels([""] * len(table.rows), [])
    if "\n" in given:
        return _of_several_columns(table, list(dict.fromkeys(map(table.given, given.split("\n")))), task)
    if given:
        return _of_column(table, table.given(given), task, is_given=True)

    free = [column for column in table.columns if column not in taken]
    usual = _usually_named(table, free)
    if len(usual) > 1:
        raise _several_could_be_labels(table, usual, task)
    if usual:
        return _of_column(table, usual[0], task)
    if one_hot := _one_hot(table, free):
        return one_hot
    if task == MULTILABEL and len(marked := _truths(table, free)) > 1:
        return _of_several_columns(table, list(marked), task)
    candidates = [column for column in free if _could_be_labels(table, column)]
    if len(candidates) > 1:
        raise _several_could_be_labels(table, candidates, task)
    return _of_column(table, candidates[0], task)._replace(is_guessed=True) if candidates else None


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


def _usually_named(table: Table, free: list[int]) -> list[int]:
    """Return the columns whose names suggest labels. Two that differ only as a name and its number do count once."""
    coordinates = table.named(["y"]) if table.named(["x"]) else []
    for names in (_SURE_NAMES, _USUAL_NAMES):
        if columns := [column for column in table.named(names) if column in free and column not in coordinates]:
            first, *others = columns
            return [first, *(other for other in others if not _say_the_same(table.cells(first), table.cells(other)))]
    return []


def _say_the_same(cells: list[str], others: list[str]) -> bool:
    return not any(others) or len(set(zip(cells, others, strict=True))) == len(set(cells)) == len(set(others))


def _several_could_be_labels(table: Table, columns: list[int], task: str) -> UserError:
    return UserError(
        f"Several columns of {table.name} could hold the labels: {table.show(columns)}. Name or number one with "
        f"--label-column, or pass --label-column {FOLDERS}.{' For several tags, repeat it.' if task else ''}"
    )


def _of_column(table: Table, column: int, task: str, is_given: bool = False) -> Labels:
    values = cleaned(table.cells(column))
    distinct = set(values) - {""}
    separator = _separator_of_tags(distinct, is_sure=task == MULTILABEL) if task in ("auto", MULTILABEL) else ""
    if separator:
        labels = {value: label_of(_split_tags(value, separator)) for value in distinct}
        _warn_of_twins(table, {tag for label in labels.values() for tag in tags_of(label)})
        return Labels([labels.get(value, "") for value in values], [column])
    if not task and (content := _other_than_classes(distinct, len(values))):
        finding = f"In {table.name}, the column {table.show([column])} holds {content}, and not classes."
        if not is_given:
            raise UserError(
                f"{finding} Choose another with --label-column, or to take each of its {len(distinct)} values for a "
                f"class, pass --label-column {table.title(column)}. `fit` learns such labels as they are."
            )
        log.warning("%s As it was asked for, each of its %d values counts as one.", finding, len(distinct))
    _warn_of_twins(table, distinct)
    return Labels(values, [column])


def _warn_of_twins(table: Table, distinct: set[str]) -> None:
    spellings = defaultdict(list)
    for label in sorted(distinct):
        spellings[label.casefold()].append(label)
    if twins := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        examples = "; ".join(twins[:5])
        log.warning("Some labels in %s differ only in case, and count as two classes: %s.", table.name, examples)


def _of_several_columns(table: Table, columns: list[int], task: str) -> Labels:
    """Each column says whether an image has one tag, or else names one of its tags."""
    if len(columns) == 1:
        return _of_column(table, columns[0], task, is_given=True)
    if task not in ("auto", MULTILABEL):
        if task in ("", CLASSIFY) and (one_hot := _one_hot(table, columns)) and one_hot.columns == columns:
            return one_hot
        raise UserError(f"Several --label-column make tags, which only `fit --task {MULTILABEL}` learns. Give one.")
    by_column = [cleaned(table.cells(column)) for column in columns]
    for column, cells in zip(columns, by_column, strict=True):
        if not any(cells):
            raise UserError(f"In {table.name}, the column {table.title(column)} is empty.")
    rows = list(zip(*by_column, strict=True))
    distinct = {cell for row in rows for cell in row}
    others = sorted(cell for cell in distinct if _is_marked(cell) is None)
    if others == sorted(distinct - {""}) and not any(map(is_number, others)):
        return Labels([label_of(row) if any(row) else "" for row in rows], columns)
    if others:
        row = next(number for number, cells in enumerate(rows) if others[0] in cells)
        title = table.title(columns[rows[row].index(others[0])])
        raise table.error(
            row, f"{title} is {others[0]!r}. With several --label-column, each says yes or no, as 1 or 0."
        )

    # Where the table writes its noes out, an empty cell means that nobody knows.
    has_noes = any(cell and not _is_marked(cell) for cell in distinct)
    titles = [table.title(column).replace(TAG_SEPARATOR, "/") for column in columns]
    labels = {row: label_of(title for title, cell in zip(titles, row) if _is_marked(cell)) for row in set(rows)}
    return Labels(["" if has_noes and not all(row) else labels[row] for row in rows], columns)


def _is_marked(cell: str) -> bool | None:
    return cell.casefold() == "x" or as_truth(cell)


def _truths(table: Table, columns: list[int]) -> dict[int, list[bool | None]]:
    """Return the values of those `columns` that hold nothing but truth values."""
    truths = {}
    for column in columns:
        cells = table.cells(column)
        meanings = {cell: as_truth(cell) for cell in set(cells)}
        if None not in meanings.values():
            truths[column] = [meanings[cell] for cell in cells]
    return truths


def _one_hot(table: Table, columns: list[int]) -> Labels | None:
    """Return the labels if some columns hold truth values, of which no row has two and most rows have one."""
    truths = _truths(table, columns)
    if len(truths) < 2:
        return None
    is_marked = np.array(list(truths.values()))  # [columns, rows]
    marks = is_marked.sum(0)
    if marks.max() > 1 or marks.mean() < 0.9:
        return None
    titles = np.array([table.title(column) for column in truths], object)
    return Labels(np.where(marks, titles[is_marked.argmax(0)], "").tolist(), list(truths), are_one_hot=True)


def _could_be_labels(table: Table, column: int) -> bool:
    values = [value for value in cleaned(table.cells(column)) if value]
    distinct = set(values)
    is_row_name = column == 0 and bool(table.header) and not table.heading(column)  # as pandas and R write them
    if not distinct or is_row_name or table.heading(column) in _NEVER_LABELS:
        return False
    if len(values) <= _FEW_ROWS:
        return len(distinct) < 3 or values not in ([str(n + first) for n in range(len(values))] for first in (0, 1))
    is_measured = any(not number.isdecimal() for number in _numbers_among(distinct))
    return len(distinct) > 1 and (len(distinct) < len(values) or is_measured)


def _numbers_among(distinct: set[str]) -> set[str]:
    """Return the numbers of a column that has nothing else, but for the odd slip such as `#DIV/0!`."""
    numbers = set(filter(is_number, distinct))
    return numbers if len(numbers) >= _LEAST_SHARE_OF_NUMBERS * len(distinct) else set()


def _other_than_classes(distinct: set[str], rows: int) -> str:
    """Return what a column with these values holds, if that is not classes."""
    if numbers := _numbers_among(distinct):
        return "measured numbers" if are_measured(numbers, rows) else ""
    return "lists of tags" if _separator_of_tags(distinct) else ""


def _separator_of_tags(distinct: set[str], is_sure: bool = False) -> str:
    """Return what lies between the tags, if the values are lists, which the user may have said for sure.

    Tags recur in other company, or alone. The words of `Boeing 707` and `Boeing 747` mostly do not.
    """
    if not is_sure and 2 * sum(map(is_number, distinct)) > len(distinct):  # They may have decimal commas.
        return ""
    for separator in "|;, ":
        lists = [_split_tags(value, separator) for value in distinct]
        alone = {tags[0] for tags in lists if len(tags) == 1}
        several = [tags for tags in lists if len(tags) > 1]
        tags_in_all = {tag for tags in lists for tag in tags}
        recur = len(tags_in_all) < sum(map(len, lists))
        if several and is_sure and (separator != " " or recur):
            return separator
        if several and recur and (separator in "|;" or 2 * len(tags_in_all) < len(lists)):
            return separator
        if 2 * sum(alone.issuperset(tags) for tags in several) > len(several):
            return separator
    return ""


def _split_tags(value: str, separator: str) -> list[str]:
    if value == NO_TAGS:
        return []
    is_bracketed = value[0] + value[-1] in ("[]", "()", "{}")  # as Python prints a list
    return [tag.strip("'\" ") for tag in (value[1:-1] if is_bracketed else value).split(separator)]
