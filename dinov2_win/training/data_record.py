"""What a run remembers of its images, so that a resume can say how they have changed."""

import dataclasses
import json
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.data.datasets.fingerprint import Fingerprint
from dinov2_win.system import files


def record(dataset: Dataset) -> dict[str, Any]:
    """Return the entries that a checkpoint keeps about `dataset`."""
    return {"data": dataset.fingerprint.listing, "fingerprint": dataclasses.asdict(dataset.fingerprint)}


def write_names(path: Path, dataset: Dataset) -> None:
    """Keep the image names in a file of their own, since there may be too many for every checkpoint to repeat."""
    with files.best_effort("keep the names of the images"):
        content = json.dumps({"listing": dataset.fingerprint.listing, "names": list(dataset.names())})
        files.write_atomically(path, zlib.compress(content.encode(), level=1))


def describe_changes(saved: dict[str, Any], names_path: Path, dataset: Dataset) -> list[str]:
    """Say how `dataset` differs from the one of which `saved` is the `record`."""
    now = dataset.fingerprint
    same_listing = saved["data"] == now.listing
    changes = [] if same_listing else _added_and_removed(_read_names(names_path, saved["data"]), dataset)

    if "fingerprint" in saved:  # the first release stored only the listing
        earlier = Fingerprint(**saved["fingerprint"])
        if same_listing and earlier.labels != now.labels:
            changes.append("the images have other labels")
        altered = now.altered_since(earlier)
        if altered:
            changes.append(f"of {len(now.contents)} images sampled, {_count(altered, 'altered')}")

    if not same_listing and not changes:
        earlier_count = saved["data"].partition(" ")[0]
        changes.append(f"there were {earlier_count} images and there are {len(dataset)}, with other names or sizes")
    return changes


def _added_and_removed(earlier: set[str] | None, dataset: Dataset) -> list[str]:
    if earlier is None:
        return []
    names = set(dataset.names())
    differences = {"added": names - earlier, "removed": earlier - names}
    return [_count(found, verb) for verb, found in differences.items() if found]


def _count(names: Collection[str], verb: str) -> str:
    examples = ", ".join(sorted(names)[:3]) + (", ..." if len(names) > 3 else "")
    return f"{len(names)} {verb} ({examples})"


def _read_names(path: Path, listing: str) -> set[str] | None:
    try:
        content = json.loads(zlib.decompress(path.read_bytes()))
    except (OSError, zlib.error):
        return None
    return set(content["names"]) if content["listing"] == listing else None
