"""What the tables that lie among a folder's images add to its manifest."""

import functools
import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Listing
from dinov2_win.data.images.image_ref import READ_ERRORS, open_image_bytes
from dinov2_win.data.listing import reasons
from dinov2_win.data.listing.file_types import extension, folder_of
from dinov2_win.data.manifest.layout import split_in_name
from dinov2_win.data.manifest.manifest import FOLDERS, NONE, Manifest, Question
from dinov2_win.data.manifest.origin import Origin, in_words
from dinov2_win.data.manifest.tables.columns import find_group_columns
from dinov2_win.data.manifest.tables.content import TableContent, is_manifest, read_content
from dinov2_win.data.manifest.tables.file_finder import FileFinder, NameTree
from dinov2_win.data.manifest.tables.in_file import is_about_images, mostly_names_files, read_tables
from dinov2_win.data.manifest.tables.listed import EXAMPLES, copy_columns, find_mask_names
from dinov2_win.data.manifest.tables.rows import MAX_BYTES, SPREADSHEET_EXTENSIONS, TEXT_EXTENSIONS, has_image_extension
from dinov2_win.data.manifest.tables.several import share_out_columns, take_names_for_splits
from dinov2_win.data.manifest.tables.table import Table
from dinov2_win.errors import UserError
from dinov2_win.system.text import decode_text

log = logging.getLogger(__name__)

_FEW_TABLES = 10  # More of one kind may be annotations of single images.
_MOST_TABLES = 1000
_PLAIN_TEXTS = TEXT_EXTENSIONS - {"csv", "tsv"}  # Most such files are no tables.
_FIRST_CHARACTERS = 1000
_BETWEEN_CELLS = re.compile(r'[\s,;|"]+')
_NOT_ABOUT_THE_TRUTH = re.compile(r"submission|predict", re.IGNORECASE)
# Of the tables that our commands write.
_OWN_HEADINGS = {"probability", "typical_error", "anomaly_score", "f0", "left_out"}


class _Beside(NamedTuple):
    content: TableContent
    rows: dict[str, int]  # in the manifest, by the names that the table's finder gives
    mask_names: dict[int, str]


def read_tables_beside(manifest: Manifest, listing: Listing, settings: Data) -> None:
    """Let the tables in a folder or an archive speak for its images, of which `manifest` has the rows."""
    files = _possible_tables(listing)
    if not files:
        return
    rows_by_name = {name: row for row, name in enumerate(listing.names())}
    tree = NameTree(rows_by_name)
    told = Manifest.of(listing)
    told.left_out = manifest.left_out
    has_class_folders = len(set(manifest.labels[manifest.is_used]) - {""}) > 1

    @functools.cache
    def finder_in(folder: str) -> FileFinder:
        entries = functools.partial(tree.entries, below=folder)
        return FileFinder(listing.root / folder, entries, last_resorts=tree.folders_below(folder))

    found = []
    passed_over: dict[str, str] = {}  # the reasons
    for name in files:
        folder = f"{folder_of(name)}/".lstrip("/")
        finder = finder_in(folder)
        for table in _tables_about_images(listing, name, finder, settings, passed_over):
            content = _read_or_pass_over(table, finder, settings, told)
            if content and content.rows_by_name:
                _limit_trust(content, name, has_class_folders)
                _name_in_origins(content, name)
                mask_names = find_mask_names(content, finder)
                own_names = [*content.rows_by_name, *mask_names.values()]
                rows = {own: rows_by_name[posixpath.normpath(f"/{folder}{own}").strip("/")] for own in own_names}
                found.append(_Beside(content, rows, mask_names))
            elif content:
                log.warning("Passing over %s, which names none of the images below its folder.", name)
    _report(passed_over)

    contents = [table.content for table in found]
    images: list[set[Hashable]] = [set(table.rows.values()) for table in found]
    share_out_columns(contents, images)
    if not manifest.splits.any():
        take_names_for_splits(contents, images, settings)
    for content, rows, mask_names in found:
        copy_columns(content, told, rows, mask_names)
    _adopt(told, manifest, settings, has_class_folders)


