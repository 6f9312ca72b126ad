"""From a table's text to its rows and their roles, whatever separates the cells and whatever stands above them."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.file_types import extension, image_extensions
from dinov2_win.data.datasets.layout import Split, split_named
from dinov2_win.errors import UserError

NO_COLUMN = "none"  # what a user sets to have a column ignored

_DELIMITERS = "\t,;|"  # A list has one cell a line, and a tab is the least likely to be part of it.
_LINES_TO_THE_HEADER = 100
# The usual names of each role, the likeliest first, without spaces or punctuation.
_USUAL_NAMES = {
    "file": "file filename filepath fname path imagepath imgpath imagefile imagefilename imagename imgname image img "
    "files filenames images imageid imgid imageindex idcode id name",
    "label": "classname labelname label class category labels classes target species diagnosis dx breed classid y",
    "split": "split set subset partition usage dataset datasplit phase isvalid isval",
}
# A column such as fastai's `is_valid` holds truth values, which Excel writes in its own language.
_SPLITS_BY_TRUTH = dict.fromkeys(["1", "true", "yes", "wahr", "vrai", "verdadero", "vero", "waar"], "val")
_SPLITS_BY_TRUTH |= dict.fromkeys(["0", "false", "no", "falsch", "faux", "falso", "onwaar"], "train")
_NOT_LABELS = {"id", "index", "nr", "no", "width", "height", "size", "bytes", "date", "url", "md5", "mask", "maskpath"}


class Row(NamedTuple):
    """The cells of a row that is not empty, without the spaces around them."""

    line: int
    cells: list[str]

    def cell(self, column: int | None) -> str:
        """Return a cell, which is empty if the row or the table lacks that column."""
        return self.cells[column] if column is not None and column < len(self.cells) else ""

    @property
    def width(self) -> int:
        """Return the number of cells up to the last one that is not empty."""
        return max(column for column, cell in enumerate(self.cells, start=1) if cell)


class Columns(NamedTuple):
    """How to read a table. Columns are counted from 0."""

    delimiter: str
    header: Row | None
    first_line: int  # of the rows that name images
    file: int
    label: int | None
    split: int | None

    def split_name(self, row: Row) -> str:
        """Return what a row calls its split."""
        cell = row.cell(self.split)
        holds_truths = self.header is not None and _simplified(self.header.cell(self.split)).startswith("isval")
        return _SPLITS_BY_TRUTH.get(cell.casefold(), cell) if holds_truths else cell

    def __str__(self) -> str:
        roles = {"files": self.file, "labels": self.label, "splits": self.split}
        names = {
            role: (self.header and self.header.cell(column)) or column + 1
            for role, column in roles.items()
            if column is not None
        }
        return ", ".join(f"{role} from the column {name}" for role, name in names.items())


def read_rows(text: str, delimiter: str, path: Path) -> Iterator[Row]:
    """Yield the rows that are not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            row = Row(line, [cell.strip() for cell in cells])
            if any(row.cells):
                yield row
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: this is not a row of a table ({error}). Is a quote left open?"
        ) from error


