"""What the tables that lie among a folder's images add to its manifest."""

import functools
import logging
import posixpath
import re
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Listing
from dinov2_win.data.images.image_ref import READ_ERRORS, open_image_bytes
from dinov2_win.data.listing import reasons
from dinov2_win.data.listing.file_types import extension, folder_of
from dinov2_win.data.manifest.layout import are_splits, split_in_name
from dinov2_win.data.manifest.manifest import FOLDERS, NONE, Manifest, Question
from dinov2_win.data.manifest.origin import Origin, in_words
from dinov2_win.data.manifest.tables.columns import find_group_columns
from dinov2_win.data.manifest.tables.content import TableContent, is_manifest, read_content
from dinov2_win.data.manifest.tables.file_finder import FileFinder, NameTree
from dinov2_win.data.manifest.tables.listed import EXAMPLES, copy_columns, find_mask_names, read_table
from dinov2_win.data.manifest.tables.rows import MAX_BYTES, SPREADSHEET_EXTENSIONS, has_image_extension
from dinov2_win.data.manifest.tables.table import FILE_NAMES, Table
from dinov2_win.errors import UserError

log = logging.getLogger(__name__)

_MOST_TABLES_BESIDE_IMAGES = 10  # More are annotations of single images.
_NOT_ABOUT_THE_TRUTH = re.compile(r"submission|predict", re.IGNORECASE)
# Of the tables that our commands write.
_OWN_HEADINGS = {"probability", "typical_error", "anomaly_score", "f0", "left_out"}


class _Beside(NamedTuple):
    content: TableContent
    rows: dict[str, int]  # in the manifest, by the names that the table's finder gives
    mask_names: dict[int, str]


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
    found = []
    for name in sorted(tables):
        folder = f"{folder_of(name)}/".lstrip("/")
        entries = functools.partial(tree.entries, below=folder)
        finder = FileFinder(listing.root / folder, entries, last_resorts=tree.folders_below(folder))
        table = _table_about_images(listing, name, finder, settings)
        content = _read_or_pass_over(table, finder, settings, told) if table else None
        if content and content.rows_by_name:
            mask_names = find_mask_names(content, finder)
            own_names = [*content.rows_by_name, *mask_names.values()]
            rows = {own: rows_by_name[posixpath.normpath(f"/{folder}{own}").strip("/")] for own in own_names}
            content.origins = {column: origin.followed_by(f" of {name}") for column, origin in content.origins.items()}
            found.append(_Beside(content, rows, mask_names))
        elif content:
            log.warning("Passing over %s, which names none of the images below its folder.", name)
    _share_out_columns(found)
    _take_names_for_splits(found, manifest)
    for content, rows, mask_names in found:
        copy_columns(content, told, rows, mask_names)
    _adopt(told, manifest, settings)


def _share_out_columns(tables: list[_Beside]) -> None:
    """Where one table has the labels and another has further facts, neither is asked for what the other holds."""
    labeled = {row for table in tables if table.content.has_sure_labels for row in table.rows.values()}
    grouped = {row for table in tables if table.content.group_keys for row in table.rows.values()}
    for content, rows, _ in tables:
        if not content.has_sure_labels and not labeled.isdisjoint(rows.values()):
            content.labels = None
            content.origins.pop("label", None)
            content.drop_questions("label")
        if grouped.issuperset(rows.values()):
            content.drop_questions("group")


def _take_names_for_splits(tables: list[_Beside], manifest: Manifest) -> None:
    """`train.csv` beside `test.csv` are splits, unless a column or the folders have others."""
    splits = [split_in_name(PurePosixPath(table.content.table.name).stem) for table in tables]
    if are_splits(set(splits)) and not manifest.splits.any() and not any(table.content.splits for table in tables):
        for (content, _, _), split in zip(tables, splits, strict=True):
            if split:
                content.splits = [split] * len(content.cells)
                content.origins["split"] = Origin("the names of the tables")


def _table_about_images(listing: Listing, name: str, finder: FileFinder, settings: Data) -> Table | None:
    try:
        with open_image_bytes(listing.ref_of_other(name)) as file:
            raw = file.read(MAX_BYTES + 1)
        table = read_table(str(listing.root / name), raw if len(raw) <= MAX_BYTES else b"", finder, settings)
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
    has_both = has_label & (manifest.labels != "")
    pairs = set(zip(told.labels[has_both], manifest.labels[has_both], strict=True))
    agree = len(pairs) == len(dict(pairs)) == len({of_folder for _, of_folder in pairs})
    manifest.questions += told.questions
    if settings.label_column not in ("", FOLDERS) or not has_class_folders:
        is_named = settings.label_column not in ("", FOLDERS, NONE) and "label" in told.origins  # even if it is empty
        if has_label.any() or is_named:
            manifest.labels = told.labels
            manifest.origins["label"] = told.origins["label"]
    elif agree:  # The table may also label images that lie in no class's folder.
        rest = has_label & ~has_both
        folders_by_label = dict(pairs)
        manifest.labels[rest] = [folders_by_label.get(label, label) for label in told.labels[rest]]
    else:
        classes = ", ".join(sorted(set(manifest.labels[has_both]))[:EXAMPLES])
        labels = ", ".join(sorted(set(told.labels[has_label]))[:EXAMPLES])
        text = (
            f"The labels of {manifest.files.description} could be its folders ({classes}), or "
            f"{in_words(told.origins['label'])} ({labels}). Pass --label-column {FOLDERS}, or give the table as "
            "the data."
        )
        manifest.questions.append(Question("label", text))

    manifest.splits = np.where(told.splits > 0, told.splits, manifest.splits)
    manifest.masks = np.where(told.masks >= 0, told.masks, manifest.masks)
    manifest.group_keys |= told.group_keys
    for column in told.origins.keys() & {"split", "mask"}:
        manifest.note(column, *told.origins[column])
