"""From a table's bytes to its rows of cells: a spreadsheet, delimited text, or a list with spaces."""

import contextlib
import csv
import functools
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from dinov2_win.data.listing.file_types import extension, image_extensions
from dinov2_win.errors import UserError
from dinov2_win.system.text import decode_text

TEXT_EXTENSIONS = {"csv", "tsv", "txt", "lst", "list"}
SPREADSHEET_EXTENSIONS = {"xlsx", "xlsm", "xls", "ods"}
MAX_BYTES = 512 << 20
MAX_ROWS = 5_000_000

_DELIMITERS = "\t;,|"  # the least likely to be part of a cell first
_SAMPLED_ROWS = 60
_SNIFFED_CHARACTERS = 2000  # of a line

T = TypeVar("T")


class Row(NamedTuple):
    """The cells of a row that is not empty, without the spaces around them and without empty ones at its end."""

    line: int
    cells: list[str]


def read_sheets(content: bytes, name: str, is_file: Callable[[str], bool]) -> dict[str, list[Row]]:
    """Return the rows of a workbook's sheets that name files, the likeliest first. A text has one, without a name."""
    if extension(name) not in SPREADSHEET_EXTENSIONS:
        return {"": read_rows(content, name, is_file)}
    sheets = dict(_read_workbook(content, name))
    shares = {sheet: _share_with_files(rows, is_file) for sheet, rows in sheets.items()}
    best, *others = sorted(sheets, key=lambda sheet: -shares[sheet]) or [""]
    return {best: sheets.get(best, [])} | {sheet: sheets[sheet] for sheet in others if shares[sheet] > 0}


def read_rows(content: bytes, name: str, is_file: Callable[[str], bool]) -> list[Row]:
    """Return the rows of the text `name`. Of several dialects, take the one whose cells name files."""
    text = decode_text(content)
    lines = text.split("\n")
    if len(lines) > MAX_ROWS + 2:
        raise UserError(
            f"{name} has {len(lines):,} lines, and the limit is {MAX_ROWS:,}. Pack such data into tar files."
        )
    some_lines = sample([line for line in lines if line.strip(f" {_DELIMITERS}")])
    del lines
    shares = {}
    for delimiter in _likely_delimiters(some_lines):
        some_rows = [row for line in some_lines for row in _split(line, delimiter)]
        shares[delimiter] = _share_with_files(some_rows, is_file)
        if shares[delimiter] > 0.9:
            break
    return _split(text, max(shares, key=shares.__getitem__))


def sample(items: Sequence[T]) -> list[T]:
    """Return the first few items, and some from all over the rest."""
    half = _SAMPLED_ROWS // 2
    return [*items[:half], *items[half :: max(len(items) // half, 1)]]


def has_image_extension(cell: str) -> bool:
    """Return whether a cell ends as an image's name does."""
    return extension(cell) in image_extensions()


def _share_with_files(rows: list[Row], is_file: Callable[[str], bool]) -> float:
    body = sample(rows)[1:] or rows
    return sum(any(map(is_file, row.cells)) for row in body) / max(len(body), 1)


def _likely_delimiters(lines: list[str]) -> list[str]:
    """Return what the rows suggest, a tab for a table of one column, what single rows suggest, and a space."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)

    def sniff(some_lines: list[str]) -> Iterator[str]:
        with contextlib.suppress(csv.Error):
            yield sniffer.sniff("\n".join(line[:_SNIFFED_CHARACTERS] for line in some_lines), _DELIMITERS).delimiter

    of_single_rows = [delimiter for line in lines[:5] + lines[-1:] for delimiter in sniff([line])]
    return list(dict.fromkeys([*sniff(lines), "\t", *of_single_rows, " "]))


def _split(text: str, delimiter: str) -> list[Row]:
    if delimiter == " ":
        return _split_at_spaces(text)
    csv.field_size_limit(MAX_BYTES)  # A cell may hold a whole outline or a mask's run lengths.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = []
    line = 1
    for cells in reader:
        if trimmed := _trimmed(cells):
            rows.append(Row(line, trimmed))
        line = reader.line_num + 1
    return rows


def _split_at_spaces(text: str) -> list[Row]:
    """Read a list such as Caffe's. Names may have spaces, and if rows differ in their number of words, labels do."""
    rows = []
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip() and not line.startswith("#"):
            match = _name_with_extension().fullmatch(line.strip())
            rows.append(Row(number, [*filter(None, match.groups()[:2]), *match[3].split()] if match else line.split()))
    body = rows[2:] if len(rows) > 4 else rows  # A count and a header may stand above it.
    if len({len(row.cells) for row in body}) < 2:
        return rows
    names = 2 if any(map(has_image_extension, body[0].cells[1:2])) else 1
    return [Row(line, _trimmed([*cells[:names], " ".join(cells[names:])])) for line, cells in rows]


@functools.cache
def _name_with_extension() -> re.Pattern[str]:
    """Return the pattern of a line with perhaps a number, then an image's name, and then anything."""
    return re.compile(rf"(?:(\d+)\s+)?(.*?\.(?:{'|'.join(sorted(image_extensions()))}))((?:\s.*)?)", re.IGNORECASE)


def _read_workbook(content: bytes, name: str) -> Iterator[tuple[str, list[Row]]]:
    import python_calamine

    try:
        workbook = python_calamine.load_workbook(io.BytesIO(content))
        for sheet_name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=extension(name) != "ods")
            values = sheet.to_python(skip_empty_area=False)
            for (top, column), (bottom, _) in sheet.merged_cell_ranges or []:  # One label may span its images' rows.
                for cells in values[top + 1 : bottom + 1]:
                    cells[column : column + 1] = values[top][column : column + 1]
            rows = (Row(line, _trimmed(map(_as_text, cells))) for line, cells in enumerate(values, start=1))
            yield sheet_name, [row for row in rows if row.cells]
    except python_calamine.CalamineError as error:
        raise UserError(f"Cannot read {name} as a spreadsheet: {error}.") from error


def _as_text(value: object) -> str:
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _trimmed(cells: Iterable[str]) -> list[str]:
    trimmed = list(map(str.strip, cells))
    while trimmed and not trimmed[-1]:
        trimmed.pop()
    return trimmed
