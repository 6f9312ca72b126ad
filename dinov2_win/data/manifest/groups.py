"""Joining the files that are not independent of each other: copies, a patient's images, a subject's folder."""

import logging
import os
from collections import defaultdict

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.listing.file_types import ARCHIVE_EXTENSIONS, extension, folder_of
from dinov2_win.data.manifest import scan
from dinov2_win.data.manifest.layout import IMAGE_FOLDERS, split_named
from dinov2_win.data.manifest.manifest import NONE, Manifest, Role, no_texts, numbered
from dinov2_win.system.text import counted

log = logging.getLogger(__name__)

IDENTICAL = "identical files"
SUBFOLDERS = "the subfolders"
PATIENTS = "DICOM's patients"

_FEWEST_SUBFOLDERS = 4  # in all classes together


def find_groups(manifest: Manifest, settings: Data, by_masks: bool, is_scored_apart: bool) -> None:
    """Fill in the groups. Files that share any key are joined, also by way of others.

    A run that `is_scored_apart` has another dataset to be scored on, so its own data may have any folders.
    """
    manifest.require("group")
    rows = np.flatnonzero(manifest.is_used)
    if settings.group_column == NONE:
        manifest.group_keys = {}
    elif manifest.group_keys.keys() <= {PATIENTS}:  # A table's own column says more than its folders.
        manifest.group_keys[SUBFOLDERS] = _subfolders(manifest, rows, by_masks, is_scored_apart)
    manifest.group_keys[IDENTICAL] = no_texts(len(manifest.files))
    manifest.group_keys[IDENTICAL][rows] = scan.copies(manifest.files, rows)

    key_ids = {origin: numbered(keys)[1] for origin, keys in manifest.group_keys.items()}
    manifest.groups = _connected(len(manifest.files), list(key_ids.values()))
    for origin, ids in key_ids.items():
        if joined := np.count_nonzero(ids >= 0) - len(np.unique(ids[ids >= 0])):
            manifest.note("group", counted(joined, "exact copy", "exact copies") if origin == IDENTICAL else origin)


def _connected(count: int, key_ids: list[np.ndarray]) -> np.ndarray:
    """Return the lowest row that each row is connected with. A negative key joins nothing."""
    groups = np.arange(count)
    while True:
        earlier = groups.copy()
        for ids in key_ids:
            has_key = ids >= 0
            lowest = np.full(ids.max(initial=0) + 1, count)
            np.minimum.at(lowest, ids[has_key], groups[has_key])
            groups[has_key] = lowest[ids[has_key]]
        groups = groups[groups]  # which halves the length of any chain
        if np.array_equal(groups, earlier):
            return groups


def _subfolders(manifest: Manifest, rows: np.ndarray, by_masks: bool, is_scored_apart: bool) -> np.ndarray:
    """Return each file's subfolder, at the first level below the classes that has enough to split by.

    Subfolders of one name are one group even across classes, since a patient may have images in both.
    """
    rows_by_path = _paths_below_classes(manifest, rows, by_masks)
    too_few: list[str] = []
    for level in range(max(map(len, rows_by_path), default=0)):
        keys = no_texts(len(manifest.files))
        for parts, own_rows in rows_by_path.items():
            keys[own_rows] = "".join(parts[level : level + 1])
        if is_scored_apart:  # Only those count that the other dataset has too.
            scored_names = set(keys[manifest.roles != Role.DATA])
            keys[[name not in scored_names for name in keys]] = ""
        names = sorted(set(keys) - {""})
        if len(names) >= _FEWEST_SUBFOLDERS:
            return keys
        too_few = too_few or names
    if len(too_few) > 1:
        log.warning(
            "The subfolders %s are too few to split by, so their images count as independent. If each is one subject "
            "or one recording, scores will be too good.",
            ", ".join(too_few),
        )
    return no_texts(len(manifest.files))


def _paths_below_classes(manifest: Manifest, rows: np.ndarray, by_masks: bool) -> dict[tuple[str, ...], list[int]]:
    """Return the rows by their folder's path, without the start that all files of their class share."""
    labels = manifest.labels[rows]
    # Where masks are scored, the top folders may well be patients. They are not if they recur in several splits.
    if by_masks and len(set(zip(labels, manifest.splits[rows], strict=True))) == len(set(labels)):
        labels = no_texts(len(rows))
    has_labels = any(labels)

    # The rows by their source and label, and then by their folder.
    classes: dict[tuple[int, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, source, label in zip(rows.tolist(), manifest.sources[rows].tolist(), labels, strict=True):
        if label or not has_labels:
            classes[source, label][folder_of(manifest.files.name(row))].append(row)

    rows_by_path: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for rows_by_folder in classes.values():
        paths = {folder: _telling_parts(folder) for folder in rows_by_folder}
        shared = len(os.path.commonprefix(list(paths.values())))  # noqa: RUF071 (These are tuples.)
        for folder, own_rows in rows_by_folder.items():
            rows_by_path[paths[folder][shared:]] += own_rows
    return rows_by_path


def _telling_parts(folder: str) -> tuple[str, ...]:
    """Return a path's parts, without those that only say how it is packed or split."""
    return tuple(
        part
        for part in folder.split("/")
        if part and not split_named(part) and part.lower() not in IMAGE_FOLDERS
        if extension(part) not in ARCHIVE_EXTENSIONS
    )
