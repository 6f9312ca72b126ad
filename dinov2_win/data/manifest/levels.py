"""Labels and groups from one level of the folders, for layouts such as `patient7/tumor/1.png`."""

import dataclasses
import re
from collections import defaultdict

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.listing.file_types import folder_of
from dinov2_win.data.manifest.layout import IMAGE_FOLDERS, split_named
from dinov2_win.data.manifest.manifest import FOLDERS, NONE, Manifest, Question
from dinov2_win.data.manifest.origin import THE_FOLDERS, Origin
from dinov2_win.errors import UserError
from dinov2_win.system.text import first_few

PEOPLE = "patient|subject|subj|person|participant|individual"

_LEVEL = re.compile(rf"{FOLDERS}:([1-9]\d*)")
_NUMBERED_SUBJECT = re.compile(rf"(?:{PEOPLE}|case|slide|fold|batch|[ps])[\W_]*\d+|\d{{3,}}", re.IGNORECASE)
_EXAMPLES = 4


def without_levels(settings: Data) -> Data:
    """Return the settings by which tables are read. What a level of the folders gives, they are not asked for."""
    return dataclasses.replace(
        settings,
        label_column=FOLDERS if _LEVEL.fullmatch(settings.label_column) else settings.label_column,
        group_column=NONE if _LEVEL.fullmatch(settings.group_column) else settings.group_column,
    )


def read_levels(manifest: Manifest, settings: Data) -> None:
    """Take labels and groups from the levels that the user has named, or ask if the first may not be the classes."""
    if level := _LEVEL.fullmatch(settings.label_column):
        manifest.labels[:] = _names_at(manifest, int(level[1]))
        manifest.origins["label"] = [Origin(f"level {level[1]} of the folders")]
    elif not settings.label_column and manifest.origins.get("label") == [THE_FOLDERS]:
        _ask_about_subjects_above_classes(manifest)
    if level := _LEVEL.fullmatch(settings.group_column):
        manifest.group_keys[f"level {level[1]} of the folders"] = _names_at(manifest, int(level[1]))


def as_flag(folder: str, name: str) -> str:
    """Return what a user passes for the level at which the path of `folder` has `name`."""
    parts = folder.split("/")
    position = parts.index(name) if name in parts else next(at for at, part in enumerate(parts) if name in part)
    return f"{FOLDERS}:{position + 1}"


def some_of(names: set[str]) -> str:
    """Return the first few of some folders' names."""
    return first_few(sorted(names), _EXAMPLES)


def _names_at(manifest: Manifest, level: int) -> np.ndarray:
    paths = (folder_of(name).split("/") for name in manifest.files.names())
    names = np.array([parts[level - 1] if level <= len(parts) else "" for parts in paths], object)
    if not any(names[manifest.is_used]):
        example = manifest.files.name(int(manifest.is_used.argmax()))
        raise UserError(f"{manifest.files.description} has no level {level} of folders, in names such as {example}.")
    return names


def _ask_about_subjects_above_classes(manifest: Manifest) -> None:
    """Numbered folders that hold the same few subfolders are more likely patients, or folds, than classes."""
    labels = set(manifest.labels[manifest.is_used]) - {""}
    if not labels or not all(map(_NUMBERED_SUBJECT.fullmatch, labels)):
        return
    rows = np.flatnonzero(manifest.is_used).tolist()
    holders = defaultdict(set)  # of each subfolder
    flag = ""
    for label, folder in sorted({(manifest.labels[row], folder_of(manifest.files.name(row))) for row in rows}):
        parts = folder.split("/")
        below = parts[parts.index(label) + 1 :] if label in parts else []
        if name := next((part for part in below if not split_named(part) and part.lower() not in IMAGE_FOLDERS), ""):
            holders[name].add(label)
            flag = flag or as_flag(folder, name)
    if len(holders) > 1 and all(len(own) > 1 for own in holders.values()):
        text = (
            f"The classes of {manifest.files.description} could be its first folders ({some_of(labels)}), or those in "
            f"them ({some_of(set(holders))}). Pass --label-column {FOLDERS} for the first, or --label-column {flag}."
        )
        manifest.questions.append(Question("label", text))
