"""The tables that one file holds, and whether they are about images."""

import logging
from pathlib import PurePath

from dinov2_win.config.schema import Data
from dinov2_win.data.manifest.tables.columns import find_group_columns
from dinov2_win.data.manifest.tables.file_finder import FileFinder
from dinov2_win.data.manifest.tables.rows import has_image_extension, read_sheets, sample
from dinov2_win.data.manifest.tables.table import FILE_NAMES, Table, find_table
from dinov2_win.data.manifest.targets import is_number
from dinov2_win.errors import UserError

log = logging.getLogger(__name__)


def read_tables(name: str, content: bytes, finder: FileFinder, settings: Data) -> list[Table]:
    """Return the table that a file holds, or one for each sheet of a workbook that is about images."""
    sheets = read_sheets(content, name, finder.is_file)
    tables = []
    errors = []
    for sheet, rows in sheets.items():
        title = f"the sheet {sheet} of {name}" if len(sheets) > 1 else name
        try:
            table = find_table(title, rows, finder, settings.file_column)
        except UserError as error:
            errors.append(error)
        else:
            table.stem = sheet if len(sheets) > 1 else PurePath(name).stem
            tables.append(table)
    about_images = [table for table in tables if is_about_images(table, finder, settings)]
    if errors and not about_images:
        raise errors[0]
    for problem in errors:
        log.warning("Passing over a sheet: %s", problem)
    return about_images or tables[:1]


def is_about_images(table: Table, finder: FileFinder, settings: Data) -> bool:
    """Return whether the cells are meant to name files. Mere numbers, as those of epochs, may do so by chance."""
    if settings.file_column or table.heading(table.file_column) in FILE_NAMES:
        return True
    cells = sample(table.cells(table.file_column))
    if any(map(has_image_extension, cells)):
        return True
    are_numbers = all(map(is_number, cells))
    return mostly_names_files(table, finder) and (not are_numbers or bool(find_group_columns(table, "")))


def mostly_names_files(table: Table, finder: FileFinder) -> bool:
    """Return whether most rows of a table name an image that is there."""
    cells = sample(table.cells(table.file_column))
    return 2 * sum(map(finder.is_file, cells)) > len(cells)
