"""The one function that decides what a command's files are."""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Iterator

import numpy as np

from dinov2_win.config.schema import Data
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.specs import locate, sources_of
from dinov2_win.data.listing import online_only, reasons
from dinov2_win.data.listing.file_types import DICOM_EXTENSIONS, extension
from dinov2_win.data.manifest import scan
from dinov2_win.data.manifest.filters import matching, passes_filters
from dinov2_win.data.manifest.given_masks import may_have_masks, require_masks, with_masks, with_shapes
from dinov2_win.data.manifest.groups import PATIENTS
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.levels import read_levels, without_levels
from dinov2_win.data.manifest.manifest import FOLDERS, NO_MASK, NONE, Manifest, Role, no_texts
from dinov2_win.data.manifest.origin import THE_FOLDERS
from dinov2_win.data.manifest.request import DataRequest, Purpose
from dinov2_win.data.manifest.sources import list_source
from dinov2_win.data.manifest.splitting import Splitter
from dinov2_win.data.manifest.targets import (
    ANOMALY,
    MULTILABEL,
    SEGMENT,
    TwoTasks,
    check_labels,
    good_class,
    settle_task,
    take_training_images_for_good,
    warn_of_unscored,
)
from dinov2_win.errors import UserError
from dinov2_win.system import logs
from dinov2_win.system.progress import Ticker

log = logging.getLogger(__name__)

_STACK_EXTENSIONS = {"tif", "tiff", "btf", "tf8"}


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Millions of small objects without any cycle would make it run again and again, for a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_collector_paused()
def read_manifest(request: DataRequest) -> Manifest:
    """Account for every file of the request's sources. Stop where the command needs what could be read in two ways."""
    has_task = request.purpose not in (Purpose.EVERY_IMAGE, Purpose.RUN)
    request, data = _settle_task(request) if has_task and request.settings.task == "auto" else (request, None)
    settings = request.settings
    is_run = request.purpose is Purpose.RUN
    data_needs_masks = request.by_masks and not (is_run and request.val_data)
    parts = [data or _read_dataset(request.data, request, settings, request.masks, data_needs_masks)]
    if request.val_data:
        val_settings = dataclasses.replace(settings, include=[]) if is_run else settings
        val = _read_dataset(request.val_data, request, val_settings, request.val_masks, request.by_masks)
        parts.append(val.given_as(Role.VAL))
    further = {Role.SELECTION: request.selection_data, **dict(enumerate(request.test_data, start=Role.TEST))}
    for role, text in further.items():
        if text:
            parts.append(_read_dataset(text, request, settings, "", request.by_masks).given_as(role))
    manifest = Manifest.join(parts)

    choice = request.recall(manifest) if request.recall else None
    if not choice:  # A resumed run has settled all this.
        _require_answers(manifest, request)
    if has_task and settings.task:
        manifest.task = settings.task
        manifest.good_label = good_class(manifest, settings) if manifest.task == ANOMALY else ""
        take_training_images_for_good(manifest)
        check_labels(manifest)
    _count_frames(manifest, request)
    if request.purpose is not Purpose.EVERY_IMAGE:
        Splitter(manifest, request, choice).split()
    if request.purpose is Purpose.SCORE and not request.by_masks:
        warn_of_unscored(manifest)
    return manifest


def read_for_any_task(request: DataRequest) -> Manifest:
    """Settle the task if that can be done. Data that `fit` would ask about or refuse may serve other commands."""
    if request.settings.task not in ("", "auto"):
        return read_manifest(request.for_task(request.settings.task))
    try:
        return read_manifest(request.for_task("auto"))
    except UserError as error:
        try:
            manifest = read_manifest(request.for_task(""))
        except UserError:
            raise error from None  # It names every way out.
        manifest.task_doubt = error.with_traceback(None)  # which would hold the first reading in memory
        log.info("For `fit`: %s", error)
        return manifest


def read_for_scoring(request: DataRequest) -> Manifest:
    """Do the same for a command that gives scores if the labels allow any. It may not guess between two tasks."""
    with logs.silenced():
        manifest = read_for_any_task(dataclasses.replace(request, purpose=Purpose.DESCRIPTION))
    if isinstance(manifest.task_doubt, TwoTasks):
        raise manifest.task_doubt
    return manifest


def _settle_task(request: DataRequest) -> tuple[DataRequest, Manifest | None]:
    """Return the request for the task that the labels or the masks settle, and its `data` if that has been read."""
    settings = request.settings
    if request.masks:
        return request.for_task(SEGMENT), None
    manifest = _read_dataset(request.data, request, settings, "", needs_masks=False)
    has_masks = bool((manifest.masks != NO_MASK).any())
    if not has_masks and not any(manifest.labels) and may_have_masks(manifest, request.data):
        manifest = with_masks(manifest, request.data, "", settings)
        has_masks = True
    manifest.require("mask")
    if settings.label_column not in ("", NONE):  # The user has said what is to be learned.
        manifest.masks[:] = NO_MASK
    if (manifest.masks == NO_MASK).all():
        manifest.require("label")

    task = settle_task(manifest)
    if not task and request.purpose is Purpose.SCORE:
        check_labels(manifest)  # which says that there are none
    request = request.for_task(task)
    if has_masks or task == MULTILABEL:  # These are read in another way once they are known to matter, or not to.
        with logs.silenced():
            manifest = _read_dataset(request.data, request, request.settings, "", request.by_masks)
    return request, manifest


