"""From a table's text to its rows and their roles, whatever separates the cells and whatever stands above them."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.file_types import extension, image_extensions
from dinov2_win.errors import UserError

NO_COLUMN = "none"  # what a user sets to have a column ignored

_DELIMITERS = "\t,;|"  # A list has one cell a line, and a tab is the least likely to be part of it.
_LINES_TO_THE_HEADER = 100
# The usual names of each role, the likeliest first, without spaces or punctuation.
_USUAL_NAMES = {
    "file": "file filename filepath path imagepath imgpath imagefile imagefilename imagename imgname image img files "
    "filenames images imageid imgid imageindex idcode id name",
    "label": "classname labelname label class category labels classes target species diagnosis dx breed classid y",
    "split": "split set subset partition usage dataset datasplit phase",
}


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
    tops = {
        delimiter: list(itertools.islice(read_rows(text, delimiter, path), _LINES_TO_THE_HEADER))
        for delimiter in _DELIMITERS
    }
    by_names = [
        found for delimiter, rows in tops.items() for row in rows if (found := _by_names(delimiter, row, given))
    ]
    by_content = [found for delimiter, rows in tops.items() if (found := _by_content(delimiter, rows, given, is_file))]

    def merit(columns: Columns) -> tuple[bool, int, int, int]:
        below = [row for row in tops[columns.delimiter] if row.line >= columns.first_line]
        names_files = any(is_file(row.cell(columns.file)) for row in below)
        roles = sum(column is not None for column in (columns.label, columns.split))
        return names_files, columns in by_names, roles, columns.header.width if columns.header else 0

    # Of two headers that are as good, the later is the real one, and the earlier a title.
    columns = max([*reversed(by_names), *by_content], key=merit, default=None)
    if columns is None:
        raise UserError(_no_file_column(path, tops, settings))
    for role, name in given.items():
        if name not in ("", NO_COLUMN) and _column(columns.header, role, given) is None:
            names = ", ".join(filter(None, columns.header.cells)) if columns.header else "no names"
            line = columns.header.line if columns.header else columns.first_line
            raise UserError(f"{path}, line {line}: there is no column {name}. The columns have: {names}.")
    return columns


def _by_names(delimiter: str, header: Row, given: dict[str, str]) -> Columns | None:
    file = _column(header, "file", given)
    return None if file is None else _with_other_roles(delimiter, header, header, file, given)


def _by_content(
    delimiter: str, rows: list[Row], given: dict[str, str], is_file: Callable[[str], bool]
) -> Columns | None:
    def has_image_extension(cell: str) -> bool:
        return extension(cell) in image_extensions()

    for above, row in zip([None, *rows], rows):
        for file, cell in enumerate(row.cells):
            if has_image_extension(cell) or (cell and is_file(cell)):
                header = above if above and above.width == row.width > 1 else None
                return _with_other_roles(delimiter, header, row, file, given)
    return None


def _with_other_roles(delimiter: str, header: Row | None, first: Row, file: int, given: dict[str, str]) -> Columns:
    """`first` is the header, or else the first row of files. If it has one other cell, that is the label."""
    label = _column(header, "label", given)
    split = _column(header, "split", given)
    others = [column for column, cell in enumerate(first.cells) if cell and column not in (file, split)]
    if label is None and not given["label"] and len(others) == 1 and _column(header, "file", given) != others[0]:
        is_an_id = header is not None and _simplified(header.cell(others[0])) in ("id", "index")
        label = None if is_an_id else others[0]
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