def _possible_tables(listing: Listing) -> list[str]:
    """Return the files that may be tables. Where most images have a file of one type, those are annotations."""
    by_kind = defaultdict(list)
    for name, reason in listing.others.items():
        if reason == reasons.NOT_AN_IMAGE and extension(name) in TEXT_EXTENSIONS | SPREADSHEET_EXTENSIONS:
            by_kind[extension(name)].append(name)
    if any(len(names) > _FEW_TABLES for names in by_kind.values()):
        stems = {PurePosixPath(name).stem for name in listing.names()}
        for kind, names in by_kind.items():
            if len(names) > _FEW_TABLES:
                by_kind[kind] = [name for name in names if PurePosixPath(name).stem not in stems]

    tables = []
    for kind, names in by_kind.items():
        if len(names) <= _FEW_TABLES or len(names) <= min(len(listing) / 2, _MOST_TABLES):
            tables += names
        elif len(names) <= len(listing) / 2:
            log.warning("Passing over %d .%s files, which are too many to read as tables.", len(names), kind)
    return sorted(tables)


def _tables_about_images(
    listing: Listing, name: str, finder: FileFinder, settings: Data, passed_over: dict[str, str]
) -> list[Table]:
    """Return the tables that a file holds. If people would expect it to count, `passed_over` gets the reason."""
    is_plain = extension(name) in _PLAIN_TEXTS
    is_expected = not is_plain or bool(split_in_name(PurePosixPath(name).stem))
    try:
        with open_image_bytes(listing.ref_of_other(name)) as file:
            raw = file.read(MAX_BYTES + 1)
        content = raw if len(raw) <= MAX_BYTES else b""
        is_prose = is_plain and not _begins_with_names(content, finder)
        tables = [] if is_prose else read_tables(str(listing.root / name), content, finder, settings)
    except (UserError, *READ_ERRORS) as error:
        tables = []
        reason = f"which does not read as a table of these images: {error}"
    else:
        if any(map(is_manifest, tables)):
            return []
        tables = [table for table in tables if is_about_images(table, finder, settings)]
        reason = "in which no column surely names images. If one does, name it with --file-column."
    if is_plain:
        tables = [table for table in tables if mostly_names_files(table, finder)]
        reason = "which names no images below its own folder. To follow it, give it as the data, with --image-folder."
    if any(_holds_predictions(name, table) for table in tables):
        tables = [table for table in tables if find_group_columns(table, "")]
        reason = "which seems to hold predictions. If it has the labels, give it as the data."
    if is_expected and not tables:
        passed_over[name] = reason
    return tables


def _begins_with_names(content: bytes, finder: FileFinder) -> bool:
    """Return whether any word near the start may name an image. That is far quicker than to try each dialect."""
    words = set(_BETWEEN_CELLS.split(decode_text(content)[:_FIRST_CHARACTERS]))
    return any(has_image_extension(word) or finder.is_file(word) for word in words)


def _holds_predictions(name: str, table: Table) -> bool:
    return bool(_NOT_ABOUT_THE_TRUTH.search(PurePosixPath(name).name) or _OWN_HEADINGS & set(table.header))


def _limit_trust(content: TableContent, name: str, has_class_folders: bool) -> None:
    """Predictions tell only which images belong together, and beside class folders, a list need not have labels."""
    if _holds_predictions(name, content.table):
        content.keep_only_groups()
    if extension(name) in _PLAIN_TEXTS and has_class_folders:
        content.drop_questions("label")


def _name_in_origins(content: TableContent, name: str) -> None:
    """Have the account say which of a folder's tables each column is from."""
    file = content.origins["file"]
    content.origins = {column: origin.followed_by(f" of {name}") for column, origin in content.origins.items()}
    content.origins["file"] = Origin(f"{name} (names in {file.words})")


def _report(passed_over: dict[str, str]) -> None:
    for name in list(passed_over)[:EXAMPLES]:
        log.info("Passing over %s, %s", name, passed_over[name])
    if len(passed_over) > EXAMPLES:
        log.info("Passing over %d more such files.", len(passed_over) - EXAMPLES)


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


def _adopt(told: Manifest, manifest: Manifest, settings: Data, has_class_folders: bool) -> None:
    """Take on what the tables have `told`, unless the folders say otherwise: that is for the user to settle."""
    has_label = told.labels != ""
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
        titles = told.origins["label"][0].titles
        for_tables = f"--label-column {titles[0]}" if len(titles) == 1 else "give the table as the data"
        text = (
            f"The labels of {manifest.files.description} could be its folders ({classes}), or "
            f"{in_words(told.origins['label'])} ({labels}). Pass --label-column {FOLDERS}, or {for_tables}."
        )
        manifest.questions.append(Question("label", text))

    manifest.splits = np.where(told.splits > 0, told.splits, manifest.splits)
    manifest.masks = np.where(told.masks >= 0, told.masks, manifest.masks)
    manifest.group_keys |= told.group_keys
    for column in told.origins.keys() & {"split", "mask"}:
        manifest.note(column, *told.origins[column])
    if "file" in told.origins:
        manifest.note("table", *told.origins["file"])
