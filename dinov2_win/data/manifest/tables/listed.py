"""Manifests from tables: from one that is given as the data, and from those that lie among a folder's images."""

import functools
import logging
import posixpath
import re
from pathlib import Path, PurePosixPath

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Listing, as_plain_location
from dinov2_win.data.listing import reasons
from dinov2_win.data.listing.file_types import extension, folder_of, folder_order
from dinov2_win.data.manifest import csv_file
from dinov2_win.data.manifest.layout import Split, read_layout
from dinov2_win.data.manifest.manifest import EMPTY_MASK, FOLDERS, NONE, Manifest, Other, Question, no_texts
from dinov2_win.data.manifest.tables.columns import find_group_columns
from dinov2_win.data.manifest.tables.content import TableContent, is_manifest, read_content
from dinov2_win.data.manifest.tables.file_finder import AmbiguousName, Disk, FileFinder, NameTree
from dinov2_win.data.manifest.tables.rows import MAX_BYTES, SPREADSHEET_EXTENSIONS, has_image_extension, read_rows
from dinov2_win.data.manifest.tables.table import FILE_NAMES, Table, find_table
from dinov2_win.data.source import READ_ERRORS, Source, open_image_bytes
from dinov2_win.errors import UserError
from dinov2_win.system import files
from dinov2_win.system.text import read_bytes

log = logging.getLogger(__name__)

_EXAMPLES = 5
_MOST_TABLES_BESIDE_IMAGES = 10  # More are annotations of single images.
_NOT_ABOUT_THE_TRUTH = re.compile(r"submission|predict", re.IGNORECASE)
_OWN_HEADINGS = {"probability", "f0", "left_out"}  # of the tables that our commands write


class _TableFiles(Listing):
    def __init__(self, path: Path, disk: Disk, names: list[str]) -> None:
        super().__init__(str(path), disk.root, names)
        self.has_online_only_files = disk.saw_online_only_files
        self._disk = disk

    def source(self, index: int) -> Source:
        return self._disk.source(self.name(index))

    def location(self, index: int) -> str:
        return self._disk.path(self.name(index))[1]

    def plain_locations(self) -> list[str]:
        plain_folder = functools.cache(lambda own: as_plain_location(self._disk.path_of_folder(own)).rstrip("/") + "/")
        parts = (name.rpartition("/") for name in self.names())
        return [plain_folder(folder + slash) + file for folder, slash, file in parts]


def manifest_of_table(path: Path, settings: Data) -> Manifest:
    """Return the files that a table names, in the order in which a folder would give them, and then their masks."""
    disk = Disk(files.full_path(settings.image_folder) if settings.image_folder else path.parent)
    finder = FileFinder(disk.root, disk.entries)
    table = _read_table(str(path), read_bytes(path, MAX_BYTES, "a table"), finder, settings)
    content = read_content(table, finder, settings)
    missing = _report_missing(content, disk)

    mask_names = _find_masks(content, finder)
    del finder  # It holds every folder's listing.
    names = sorted(content.rows_by_name, key=folder_order)
    further_names = sorted(set(mask_names.values()) - content.rows_by_name.keys())
    manifest = Manifest.of(_TableFiles(path, disk, names + further_names), missing)

    # Where a column is lacking, the folders say what they would on disk.
    lacks_labels = content.labels is None and content.is_settled("label")
    if lacks_labels or content.splits is None:
        folders = [folder_of(name) for name in names]
        layout = read_layout(set(folders), is_archive=True)
        if lacks_labels:
            manifest.labels[: len(names)] = [layout[folder].class_name for folder in folders]
            manifest.note("label", "the folders")
        if content.splits is None and any(place.split for place in layout.values()):
            manifest.splits[: len(names)] = [layout[folder].split for folder in folders]
            manifest.note("split", "the folders")
    _copy_columns(content, manifest, {name: row for row, name in enumerate(names + further_names)}, mask_names)
    manifest.note("file", content.origins["file"])
    return manifest


def read_tables_beside(manifest: Manifest, listing: Listing, settings: Data) -> None:
    """Let the tables in a folder or an archive speak for its images, of which `manifest` has the rows."""
    tables = [
        name
        for name, reason in listing.others.items()
        if reason == reasons.NOT_AN_IMAGE
        and extension(name) in ("csv", "tsv", *SPREADSHEET_EXTENSIONS)
        and not _NOT_ABOUT_THE_TRUTH.search(PurePosixPath(name).name)
    ]
    if not 0 < len(tables) <= _MOST_TABLES_BESIDE_IMAGES:
        return
    rows_by_name = {name: row for row, name in enumerate(listing.names())}
    tree = NameTree(rows_by_name)
    told = Manifest.of(listing)
    told.left_out = manifest.left_out
    for name in sorted(tables):
        folder = f"{folder_of(name)}/".lstrip("/")
        finder = FileFinder(listing.root / folder, functools.partial(tree.entries, below=folder))
        table = _table_about_images(listing, name, finder, settings)
        content = _read_or_pass_over(table, finder, settings, told) if table else None
        if content and content.rows_by_name:
            mask_names = _find_masks(content, finder)
            own_names = [*content.rows_by_name, *mask_names.values()]
            rows = {own: rows_by_name[posixpath.normpath(f"/{folder}{own}").strip("/")] for own in own_names}
            content.origins = {column: f"{origin} of {name}" for column, origin in content.origins.items()}
            _copy_columns(content, told, rows, mask_names)
    _adopt(told, manifest, settings)


