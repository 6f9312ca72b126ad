"""What a model's run has left for later commands: the files that it trained on, and the settings that it passes on."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dinov2_win.config import Config, with_values
from dinov2_win.data.manifest.memory import RunMemory, keys_of
from dinov2_win.data.manifest.reading import read_manifest
from dinov2_win.data.manifest.request import DataRequest
from dinov2_win.errors import UserError
from dinov2_win.storage import checkpoints, migrations
from dinov2_win.storage.backbone import INHERITED, ORIGIN, RUN_ID, BackboneWeights
from dinov2_win.storage.evaluation_folder import FINE_TUNING
from dinov2_win.storage.locate import is_released, locate_weights
from dinov2_win.storage.reading import read_weights
from dinov2_win.system import logs

log = logging.getLogger(__name__)

_LONGEST_LINEAGE = 10  # runs, each from the one before
_DEEPEST_WEIGHTS = 3  # folders below their run's, as in `eval/training_7/teacher_checkpoint.pth`


class _Run(NamedTuple):
    folder: Path
    state: dict[str, Any]  # of its newest checkpoint, if it still has one


def passed_on(name: str, backbone: BackboneWeights) -> dict[str, Any]:
    """Return the settings that the weights `name` pass on. If they do not say, their run's checkpoint may."""
    if INHERITED in backbone.notes:
        return backbone.notes[INHERITED]
    run = _find_run(name, backbone)
    return run.state["backbone"].get("notes", {}).get(INHERITED, {}) if run and run.state else {}


def seen_by(models: Mapping[str, BackboneWeights], warns: bool = True) -> np.ndarray:
    """Return the keys of all files that any of these models, by their names, is known to have trained on."""
    parts = [np.zeros(0, np.uint64)]
    for name, backbone in models.items():
        run = _find_run(name, backbone)
        seen = _recall(run, backbone) if run else None
        if seen is not None:
            parts.append(seen)
        elif warns and (run or RUN_ID in backbone.notes):
            log.warning(
                "Which images %s has trained on is not known, since its run's folder or those images are not at hand. "
                "If any are scored here, that flatters the score.",
                name,
            )
    return np.unique(np.concatenate(parts))


def origin_of(name: str, backbone: BackboneWeights) -> str | None:
    """Return the released model that the weights `name` were adapted from, or its file, if that is known."""
    origin = backbone.notes.get(ORIGIN)
    for _ in range(_LONGEST_LINEAGE):
        run = None if origin else _find_run(name, backbone)
        if not run or not run.state:
            break
        name = run.state["settings"]["settled"]["student.pretrained_weights"]
        if not name or is_released(name):
            return name or None
        try:
            backbone = read_weights(name)
        except UserError:
            log.info("%s, from which the run started, cannot be read, so it is no baseline.", name)
            break
        is_ours = backbone.notes.get(RUN_ID) or _find_run(name, backbone)
        origin = backbone.notes.get(ORIGIN) if is_ours else name
    return origin


def _find_run(name: str, backbone: BackboneWeights) -> _Run | None:
    run_id = backbone.notes.get(RUN_ID)
    path = locate_weights(name)
    for folder in [*path.parents[:_DEEPEST_WEIGHTS], *([path.with_name(FINE_TUNING)] if run_id else [])]:
        state = checkpoints.newest_state(folder / "checkpoints")
        if state and "settings" in state and run_id in (None, state["settings"].get("run_id")):
            return _Run(folder, state)
        if run_id and RunMemory.read(folder, run_id):
            return _Run(folder, {})
    return None


def _recall(run: _Run, backbone: BackboneWeights) -> np.ndarray | None:
    """Without a memory, the run's data is listed again, if it is still where it was."""
    if memory := RunMemory.read(run.folder, backbone.notes.get(RUN_ID)):
        return memory.seen
    record = run.state["settings"]
    config = with_values(Config(), record["settled"])
    try:
        with logs.silenced():
            manifest = read_manifest(DataRequest(config.train.dataset_path, config.data))
    except UserError:
        return None
    choice = migrations.recall_choice(record, run.folder, manifest)
    if choice is None:
        return None
    trained = set(choice.trained)
    return keys_of(manifest.files, np.flatnonzero([name in trained for name in manifest.files.names()]))
