"""What a run keeps of its data: in its checkpoints, to notice changes, and in its folder, for people and for scores."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from dinov2_win.data.datasets.fingerprint import Fingerprint
from dinov2_win.data.datasets.specs import is_bundled, locate
from dinov2_win.data.manifest import csv_file
from dinov2_win.data.manifest.memory import Choice, RunMemory, keys_of
from dinov2_win.system import files, outputs
from dinov2_win.training.run_data import RunData
from dinov2_win.training.run_folder import MANIFESTS


def record(data: RunData) -> dict[str, Any]:
    """Return the entry that a checkpoint keeps about the training images."""
    return {"fingerprint": dataclasses.asdict(data.train.fingerprint)}


def write_memory(folder: Path, run_id: str, data: RunData, seen_before: np.ndarray) -> None:
    """Remember the run's choice of files, and all files that its weights will have seen."""
    with files.best_effort("keep the names of the images"):
        seen = np.union1d(seen_before, keys_of(data.manifest.files, data.trained_rows))
        RunMemory(run_id, Choice.of(data.manifest, data.trained_rows), seen).write(folder)


def write_manifest(folder: Path, data: RunData, *sources: str) -> None:
    """Write manifest.csv, or another file beside it if that one is the user's, or is among the run's `sources`."""
    if any(map(is_bundled, filter(None, sources))):
        return
    given = {path for text in filter(None, sources) for path in locate(text)}
    with files.best_effort("write the manifest"):
        for path in (folder / name for name in MANIFESTS):
            if path not in given and outputs.may_replace(path, csv_file.MANIFEST.recognizes):
                csv_file.write_manifest(data.manifest, path)
                return


def describe_changes(saved: dict[str, Any], choice: Choice | None, data: RunData) -> list[str]:
    """Say how the training images differ from those of a run's `record` and `choice`. What is empty is not known."""
    earlier = Fingerprint(**saved["fingerprint"])
    now = data.train.fingerprint
    has_same_listing = earlier.listing == now.listing
    changes = _added_and_removed(choice, data) if choice and not has_same_listing else []
    if has_same_listing and earlier.labels not in ("", now.labels):
        changes.append("the images have other labels")
    if altered := now.altered_since(earlier):
        changes.append(f"of {len(now.contents)} images sampled, {_count(altered, 'altered')}")
    if earlier.listing and not has_same_listing and not changes:
        earlier_count = earlier.listing.partition(" ")[0]
        changes.append(f"there were {earlier_count} images and there are {len(data.train)}, with other names or sizes")
    return changes


def _added_and_removed(choice: Choice, data: RunData) -> list[str]:
    earlier = set(choice.trained)
    names = set(map(data.manifest.files.name, data.trained_rows.tolist()))
    differences = {"added": names - earlier, "removed": earlier - names}
    return [_count(found, verb) for verb, found in differences.items() if found]


def _count(names: Collection[str], verb: str) -> str:
    examples = ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")
    return f"{len(names)} {verb} ({examples})"
