"""The manifest of a table that is given as the data."""

import functools
import logging
import posixpath
from collections.abc import Callable, Hashable
from pathlib import Path

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Listing, as_prefix
from dinov2_win.data.images.image_ref import ImageRef
from dinov2_win.data.listing import reasons
from dinov2_win.data.listing.file_types import folder_of, folder_order
from dinov2_win.data.manifest import csv_file
from dinov2_win.data.manifest.layout import Split, read_layout
from dinov2_win.data.manifest.manifest import EMPTY_MASK, NONE, Manifest, Other, Question, no_texts
from dinov2_win.data.manifest.origin import THE_FOLDERS
from dinov2_win.data.manifest.tables.content import TableContent, is_manifest, read_content
from dinov2_win.data.manifest.tables.file_finder import AmbiguousName, Disk, FileFinder
from dinov2_win.data.manifest.tables.in_file import read_tables
from dinov2_win.data.manifest.tables.rows import MAX_BYTES
from dinov2_win.data.manifest.tables.several import share_out_columns, take_names_for_splits
from dinov2_win.errors import UserError
from dinov2_win.system import files
from dinov2_win.system.text import first_few, read_bytes

log = logging.getLogger(__name__)

EXAMPLES = 5


class _TableFiles(Listing):
    def __init__(self, path: Path, disk: Disk, names: list[str]) -> None:
        super().__init__(str(path), disk.root, names)
        self.has_online_only_files = disk.saw_online_only_files
        self._disk = disk

    def ref(self, index: int) -> ImageRef:
        return self._disk.ref(self.name(index))

    def location(self, index: int) -> str:
        return self._disk.path(self.name(index))[1]

    def plain_locations(self) -> list[str]:
        plain_folder = functools.cache(lambda own: as_prefix(self._disk.path_of_folder(own)))
        parts = (name.rpartition("/") for name in self.names())
        return [plain_folder(folder + slash) + file for folder, slash, file in parts]


def manifest_of_table(path: Path, settings: Data) -> Manifest:
    """Return the files that a table names, in the order in which a folder would give them, and then their masks."""
    disk = Disk(files.full_path(settings.image_folder) if settings.image_folder else path.parent)
    finder = FileFinder(disk.root, disk.entries)
    tables = read_tables(str(path), read_bytes(path, MAX_BYTES, "a table"), finder, settings)
    sheets = [read_content(table, finder, settings) for table in tables]
    if len(sheets) > 1:
        sheets = _sheets_in_use(sheets, settings)
    missing = [other for sheet in sheets for other in _report_missing(sheet, disk)]

    masks_of_sheets = [find_mask_names(sheet, finder, disk.has_annotations) for sheet in sheets]
    del finder  # It holds every folder's listing.
    names = sorted(dict.fromkeys(name for sheet in sheets for name in sheet.rows_by_name), key=folder_order)
    further_names = sorted({name for masks in masks_of_sheets for name in masks.values()}.difference(names))
    manifest = Manifest.of(_TableFiles(path, disk, names + further_names), missing)

    # Where a column is lacking, the folders say what they would on disk.
    lacks_labels = all(sheet.labels is None and sheet.is_settled("label") for sheet in sheets)
    lacks_splits = all(sheet.splits is None for sheet in sheets)
    if lacks_labels or lacks_splits:
        folders = [folder_of(name) for name in names]
        layout = read_layout(set(folders), is_archive=True)
        if lacks_labels:
            manifest.labels[: len(names)] = [layout[folder].class_name for folder in folders]
            manifest.note("label", THE_FOLDERS)
        if lacks_splits and any(place.split for place in layout.values()):
            manifest.splits[: len(names)] = [layout[folder].split for folder in folders]
            manifest.note("split", THE_FOLDERS)
    rows_by_name = {name: row for row, name in enumerate(names + further_names)}
    for sheet, mask_names in zip(sheets, masks_of_sheets, strict=True):
        copy_columns(sheet, manifest, rows_by_name, mask_names)
    return manifest


def _sheets_in_use(sheets: list[TableContent], settings: Data) -> list[TableContent]:
    """Beside sheets with labels or the like, one that only names images may well list those that were rejected."""
    images: list[set[Hashable]] = [set(sheet.rows_by_name) for sheet in sheets]
    share_out_columns(sheets, images)
    take_names_for_splits(sheets, images, settings)
    if not any(sheet.says_more_than_names for sheet in sheets):
        return sheets
    for sheet in sheets:
        if not sheet.says_more_than_names:
            log.warning("Passing over %s, which has no labels, splits, groups or masks.", sheet.table.name)
    return [sheet for sheet in sheets if sheet.says_more_than_names]


