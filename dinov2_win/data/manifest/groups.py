"""Joining the files that are not independent of each other: copies, a patient's images, a subject's folder."""

import logging
import os
import re
from collections import Counter, defaultdict

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.listing.file_types import ARCHIVE_EXTENSIONS, extension, folder_of
from dinov2_win.data.manifest import scan
from dinov2_win.data.manifest.layout import IMAGE_FOLDERS, without_splits
from dinov2_win.data.manifest.levels import PEOPLE, as_flag, some_of
from dinov2_win.data.manifest.manifest import FOLDERS, NONE, Manifest, Question, Role, no_texts, numbered
from dinov2_win.data.manifest.mask_names import names_no_defect
from dinov2_win.data.manifest.origin import Origin
from dinov2_win.system.text import counted

log = logging.getLogger(__name__)

IDENTICAL = "identical files"
SUBFOLDERS = "the subfolders"
PATIENTS = "DICOM's patients"

_COLUMN_OF_WHOLE_GROUPS = re.compile(rf"the column (id\W?)?({PEOPLE}|group)", re.IGNORECASE)
_PERSON = re.compile(PEOPLE, re.IGNORECASE)
_FEWEST_SUBFOLDERS = 4  # in all classes together

_Parts = tuple[str, ...]


def find_groups(manifest: Manifest, settings: Data, by_masks: bool, is_scored_apart: bool) -> None:
    """Fill in the groups. Files that share any key are joined, also by way of others.

    A run that `is_scored_apart` has another dataset to be scored on, so its own data may have any folders.
    """
    rows = np.flatnonzero(manifest.is_used)
    if settings.group_column == NONE:
        manifest.group_keys = {}
    elif not settings.group_column and not any(map(_COLUMN_OF_WHOLE_GROUPS.match, manifest.group_keys)):
        may_be_subjects = by_masks and settings.label_column != FOLDERS
        subfolders = _subfolders(manifest, rows, may_be_subjects, is_scored_apart)
        # A patient's folder holds whole studies. Folders that cut across those are of another kind, such as sequences.
        if not any(_cut_across(subfolders, keys) for keys in manifest.group_keys.values()):
            manifest.group_keys[SUBFOLDERS] = subfolders
            if any(subfolders) and np.array_equal(subfolders[rows], manifest.labels[rows]) and may_be_subjects:
                log.info("Each top folder counts as one subject. If they are classes, pass --label-column %s.", FOLDERS)
    manifest.group_keys[IDENTICAL] = no_texts(len(manifest.files))
    manifest.group_keys[IDENTICAL][rows] = scan.copies(manifest.files, rows)

    spellings = defaultdict(list)  # One table's `patient_id` is another's `Patient ID`.
    for origin in manifest.group_keys:
        spellings[re.sub(r"[\W_]|id$", "", origin.lower())].append(origin)
    key_ids = {
        origins[0]: numbered(np.concatenate([manifest.group_keys[origin] for origin in origins]))[1]
        for origins in spellings.values()
    }
    manifest.groups = _connected(len(manifest.files), list(key_ids.values()))
    for origin, ids in key_ids.items():
        if joined := np.count_nonzero(ids >= 0) - len(np.unique(ids[ids >= 0])):
            words = counted(joined, "exact copy", "exact copies") if origin == IDENTICAL else origin
            manifest.note("group", Origin(words))


def _connected(count: int, key_ids: list[np.ndarray]) -> np.ndarray:
    """Return the lowest row that each row is connected with. Each array has keys for all rows, once or more."""
    groups = np.arange(count)
    while True:
        earlier = groups.copy()
        for ids in key_ids:
            has_key = ids >= 0
            rows = np.flatnonzero(has_key) % count
            lowest = np.full(ids.max(initial=0) + 1, count)
            np.minimum.at(lowest, ids[has_key], groups[rows])
            np.minimum.at(groups, rows, lowest[ids[has_key]])
        groups = groups[groups]  # which halves the length of any chain
        if np.array_equal(groups, earlier):
            return groups


def _cut_across(folders: np.ndarray, keys: np.ndarray) -> bool:
    """Return whether most keys occur in several folders."""
    counts = Counter(key for key, folder in set(zip(keys, folders, strict=True)) if key and folder)
    return 2 * sum(count > 1 for count in counts.values()) > len(counts)


