"""A table, or a plain list, that names image files, with their labels and their splits if it has any."""

import logging
import os
from collections import defaultdict
from pathlib import Path

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Listing
from dinov2_win.data.datasets.file_finder import AmbiguousName, FileFinder
from dinov2_win.data.datasets.layout import Group, Split, folder_of, folder_order, read_layout, split_named
from dinov2_win.data.datasets.table_text import NO_COLUMN, Columns, Row, find_columns, read_rows
from dinov2_win.data.source import Source
from dinov2_win.errors import UserError
from dinov2_win.system import files
from dinov2_win.system.progress import Ticker
from dinov2_win.system.text import read_text

log = logging.getLogger(__name__)

MAX_BYTES = 512 << 20
MAX_ROWS = 5_000_000
_EXAMPLES = 5


class Table(Listing):
    """The files that a table names, in the order in which a folder would give them."""

    def __init__(self, path: Path, settings: Data) -> None:
        self.root = files.full_path(settings.image_folder) if settings.image_folder else path.parent
        reader = _TableReader(path, self.root, settings)
        names = sorted(reader.groups, key=folder_order)
        super().__init__(str(path), names)
        self.left_out["missing files"] = len(reader.missing)
        self.has_online_only_files = reader.finder.saw_online_only_files
        log.info("Reading %s: %s.", path, reader.columns)

        # Where a column is lacking, the folders say what they would on disk.
        has_labels = reader.columns.label is not None or settings.label_column == NO_COLUMN
        has_splits = reader.columns.split is not None or settings.split_column == NO_COLUMN
        layout = read_layout(set(map(folder_of, names)), is_archive=True)
        pairs = ((reader.groups[name], layout[folder_of(name)]) for name in names)
        self.assign(
            Group((of_row if has_labels else of_folder).class_name, (of_row if has_splits else of_folder).split)
            for of_row, of_folder in pairs
        )

    def source(self, index: int) -> Source:
        """Return an image's file. A table may name files on any drive, so each folder can go away by itself."""
        path = str(files.full_path(os.path.join(files.plain(self.root), self.name(index))))
        return Source(name=path, path=path, container=os.path.dirname(path))


class _TableReader:
    """Reads all rows when it is made, and refuses the first that is wrong."""

    def __init__(self, path: Path, root: Path, settings: Data) -> None:
        self.groups: dict[str, Group] = {}  # by the name of the file
        self.missing: list[str] = []
        self._path = path
        self._root = root
        self.finder = FileFinder(root)
        self._shared_groups: dict[Group, Group] = {}  # so that a million rows need only a few of them

        text = read_text(path, MAX_BYTES, "a table")
        lines = text.count("\n")
        if lines > MAX_ROWS + 1:
            raise UserError(
                f"{path} has {lines:,} lines, and the limit is {MAX_ROWS:,}. Pack such data into tar files."
            )
        self.columns = find_columns(text, path, settings, self._is_file)
        ticker = Ticker(f"Reading {path}", "rows", lines)
        for row in read_rows(text, self.columns.delimiter, path):
            ticker.advance()
            if row.line >= self.columns.first_line:
                self._add(row, self.columns)
        self._report_missing()
        self._report_twin_labels()

    def _is_file(self, cell: str) -> bool:
        try:
            return bool(cell) and self.finder.find(cell) is not None
        except AmbiguousName:
            return True

    def _add(self, row: Row, columns: Columns) -> None:
        header = columns.header
        if header and row.cells == header.cells:  # Tables that were joined repeat it.
            return
        if header and row.width > len(header.cells):
            raise self._error(
                row,
                f"it has {row.width} cells, and the header {len(header.cells)}. "
                f"Put quotes around a cell with {columns.delimiter!r} in it",
            )
        cell = row.cell(columns.file)
        label = row.cell(columns.label)
        split_name = columns.split_name(row)
        if any("\n" in text for text in (cell, label, split_name)):
            raise self._error(row, "a cell goes on over several lines. Is a quote left open?")
        if not cell:
            raise self._error(row, "it names no file")
        split = split_named(split_name)
        if split_name and split is Split.NONE:
            raise self._error(
                row, f"the split is {split_name!r}. Write train, val or test, or pass --split-column {NO_COLUMN}"
            )

        try:
            name = self.finder.find(cell, likely_folders=(self._path.stem, split_name, label))
        except AmbiguousName as error:
            raise self._error(row, str(error)) from None
        if name is None:
            self.missing.append(f"{cell} (line {row.line})")
            return
        group = Group(label or None, split)
        earlier = self.groups.setdefault(name, self._shared_groups.setdefault(group, group))
        if earlier.class_name != group.class_name:
            raise self._error(
                row,
                f"{cell} is labeled {label!r} here, and {earlier.class_name or ''!r} above. "
                f"An image has one class: keep one row, or pass --label-column {NO_COLUMN}",
            )
        if earlier.split is not split:
            raise self._error(row, f"{cell} is in another split above. Keep one row")

    def _report_missing(self) -> None:
        examples = ", ".join(self.missing[:_EXAMPLES]) + (", ..." if len(self.missing) > _EXAMPLES else "")
        if not self.groups and not self.missing:
            raise UserError(f"{self._path}, line {self.columns.first_line}: there are no rows below the header.")
        if not self.groups:
            raise UserError(
                f"None of the {len(self.missing)} files that {self._path} names is in or just below {self._root}: "
                f"{examples}. Give their folder, unpacked, with --image-folder, or their column with --file-column."
            )
        if self.missing:
            log.warning("%d of the files that %s names are missing: %s.", len(self.missing), self._path, examples)
            log.debug("All missing files: %s.", ", ".join(self.missing))

    def _report_twin_labels(self) -> None:
        spellings = defaultdict(set)
        for group in self._shared_groups:
            if group.class_name:
                spellings[group.class_name.casefold()].add(group.class_name)
        if twins := [" and ".join(sorted(names)) for names in spellings.values() if len(names) > 1]:
            examples = "; ".join(twins[:_EXAMPLES])
            log.warning("Some labels in %s differ only in case, and count as two classes: %s.", self._path, examples)

    def _error(self, row: Row, problem: str) -> UserError:
        return UserError(f"{self._path}, line {row.line}: {problem}{'' if problem.endswith('?') else '.'}")