def copy_columns(
    content: TableContent, manifest: Manifest, rows_by_name: dict[str, int], mask_names: dict[int, str]
) -> None:
    """Fill the `manifest`, in which the names that the table's finder gives have these rows."""
    table_rows = np.fromiter(content.rows_by_name.values(), int, len(content.rows_by_name))
    rows = np.fromiter(map(rows_by_name.__getitem__, content.rows_by_name), int, len(table_rows))

    def copy(values: list[str] | list[Split], column: np.ndarray, role: str = "") -> None:
        new = np.array(values, column.dtype)[table_rows]
        if role and (column[rows].astype(bool) & (column[rows] != new)).any():
            text = (
                f"One image has different {role}s in {content.table.name} and in another table. Give one of them as "
                f"the data, in a file of its own, or pass --{role}-column {NONE}."
            )
            manifest.questions.append(Question(role, text))
        column[rows] = new

    if content.labels:
        copy(content.labels, manifest.labels, "label")
    if content.splits:
        copy(content.splits, manifest.splits, "split")
    if content.left_out:
        copy(content.left_out, manifest.left_out)
    for origin, keys in content.group_keys.items():
        copy(keys, manifest.group_keys.setdefault(origin, no_texts(len(manifest.files))))
    if is_manifest(content.table):
        _name_groups_by_location(content, manifest, dict(zip(table_rows.tolist(), rows.tolist(), strict=True)))

    for table_row, row in zip(table_rows.tolist(), rows.tolist(), strict=True) if content.masks else ():
        if table_row in mask_names:
            manifest.masks[row] = rows_by_name[mask_names[table_row]]
        elif content.masks and content.masks[table_row] == csv_file.EMPTY:
            manifest.masks[row] = EMPTY_MASK
    manifest.leave_out(manifest.masks[manifest.masks >= 0], reasons.MASK)
    manifest.questions += content.questions
    for column in content.origins.keys() & {"file", "label", "split", "mask"}:
        manifest.note(column, content.origins[column])


def _name_groups_by_location(content: TableContent, manifest: Manifest, rows: dict[int, int]) -> None:
    """A manifest calls a nameless group after one of its files. That must not join it with one of another manifest."""
    keys = manifest.group_keys["the column group"]
    by_cell = {content.cells[table_row]: row for table_row, row in rows.items()}
    locations = manifest.group_keys[csv_file.NAMELESS_GROUPS] = no_texts(len(keys))
    for row, key in enumerate(keys):
        if key in by_cell:
            locations[row] = manifest.files.location(by_cell[key])
            keys[row] = ""


def find_mask_names(
    content: TableContent, finder: FileFinder, is_annotation: Callable[[str], bool] = lambda _: False
) -> dict[int, str]:
    """Return the name of each row's mask, for the rows that have one."""
    names = {}
    missing = []
    for row in content.rows_by_name.values() if content.masks else ():
        cell = content.masks[row] if content.masks else ""
        if cell in ("", csv_file.EMPTY):
            continue
        try:
            path = posixpath.normpath(cell.replace("\\", "/"))
            name = path if is_annotation(path) else finder.find(cell, is_mask=True)
        except AmbiguousName as error:
            raise content.table.error(row, f"{error}.") from None
        if name is None or content.rows_by_name.get(name) == row:
            missing.append(cell)
        else:
            names[row] = name
    if missing:
        log.warning(
            "%d of the masks that %s names are missing, such as %s.", len(missing), content.table.name, missing[0]
        )
    return names


def _report_missing(content: TableContent, disk: Disk) -> list[Other]:
    """Return the files that were not found. A manifest's rows that are left out in any case need no warning."""
    others = []
    missing = []
    for row in content.missing_rows:
        cell = content.cells[row]
        reason = content.left_out[row] if content.left_out else ""
        others.append(Other(cell, disk.path(cell.replace("\\", "/"))[1], reason or reasons.MISSING))
        if not reason:
            missing.append(f"{cell} (line {content.table.lines[row]})")

    name = content.table.name
    examples = first_few(missing, EXAMPLES)
    if not content.rows_by_name:
        raise UserError(
            f"None of the {len(others)} files that {name} names is in or just below {disk.root}: {examples}. Give "
            "their folder with --image-folder, or their column with --file-column."
        )
    if missing:
        log.warning("%d of the files that %s names are missing: %s.", len(missing), name, examples)
        log.debug("All missing files: %s.", ", ".join(missing))
    return others