def find_columns(text: str, path: Path, settings: Data, is_file: Callable[[str], bool]) -> Columns:
    """Find the header by the usual names or by the user's. Without one, go by the first cell that `is_file`."""
    given = {"file": settings.file_column, "label": settings.label_column, "split": settings.split_column}
    tops = {}
    for delimiter in _DELIMITERS:
        with contextlib.suppress(UserError):  # A wrong delimiter may take a quote for open.
            tops[delimiter] = list(itertools.islice(read_rows(text, delimiter, path), _LINES_TO_THE_HEADER))
    tops = tops or {",": list(read_rows(text, ",", path))}  # which raises, with the line
    by_names = [
        found for delimiter, rows in tops.items() for row in rows if (found := _by_names(delimiter, row, given))
    ]
    by_content = [found for delimiter, rows in tops.items() if (found := _by_content(delimiter, rows, given, is_file))]
    if not by_names and not by_content:  # Lists such as Caffe's have a space before the label.
        tops[" "] = list(itertools.islice(read_rows(text, " ", path), _LINES_TO_THE_HEADER))
        by_content = list(filter(None, [_by_content(" ", tops[" "], given, is_file)]))

    def body(columns: Columns) -> list[Row]:
        return [row for row in tops[columns.delimiter] if row.line >= columns.first_line]

    def merit(columns: Columns) -> tuple[bool, bool, bool, int, int]:
        """Whole names beat those without an extension, which may be row numbers that happen to name files."""
        found = list(filter(is_file, (row.cell(columns.file) for row in body(columns))))
        has_whole_names = not given["file"] and any(map(_has_image_extension, found))
        roles = sum(column is not None for column in (columns.label, columns.split))
        return bool(found), has_whole_names, columns in by_names, roles, columns.header.width if columns.header else 0

    # Of two headers that are as good, the later is the real one, and the earlier a title.
    columns = max([*reversed(by_names), *by_content], key=merit, default=None)
    if columns is None:
        raise UserError(_no_file_column(path, tops, settings))
    _check_given_columns(columns, given, path)

    # A column such as `dataset` may as well say where an image is from, and one other column may hold anything.
    if not given["split"] and all(split_named(columns.split_name(row)) is Split.NONE for row in body(columns)):
        columns = columns._replace(split=None)
    if not given["label"] and any(_has_image_extension(row.cell(columns.label)) for row in body(columns)):
        columns = columns._replace(label=None)
    return columns


def _check_given_columns(columns: Columns, given: dict[str, str], path: Path) -> None:
    for role, name in given.items():
        if name not in ("", NO_COLUMN) and _column(columns.header, role, given) is None:
            names = ", ".join(filter(None, columns.header.cells)) if columns.header else "no names"
            line = columns.header.line if columns.header else columns.first_line
            raise UserError(f"{path}, line {line}: there is no column {name}. The columns have: {names}.")


def _by_names(delimiter: str, header: Row, given: dict[str, str]) -> Columns | None:
    file = _column(header, "file", given)
    return None if file is None else _with_other_roles(delimiter, header, header, file, given)


def _by_content(
    delimiter: str, rows: list[Row], given: dict[str, str], is_file: Callable[[str], bool]
) -> Columns | None:
    for above, row in zip([None, *rows], rows):
        header = above if above and above.width == row.width > 1 else None
        candidates = [column for column in range(row.width) if not (header and "mask" in header.cell(column).lower())]
        whole_names = [column for column in candidates if _has_image_extension(row.cell(column))]
        for file in whole_names or [column for column in candidates if is_file(row.cell(column))]:
            return _with_other_roles(delimiter, header, row, file, given)
    return None


def _has_image_extension(cell: str) -> bool:
    return extension(cell) in image_extensions()


def _with_other_roles(delimiter: str, header: Row | None, first: Row, file: int, given: dict[str, str]) -> Columns:
    """`first` is the header, or else the first row of files. If only one other column is left, that is the label."""
    label = _column(header, "label", given)
    split = _column(header, "split", given)
    others = [column for column, cell in enumerate((header or first).cells) if cell and column not in (file, split)]
    if header is None and len(others) == 2 and not given["split"]:
        split = next((column for column in others if split_named(first.cell(column)) is not Split.NONE), None)
    others = [
        column
        for column in others
        if column != split and not (header and _simplified(header.cell(column)) in _NOT_LABELS)
    ]
    if label is None and not given["label"] and len(others) == 1:
        label = others[0]
    return Columns(delimiter, header, header.line + 1 if header else first.line, file, label, split)


def _column(header: Row | None, role: str, given: dict[str, str]) -> int | None:
    if header is None or given[role] == NO_COLUMN:
        return None
    names = [_simplified(cell) for cell in header.cells]
    wanted = [_simplified(given[role])] if given[role] else _USUAL_NAMES[role].split()
    return next((names.index(name) for name in wanted if name in names), None)


def _simplified(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _no_file_column(path: Path, tops: dict[str, list[Row]], settings: Data) -> str:
    rows = [row for top in tops.values() for row in top[:5]]
    if not rows:
        return f"{path} is empty."
    widest = max(rows, key=lambda row: row.width)
    names = ", ".join(widest.cells[:20])[:300]
    return (
        f"{path}, line {widest.line}: there is no column {settings.file_column or 'of files'} among: {names}. "
        "Name it with --file-column, and say where the files are with --image-folder."
    )
