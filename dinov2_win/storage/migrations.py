"""Upgrading what earlier releases stored, as it is loaded. No other module knows how their formats differed.

In version 2:
- a checkpoint has every setting as it was resolved, its scores have groups, and its run has a `RunMemory`;
- it has no URL's query;
- weights say how deep images were stretched, and which settings they pass on;
- a linear probe has a second grid of classifiers, by which the best is chosen;
- a model for `predict` names its task.

Version 1 was written by two releases. The second added entries to it, such as `understands_layouts`.
"""

import base64
import io
import json
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from dinov2_win.config import build_config, defaults, find_config, flatten, read_settings
from dinov2_win.config.inheritance import inherited_settings
from dinov2_win.config.schema import WEIGHTS_KEYS
from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.fingerprint import summarize_listing
from dinov2_win.data.listing.file_types import extension
from dinov2_win.data.manifest.layout import Split
from dinov2_win.data.manifest.manifest import Manifest, Role
from dinov2_win.data.manifest.memory import Choice
from dinov2_win.data.manifest.targets import CLASSIFY, SEGMENT
from dinov2_win.errors import check_format_version
from dinov2_win.storage.downloads import concealed
from dinov2_win.system.text import OEM_CODE_PAGE

CHECKPOINT_VERSION = 2
WEIGHTS_VERSION = 2
PROBE_VERSION = 2
MODEL_VERSION = 2

Stored = dict[str, Any]

# What the runs of version 1 did, where a new setting's default does otherwise.
_EARLIER_BEHAVIOR = {"data.stretch_each_image": True, "data.stack_slices": False, "data.reduce_to": 0}
_IMAGE_NAMES_FILE = ".image_names"
_PIECE = re.compile(r"#(frame=\d+)?,?(x=\d+,y=\d+)?$")

