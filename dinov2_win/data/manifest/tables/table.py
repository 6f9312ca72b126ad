"""A table's header, its body, and its column of files."""

import re
from array import array
from dataclasses import dataclass

from dinov2_win.data.manifest import csv_file
from dinov2_win.data.manifest.manifest import NONE
from dinov2_win.data.manifest.mask_names import names_a_mask
from dinov2_win.data.manifest.tables.file_finder import FileFinder
from dinov2_win.data.manifest.tables.rows import Row, has_image_extension, sample
from dinov2_win.errors import UserError

# The usual names of the column of files, the likeliest first, as `simplified` gives them.
FILE_NAMES = [
    "file",
    "filename",
    "filepath",
    "fname",
    "path",
    "imagepath",
    "imgpath",
    "imagefile",
    "imagefilename",
    "imagename",
    "imgname",
    "image",
    "img",
    "files",
    "filenames",
    "images",
    "imageid",
    "imgid",
    "imageindex",
    "idcode",
    "id",
    "name",
]

_ROWS_TO_THE_HEADER = 100
_COLUMNS_SHOWN = 20


class NoSuchColumn(UserError):
    """A table lacks the column that the user has named."""


@dataclass
class Table:
    """Columns are counted from 0 here, and from 1 for the user."""

    name: str
    header: list[str]  # empty if there is none
    rows: list[Row]  # below the header
    file_column: int
    stem: str = ""  # of its file, or the name of its sheet

    def __post_init__(self) -> None:
        self.lines = array("q", (row.line for row in self.rows))

    @property
    def columns(self) -> range:
        """The numbers of all columns."""
        return range(len(self.header) or max(len(row.cells) for row in sample(self.rows)))

    def cells(self, column: int) -> list[str]:
        """Return a column's cells."""
        return [cells[column] if column < len(cells) else "" for _, cells in self.rows]

    def heading(self, column: int) -> str:
        """Return a column's `simplified` name, if it has one."""
        return simplified(self.header[column]) if column < len(self.header) else ""

    def title(self, column: int) -> str:
        """Return what a user may call a column."""
        return self.header[column] if self.heading(column) else str(column + 1)

    def named(self, names: list[str]) -> list[int]:
        """Return the columns with these headings, in that order. That of the files is never among them."""
        return [own for name in names for own in self.columns if self.heading(own) == name and own != self.file_column]

    def given(self, wanted: str) -> int:
        """Return the column that the user has named or numbered."""
        column = _find_column(self.header, wanted)
        if column is None or column not in self.columns:
            raise NoSuchColumn(f"{self.name} has no column {wanted}. It has: {self.show(self.columns)}.")
        return column

    def show(self, columns: range | list[int]) -> str:
        """Return the numbers and names of some columns, each with a few of its values."""
        some = Table(self.name, self.header, sample(self.rows), self.file_column)
        parts = []
        for column in columns[:_COLUMNS_SHOWN]:
            values = list(dict.fromkeys(cell[:24] for cell in some.cells(column) if cell))
            examples = ", ".join(values[:3]) + (", ..." if len(values) > 3 else "")
            name = f" {self.title(column)}" if self.heading(column) else ""
            parts.append(f"{column + 1}{name} ({examples})")
        return "; ".join(parts)

    def error(self, row: int, problem: str) -> UserError:
        """Return the error for one row of the body."""
        return UserError(f"{self.name}, line {self.lines[row]}: {problem}")

    def forget_cells(self) -> None:
        """Keep only the `lines`, for messages. A million rows of cells take hundreds of megabytes."""
        self.rows = []


