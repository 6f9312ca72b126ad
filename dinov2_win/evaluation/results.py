"""An evaluation's output folder. The usual names hold the latest results, and nothing earlier is overwritten."""

import json
import logging
from pathlib import Path
from typing import Any

from dinov2_win.system import files

log = logging.getLogger(__name__)

VERSION = 1
LATEST_FILE = "results.json"


def write_results(folder: Path, protocol: str, results: dict[str, Any]) -> None:
    """Write `results` as the folder's latest, and as a copy that outlasts other protocols in the same folder."""
    content = (json.dumps(results, indent=2) + "\n").encode()
    latest = folder / LATEST_FILE
    protocol_copy = folder / _protocol_file(protocol)

    # A file is set aside only if its content would otherwise be lost.
    existing_copies = {path.read_bytes() for path in folder.glob(_protocol_file("*"))}
    at_risk = []
    if protocol_copy.exists() and protocol_copy.read_bytes() != content:
        at_risk.append(protocol_copy)
    if latest.exists() and latest.read_bytes() not in {content, *existing_copies}:
        at_risk.append(latest)
    _set_aside(folder, at_risk)

    files.write_atomically(protocol_copy, content)
    files.write_atomically(latest, content)


def keep_earlier_protocol(folder: Path, protocol: str, state_file: Path) -> None:
    """Before a protocol starts again, set aside its `state_file` together with the results that came from it."""
    latest = folder / LATEST_FILE
    protocol_copy = folder / _protocol_file(protocol)
    earlier = [state_file]
    if protocol_copy.exists():
        earlier.append(protocol_copy)
        if latest.exists() and latest.read_bytes() == protocol_copy.read_bytes():
            earlier.append(latest)
    _set_aside(folder, earlier)


def _protocol_file(protocol: str) -> str:
    return f"results_eval_{protocol}.json"


def _set_aside(folder: Path, paths: list[Path]) -> None:
    if paths:
        target = files.set_aside(folder, paths)
        log.info("The earlier %s is now in %s.", " and ".join(path.name for path in paths), target)