_FIRST_PRESETS = ("demo", "finetune", "vits14", "vitb14", "vitl14", "vitg14", "vitl16_short")
_FIRST_EXTENSIONS = {"jpg", "jpeg", "jpe", "jfif", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm"}


def upgrade_checkpoint(source: Path, version: int, state: Stored) -> Stored:
    """Return the JSON part of a checkpoint in today's format."""
    check_format_version(source, version, CHECKPOINT_VERSION)
    if "settings" not in state:
        return state
    if version == CHECKPOINT_VERSION:  # A setting that is newer than the checkpoint has its default.
        views = {view: defaults() | state["settings"][view] for view in ("asked", "settled")}
        return state | {"settings": state["settings"] | views}
    record = _upgrade_record(state["settings"])
    backbone = upgrade_weights(source, state["backbone"])
    backbone["notes"] = backbone.get("notes", {}) | {"settings": inherited_settings(record["settled"])}
    histories = {key: _upgrade_history(fields) for key, fields in state["histories"].items()}
    return state | {"settings": record, "backbone": backbone, "histories": histories, "result": "teacher"}


def upgrade_weights(source: Path, metadata: Stored) -> Stored:
    """Return the description that is stored with weights in today's format."""
    check_format_version(source, metadata["version"], WEIGHTS_VERSION)
    if metadata["version"] == WEIGHTS_VERSION:
        return metadata
    preprocessing = metadata["preprocessing"] | {"stretch_each_image": True}
    return metadata | {"version": WEIGHTS_VERSION, "preprocessing": preprocessing}


def upgrade_probe(source: Path, state: Stored) -> Stored:
    """Return the state of a linear probe in today's format. What its identity lacks counts as equal."""
    check_format_version(source, state["version"], PROBE_VERSION)
    return state if state["version"] == PROBE_VERSION else state | {"has_rehearsal": False}


def upgrade_model(source: Path, metadata: Stored) -> Stored:
    """Return the description of a model for `predict` in today's format."""
    check_format_version(source, metadata["version"], MODEL_VERSION)
    if metadata["version"] == MODEL_VERSION:
        return metadata
    return metadata | {"task": SEGMENT if metadata["legend"] else CLASSIFY}


def upgrade_metrics_row(row: Stored) -> Stored:
    """Say after how many steps a row's scores were taken. The first release took those of the first row before it."""
    is_at_start = row["iteration"] == 0 and "effective_rank" in row
    return {"scored_step": 0} | row if is_at_start else row


def recall_choice(record: Stored, folder: Path, manifest: Manifest, takes_new_files: bool = False) -> Choice | None:
    """Return which of the listed files a run of version 1 has trained on, or None if that cannot be told.

    If it can, the `record` forgets the listing and the labels, which were summed up in other ways.
    """
    earlier = record.pop("version_1", None)
    if not earlier:
        return None
    rows = np.flatnonzero(manifest.roles == Role.DATA)
    names = list(map(manifest.files.name, rows.tolist()))
    if earlier["is_first_release"]:
        trained = _files_of_first_release(manifest.files.take(rows), record["fingerprint"]["listing"])
    else:
        trained = _read_image_names(folder, record["fingerprint"]["listing"], names)
    if trained is None:
        return None

    record["fingerprint"] |= {"listing": "", "labels": ""}
    is_trained = set(trained)
    rest = [(name, row) for name, row in zip(names, rows.tolist(), strict=True) if name not in is_trained]
    by_masks = bool(record["settled"]["evaluation.masks_path"])
    has_target = manifest.is_used & (manifest.masks >= 0 if by_masks else manifest.labels != "")
    made_its_split = record["holds_out"] and not (has_target & (manifest.splits > Split.TRAIN)).any()
    held_out = [name for name, row in rest if made_its_split and has_target[row]]
    passed_over = [] if takes_new_files else [name for name, row in rest if not (made_its_split and has_target[row])]
    return Choice(trained, held_out, passed_over)


def rename_histories(histories: Stored, key: str, val: Dataset | None, view: tuple[Any, ...], is_alike: bool) -> Stored:
    """Give the first release's scores today's `key`, if they were taken on `val`, and with voters that are alike."""
    first_key = repr((val.fingerprint.listing if val else None, *view))
    return {key if is_alike and stored == first_key else stored: fields for stored, fields in histories.items()}


def _upgrade_record(record: Stored) -> Stored:
    is_first_release = "understands_layouts" not in record
    asked = defaults() | record["asked"]
    settled = defaults() | record["settled"] | _EARLIER_BEHAVIOR
    for view in (asked, settled):
        view |= {key: concealed(view[key]) for key in WEIGHTS_KEYS}
    if settled["train.precision"] == "auto":  # That was bf16 on the cards that have it, and is kept only on those.
        settled["train.precision"] = "bf16"
    # A run with masks held images out if it was scored on its own data, but did not record that.
    is_one_dataset = settled["train.dataset_path"] == settled["evaluation.dataset_path"]
    holds_out = record.get("holds_out", False) or (is_one_dataset and bool(settled["evaluation.masks_path"]))
    obsolete = ("data", "understands_layouts", "overlap", "frozen_teacher")
    return {key: value for key, value in record.items() if key not in obsolete} | {
        "method": record.get("frozen_teacher", {}),
        "asked": asked,
        "settled": settled,
        "preset": record["preset"] if "preset" in record else _nearest_preset(asked),
        "typed": record.get("typed", []),
        "holds_out": holds_out,
        "inherited_filters": {},
        "device_type": "cuda" if record["settled"]["train.precision"] == "auto" else None,
        "fingerprint": record.get("fingerprint", {"listing": record["data"], "labels": "", "contents": {}}),
        "version_1": {"is_first_release": is_first_release},
    }


def _nearest_preset(asked: Stored) -> str:
    """The first release did not record its preset."""

    def differences(preset: str) -> int:
        values = flatten(build_config(read_settings(find_config(preset))))
        return sum(asked[key] != value for key, value in values.items())

    return min(_FIRST_PRESETS, key=differences)


def _upgrade_history(fields: Stored) -> Stored:
    def with_groups(packed: str) -> str:
        with np.load(io.BytesIO(base64.b64decode(packed))) as arrays:
            content = io.BytesIO()
            np.savez_compressed(content, **arrays, groups=arrays["indices"])
        return base64.b64encode(content.getvalue()).decode()

    outcomes = {
        moment: {name: with_groups(packed) for name, packed in fields.get(moment, {}).items()}
        for moment in ("first_outcomes", "latest_outcomes")
    }
    upgraded: Stored = fields | outcomes | {"references": {}}
    upgraded["best_score"] = upgraded.pop("best_top1")
    score, description = upgraded.pop("frozen_teacher_top1", None), upgraded.pop("frozen_teacher_description", "")
    if score is not None:
        upgraded["references"]["teacher_knn_top1"] = ("frozen teacher", score, description)
    return upgraded


def _read_image_names(folder: Path, listing: str, current_names: list[str]) -> list[str] | None:
    """Return the files whose images the second release has named. It misread the names in some zip files."""
    try:
        content = json.loads(zlib.decompress((folder / _IMAGE_NAMES_FILE).read_bytes()))
    except (OSError, ValueError, zlib.error):
        return None
    if content["listing"] != listing:
        return None
    corrected = {}
    for name in current_names:
        if not name.isascii() and (match := re.fullmatch(r"(?is)(.*?\.zip/)(.*)", name)):
            for encoding in ("utf-8", OEM_CODE_PAGE):
                corrected[match[1] + match[2].encode(encoding, "replace").decode("cp437")] = name
    return list(dict.fromkeys(corrected.get(file, file) for file in (_PIECE.sub("", own) for own in content["names"])))


def _files_of_first_release(files: Dataset, listing: str) -> list[str] | None:
    """It took the loose images with a usual extension, or else those in tar files. The listing tells which.

    Of several sources it took only the last, whose files now have its name before theirs.
    """
    names = {row: name for row, name in enumerate(files.names()) if extension(name) in _FIRST_EXTENSIONS}
    last_source = files.name(len(files) - 1).partition("/")[0] + "/"
    for prefix in ("", last_source):
        own = {row: name.removeprefix(prefix) for row, name in names.items() if name.startswith(prefix)}
        loose = {row: name for row, name in own.items() if files.ref(row).size is None}
        in_tars = {row: name.partition(".tar/")[2] for row, name in own.items() if row not in loose}
        for candidate in filter(None, (loose, in_tars)):
            chosen = files.take(np.array(list(candidate), int))
            identity = "".join(candidate.values()).encode(errors="surrogatepass")
            if summarize_listing(identity, len(chosen), chosen.ref) == listing:
                return list(chosen.names())
    return None