def find_table(name: str, rows: list[Row], finder: FileFinder, file_column: str) -> Table:
    """Find the column whose cells name files, and the header above them. Any title rows are passed over."""
    if not rows:
        raise UserError(f"{name} is empty.")
    column = _find_file_column(name, rows, finder, "" if file_column == NONE else file_column)
    start = _start_of_body(rows, column, finder, file_column)
    body = rows[start:]
    if not body:
        raise UserError(f"{name}, line {rows[-1].line + 1}: there are no rows below the header.")

    header = rows[start - 1].cells if start else []
    width = len(body[0].cells)
    is_named = _is_heading("".join(header[column : column + 1]), file_column)
    if not is_named and column == 0 and len(header) == width - 1 >= 2:  # R gives its row names no heading.
        header = ["", *header]
    if not is_named and len(header) < max(width, 2):  # It is a title.
        header = []
    table = Table(name, header, [row for row in body if row.cells != header], column)  # Joined tables repeat it.
    for index, (_, cells) in enumerate(table.rows if header else ()):
        if len(cells) > len(header):
            problem = f"it has {len(cells)} cells, and the header {len(header)}."
            raise table.error(index, f"{problem} Put quotes around a cell that holds the delimiter.")
    return table


def simplified(heading: str) -> str:
    """Return a heading without its case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", heading).casefold()


def _find_file_column(name: str, rows: list[Row], finder: FileFinder, given: str) -> int:
    some = Table(name, [], sample(rows), file_column=0)
    top = [row.cells for row in rows[:_ROWS_TO_THE_HEADER]]
    if given:
        column = next((own for cells in top if (own := _find_column(cells, given)) is not None), None)
        if column is None or column not in some.columns:
            raise UserError(f"{name} has no column {given}. It has: {some.show(some.columns)}.")
        return column
    if csv_file.is_header(top[0]):  # A manifest's files may be mostly masks and annotations.
        return top[0].index("file")

    def rank_of_heading(column: int) -> int:
        headings = {simplified(cells[column]) for cells in top if column < len(cells)}
        return next((rank for rank, usual in enumerate(FILE_NAMES) if usual in headings), len(FILE_NAMES))

    def doubt(column: int) -> tuple[bool, bool, int, bool]:
        """Whole names beat those without an extension, which may be row numbers that happen to name files."""
        cells = some.cells(column)
        is_mask = names_a_mask(cells[0]) or 2 * sum(map(names_a_mask, cells)) > len(cells)
        repeats_itself = 2 * len(set(cells)) < len(cells)
        return not any(map(has_image_extension, cells)), is_mask, rank_of_heading(column), repeats_itself

    likeliest_first = sorted(some.columns, key=doubt)
    with_extensions = [column for column in likeliest_first if any(map(has_image_extension, some.cells(column)))]
    for column in with_extensions or likeliest_first:
        if any(map(finder.is_file, reversed(some.cells(column)))):
            return column
    if with_extensions or rank_of_heading(likeliest_first[0]) < len(FILE_NAMES):
        return likeliest_first[0]  # Its files are then reported as missing.
    raise UserError(
        f"{name} has no column of files among: {some.show(some.columns)}. Name it with --file-column, and say where "
        "the files are with --image-folder."
    )


def _start_of_body(rows: list[Row], column: int, finder: FileFinder, given: str) -> int:
    """Return the position of the first row that names a file, even if that file is missing."""
    cells = ["".join(row.cells[column : column + 1]) for row in rows[:_ROWS_TO_THE_HEADER]]

    def names_an_image(cell: str) -> bool:
        return has_image_extension(cell) or (not _is_heading(cell, given) and finder.is_file(cell))

    start = next((position for position, cell in enumerate(cells) if names_an_image(cell)), len(cells))
    headings = [position for position in range(start) if _is_heading(cells[position], given)]
    if headings:  # Of two, the earlier is a title.
        return headings[-1] + 1
    if start < len(cells) and has_image_extension(cells[start]):  # Then a missing file would have an extension too.
        return start
    while start and re.search(r"\d", cells[start - 1]):
        if start < len(rows) and len(rows[start - 1].cells) != len(rows[start].cells):
            break
        start -= 1
    return start


def _is_heading(cell: str, given: str) -> bool:
    return simplified(cell) in FILE_NAMES or (not given.isdecimal() and simplified(cell) == simplified(given) != "")


def _find_column(header: list[str], wanted: str) -> int | None:
    """A number counts from 1, even if a column has that number for its name: pandas names them from 0."""
    if wanted.isdecimal():
        return int(wanted) - 1
    headings = [simplified(heading) for heading in header]
    if wanted in header:
        return header.index(wanted)
    return headings.index(simplified(wanted)) if simplified(wanted) and simplified(wanted) in headings else None