def open_dataset(text: str, settings: Data | None = None, channels: int = 3) -> Dataset:
    """Return all the images that `text` names, in all splits, for a model with this many `channels`."""
    settings = settings or Data()
    manifest = read_manifest(DataRequest(text, settings, channels=channels))
    return manifest.images(np.flatnonzero(manifest.is_used), settings, channels)


def _read_dataset(text: str, request: DataRequest, settings: Data, masks_text: str, needs_masks: bool) -> Manifest:
    """Return the manifest of what one flag names. Of several sources, each is named as if it were a folder."""
    if needs_masks:
        settings = dataclasses.replace(settings, skip_masks=True, task=SEGMENT)
    parts: dict[str, Manifest] = {}
    has_online_only_files = False
    for source in dict.fromkeys(sources_of(text)):
        (path,) = locate(source)
        name = path.name if path.name not in parts else f"{path.name} ({len(parts) + 1})"
        parts[name], is_partly_online = list_source(source, without_levels(settings), request.output)
        has_online_only_files |= is_partly_online
    prefixes = [
        "" if request.plain_names and part.files.name(0) == name else f"{name}/" for name, part in parts.items()
    ]
    manifest = Manifest.join(list(parts.values()), prefixes)
    if len(parts) > 1:
        _leave_out_repeats(manifest)

    if settings.include or settings.exclude:
        rows = np.flatnonzero(manifest.is_used)
        used = manifest.files.take(rows)
        filters = {"data.include": settings.include, "data.exclude": settings.exclude}
        for key, patterns in filters.items():
            if request.given is not None and key not in request.given:  # It was inherited, perhaps from other data.
                with logs.silenced():
                    filters[key] = [pattern for pattern in patterns if matching(used, [pattern]).any()]
        passes = passes_filters(used, *filters.values())
        manifest.leave_out(rows[~passes], reasons.FILTERED)
    read_levels(manifest, settings)
    if has_online_only_files:  # Only those that the filters have kept matter.
        online_only.report(_online_only_paths(manifest), manifest.files.description)
    if settings.task in ("auto", SEGMENT):
        manifest = with_shapes(manifest, text, masks_text)
    if needs_masks or masks_text:
        manifest = with_masks(manifest, text, masks_text, settings)
        require_masks(manifest, masks_text)
    return manifest


def _leave_out_repeats(manifest: Manifest) -> None:
    """One source may lie inside another."""
    first_rows: dict[str, int] = {}
    for row in np.flatnonzero(manifest.is_used).tolist():
        if first_rows.setdefault(manifest.files.location(row), row) != row:
            manifest.left_out[row] = reasons.LISTED_TWICE


def _online_only_paths(manifest: Manifest) -> list[str]:
    rows = np.flatnonzero(manifest.is_used).tolist()
    ticker = Ticker(f"Looking for online-only files in {manifest.files.description}", "files", len(rows))
    paths = []
    for row in rows:
        ticker.advance()
        path = manifest.files.ref(row).path
        if online_only.is_online_only(path):
            paths.append(path)
    return paths


def _require_answers(manifest: Manifest, request: DataRequest) -> None:
    if not (manifest.left_out == reasons.FILTERED).any():  # Filters are the user's answer.
        manifest.require("file")
    if request.purpose is Purpose.EVERY_IMAGE:
        return
    manifest.require("split")
    _require_named_columns(manifest, request)
    if request.purpose is Purpose.DESCRIPTION:
        manifest.require("mask")
    if request.by_masks:
        return
    if request.purpose is not Purpose.RUN:
        manifest.require("label")
    elif request.val_data:
        manifest.require("label", Role.VAL)
    elif request.holds_out or (manifest.splits > Split.TRAIN).any():
        manifest.require("label")


def _require_named_columns(manifest: Manifest, request: DataRequest) -> None:
    settings = request.settings
    named = {"label": settings.label_column, "group": settings.group_column}
    is_read = {
        "label": any(origin != THE_FOLDERS for origin in manifest.origins.get("label", [])),
        "group": bool(manifest.group_keys),
    }
    for column, name in named.items():
        is_inherited = request.given is not None and f"data.{column}_column" not in request.given
        if name not in ("", NONE, FOLDERS) and not is_inherited and not is_read[column]:
            manifest.require(column)
            raise UserError(f"--{column}-column is {name}, but no table in {manifest.files.description} was read.")


def _count_frames(manifest: Manifest, request: DataRequest) -> None:
    """Read the headers of DICOM files and of TIFF files, which may be stacks."""
    extensions = {"", *DICOM_EXTENSIONS, *(_STACK_EXTENSIONS if request.settings.stack_slices else ())}
    may_have_frames = np.fromiter((extension(name) in extensions for name in manifest.files.names()), bool)
    rows = np.flatnonzero(may_have_frames & manifest.is_used)
    found = scan.frames(manifest.files, rows, request.channels)
    manifest.frames[rows] = [own.frames for own in found]
    manifest.leave_out(manifest.frames == 0, reasons.NO_PIXELS)
    if not manifest.is_used.any():
        raise UserError(f"{manifest.files.description} has only DICOM files without an image.")

    # Anonymized files may all have the same patient. Their studies or series may still tell them apart.
    for subjects in zip(*((own.patient, own.study, own.series) for own in found), strict=True):
        if len(set(subjects) - {""}) > 1:
            manifest.group_keys[PATIENTS] = no_texts(len(manifest.files))
            manifest.group_keys[PATIENTS][rows] = subjects
            break