def _subfolders(manifest: Manifest, rows: np.ndarray, tops_may_be_subjects: bool, is_scored_apart: bool) -> np.ndarray:
    """Return each file's subfolder, at the first level below the classes that has enough to split by.

    Subfolders of one name are one group even across classes, since a patient may have images in both.
    """
    rows_by_path = _paths_below_classes(manifest, rows, tops_may_be_subjects)
    too_few: list[str] = []
    levels = []
    for level in range(max(map(len, rows_by_path), default=0)):
        keys = no_texts(len(manifest.files))
        for parts, own_rows in rows_by_path.items():
            keys[own_rows] = "".join(parts[level : level + 1])
        if is_scored_apart:  # Only those count that the other dataset has too.
            scored_names = set(keys[manifest.roles != Role.DATA])
            keys[[name not in scored_names for name in keys]] = ""
        names = sorted(set(keys) - {""})
        if np.isin(keys[rows], list(filter(names_no_defect, names))).mean() > 0.2:  # The others are kinds of defect.
            continue
        if not tops_may_be_subjects and np.array_equal(keys[rows], manifest.labels[rows]):  # as in `patient7/tumor`
            continue
        if len(names) >= _FEWEST_SUBFOLDERS:
            levels.append(keys)
        too_few = too_few or names
    if levels:
        return _level_of_subjects(manifest, levels)
    if len(too_few) > 1:
        log.warning(
            "The subfolders %s are too few to split by, so their images count as independent. If each is one subject "
            "or one recording, scores will be too good.",
            ", ".join(too_few),
        )
    return no_texts(len(manifest.files))


def _level_of_subjects(manifest: Manifest, levels: list[np.ndarray]) -> np.ndarray:
    """In `benign/40X/patient7`, the first level recurs in each class, and the patients recur in each of its folders."""
    first, *deeper = levels
    if _are_people(first) or not _cut_across(manifest.labels, first):
        return first
    crossing = [keys for keys in deeper if _cut_across(first, keys)]
    for keys in crossing:
        if _are_people(keys) or not _cut_across(manifest.labels, keys):
            return keys
    if crossing:  # Both recur everywhere, as they do when subjects are numbered anew in each class.
        readings = []
        for keys in (first, crossing[0]):
            row = int((keys != "").argmax())
            flag = as_flag(folder_of(manifest.files.name(row)), keys[row])
            readings.append(f"{some_of(set(keys) - {''})} (--group-column {flag})")
        text = (
            f"In {manifest.files.description}, the folders of subjects could be {' or '.join(readings)}. Pass one of "
            f"these, or if no images belong together, --group-column {NONE}."
        )
        manifest.questions.append(Question("group", text))
    return first


def _are_people(keys: np.ndarray) -> bool:
    return all(map(_PERSON.search, set(keys) - {""}))


def _paths_below_classes(manifest: Manifest, rows: np.ndarray, tops_may_be_subjects: bool) -> dict[_Parts, list[int]]:
    """Return the rows by their folder's path, without their class's folder and whatever all paths share."""
    labels = manifest.labels[rows]
    # Where masks are scored, the top folders may well be patients. They are not if they recur in several splits.
    if tops_may_be_subjects and len(set(zip(labels, manifest.splits[rows], strict=True))) == len(set(labels)):
        labels = no_texts(len(rows))
    has_labels = any(labels)

    # The rows by their source, and then by their label and folder.
    sources: dict[int, dict[tuple[str, str], list[int]]] = defaultdict(lambda: defaultdict(list))
    for row, source, label in zip(rows.tolist(), manifest.sources[rows].tolist(), labels, strict=True):
        if label or not has_labels:
            sources[source][label, folder_of(manifest.files.name(row))].append(row)

    rows_by_path: dict[_Parts, list[int]] = defaultdict(list)
    for rows_by_place in sources.values():
        plain = without_splits({folder for _, folder in rows_by_place})
        own_labels = [label for label, _ in rows_by_place]
        paths = _without_shared_start([_telling_parts(plain[folder]) for _, folder in rows_by_place])
        if len({(label, parts[:1]) for label, parts in zip(own_labels, paths, strict=True)}) == len(set(own_labels)):
            paths = _without_shared_start([tuple(part for part in parts if part != parts[0]) for parts in paths])
        for parts, own_rows in zip(paths, rows_by_place.values(), strict=True):
            rows_by_path[parts] += own_rows
    return rows_by_path


def _without_shared_start(paths: list[_Parts]) -> list[_Parts]:
    shared = len(os.path.commonprefix(paths))  # noqa: RUF071 (These are tuples.)
    return [parts[shared:] for parts in paths]


def _telling_parts(parts: _Parts) -> _Parts:
    """Return a path's parts, without those that only say how it is packed."""
    return tuple(
        part for part in parts if part.lower() not in IMAGE_FOLDERS and extension(part) not in ARCHIVE_EXTENSIONS
    )
