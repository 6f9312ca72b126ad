"""An evaluation's output folder. The usual names hold the latest results, and nothing earlier is overwritten."""

import json
import logging
from pathlib import Path
from typing import Any

from dinov2_win.system import files

log = logging.getLogger(__name__)

LATEST = "results.json"


def protocol_file(protocol: str) -> str:
    """The copy of the results that outlasts other protocols in the same folder."""
    return f"results_eval_{protocol}.json"


def write_results(folder: Path, protocol: str, results: dict[str, Any]) -> None:
    content = (json.dumps(results, indent=2) + "\n").encode()
    latest, copy = folder / LATEST, folder / protocol_file(protocol)
    copies = {path.read_bytes() for path in folder.glob(protocol_file("*"))}
    at_risk = []
    if copy.exists() and copy.read_bytes() != content:
        at_risk.append(copy)
    if latest.exists() and latest.read_bytes() not in {content, *copies}:
        at_risk.append(latest)
    keep_earlier(folder, at_risk)
    for path in (copy, latest):
        files.write_atomically(path, content)


def keep_earlier(folder: Path, paths: list[Path]) -> None:
    """Move those of `paths` that exist out of the way."""
    if present := [path for path in paths if path.exists()]:
        target = files.set_aside(folder, present)
        log.info("The earlier %s is now in %s.", " and ".join(path.name for path in present), target)