def _read_table(name: str, content: bytes, finder: FileFinder, settings: Data) -> Table:
    return find_table(name, read_rows(content, name, finder.is_file), finder, settings.file_column)


def _table_about_images(listing: Listing, name: str, finder: FileFinder, settings: Data) -> Table | None:
    try:
        with open_image_bytes(listing.source_of_other(name)) as file:
            raw = file.read(MAX_BYTES + 1)
        table = _read_table(str(listing.root / name), raw if len(raw) <= MAX_BYTES else b"", finder, settings)
    except (UserError, *READ_ERRORS) as error:
        log.info("Passing over %s, which does not read as a table of these images: %s", name, error)
        return None
    # Mere numbers that happen to name files, as those of epochs may, are not enough.
    is_named = settings.file_column or table.heading(table.file_column) in FILE_NAMES
    is_about_images = is_named or any(map(has_image_extension, table.cells(table.file_column)))
    return table if is_about_images and not is_manifest(table) and not _OWN_HEADINGS & set(table.header) else None


def _read_or_pass_over(table: Table, finder: FileFinder, settings: Data, told: Manifest) -> TableContent | None:
    """A table that cannot be used may still show that images belong together, and then no split is safe."""
    has_groups = settings.group_column != NONE and find_group_columns(table, "")
    try:
        return read_content(table, finder, settings)
    except UserError as error:
        if has_groups:
            advice = f"Correct that table, or to do without its groups, pass --group-column {NONE}."
            told.questions.append(Question("group", f"{error} {advice}"))
        log.warning("Passing over a table beside the images: %s", error)
        return None


def _adopt(told: Manifest, manifest: Manifest, settings: Data) -> None:
    """Take on what the tables have `told`, unless the folders say otherwise: that is for the user to settle."""
    has_label = told.labels != ""
    has_class_folders = len(set(manifest.labels[manifest.is_used]) - {""}) > 1
    pairs = set(zip(told.labels[has_label], manifest.labels[has_label], strict=True))
    agree = len(pairs) == len(dict(pairs)) == len({of_folder for _, of_folder in pairs})
    label_questions = [question for question in told.questions if question.column == "label"]
    if settings.label_column not in ("", FOLDERS) or not has_class_folders:
        manifest.questions += label_questions
        if has_label.any():
            manifest.labels = told.labels
            manifest.origins["label"] = told.origins["label"]
    elif not agree:
        classes = ", ".join(sorted(set(manifest.labels[has_label]))[:_EXAMPLES])
        labels = ", ".join(sorted(set(told.labels[has_label]))[:_EXAMPLES])
        text = (
            f"The labels of {manifest.files.description} could be its folders ({classes}), or "
            f"{' and '.join(told.origins['label'])} ({labels}). Pass --label-column {FOLDERS}, or give the table as "
            "the data."
        )
        manifest.questions.append(Question("label", text))

    manifest.questions += [question for question in told.questions if question.column != "label"]
    manifest.splits = np.where(told.splits > 0, told.splits, manifest.splits)
    manifest.masks = np.where(told.masks >= 0, told.masks, manifest.masks)
    manifest.group_keys |= told.group_keys
    for column in told.origins.keys() & {"split", "mask"}:
        manifest.note(column, *told.origins[column])


def _copy_columns(
    content: TableContent, manifest: Manifest, rows_by_name: dict[str, int], mask_names: dict[int, str]
) -> None:
    """Fill the `manifest`, in which the names that the table's finder gives have these rows."""
    table_rows = np.fromiter(content.rows_by_name.values(), int, len(content.rows_by_name))
    rows = np.fromiter(map(rows_by_name.__getitem__, content.rows_by_name), int, len(table_rows))

    def copy(values: list[str] | list[Split], column: np.ndarray, role: str = "") -> None:
        new = np.array(values, column.dtype)[table_rows]
        if role and (column[rows].astype(bool) & (column[rows] != new)).any():
            text = f"{content.table.name} and another table give one image different {role}s. Give one as the data."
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
    for column in content.origins.keys() & {"label", "split", "mask"}:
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


def _find_masks(content: TableContent, finder: FileFinder) -> dict[int, str]:
    """Return the name of each row's mask, for the rows that have one."""
    names = {}
    missing = []
    for row in content.rows_by_name.values() if content.masks else ():
        cell = content.masks[row] if content.masks else ""
        if cell in ("", csv_file.EMPTY):
            continue
        try:
            name = finder.find(cell, is_mask=True)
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
    examples = ", ".join(missing[:_EXAMPLES]) + (", ..." if len(missing) > _EXAMPLES else "")
    if not content.rows_by_name:
        raise UserError(
            f"None of the {len(others)} files that {name} names is in or just below {disk.root}: {examples}. Give "
            "their folder with --image-folder, or their column with --file-column."
        )
    if missing:
        log.warning("%d of the files that %s names are missing: %s.", len(missing), name, examples)
        log.debug("All missing files: %s.", ", ".join(missing))
    return others
