"""Keeping an export from replacing the user's files.

Without `--overwrite`, an export may replace an earlier export of the same model or run, and nothing else. To be
recognized later, each export notes where it came from and which text files it wrote.
"""

import hashlib
import os
from pathlib import Path
from typing import Any

from dinov2_win.errors import UserError
from dinov2_win.weights.backbone import BackboneWeights
from dinov2_win.weights.locate import HUB_FILE, SAFETENSORS_FILE, weights_files
from dinov2_win.weights.reading import read_weights

_ADVICE = "Choose another --output-dir, or pass --overwrite."


def export_notes(source: str, texts: dict[str, str]) -> dict[str, Any]:
    """Return what an export records about itself. `source` is hashed, since exports get published."""
    return {
        "source": _digest(os.fsencode(source)) if source else "",
        "files": {name: _digest(text.encode()) for name, text in texts.items()},
    }


def check_nothing_is_lost(backbone: BackboneWeights, folder: Path, texts: dict[str, str]) -> None:
    """Refuse to export `backbone` and the text files `texts` to `folder`, unless that replaces only our own work."""
    earlier_exports = []
    other_weights = []
    for path in weights_files(folder):
        earlier = _read_if_same_origin(path, backbone)
        if earlier is None:
            other_weights.append(path.name)
        elif path.name in (HUB_FILE, SAFETENSORS_FILE):
            earlier_exports.append(earlier)
    if other_weights:
        raise UserError(f"{folder} holds other weights: {', '.join(other_weights)}. {_ADVICE}")

    users_files = [name for name, text in texts.items() if not _may_replace(folder / name, text, earlier_exports)]
    if users_files:
        raise UserError(f"{folder} has its own {' and '.join(users_files)}, which the export would replace. {_ADVICE}")


def _read_if_same_origin(path: Path, backbone: BackboneWeights) -> BackboneWeights | None:
    """Return the weights in `path` if they are the same model as `backbone`, or came from the same source."""
    try:
        earlier = read_weights(str(path), {"num_heads": backbone.arch.num_heads})
    except UserError:
        return None
    source = backbone.notes["source"]
    if source and earlier.notes.get("source") == source:  # The run may have trained on since.
        return earlier
    return earlier if earlier.is_same_model(backbone) else None


def _may_replace(path: Path, new_text: str, earlier_exports: list[BackboneWeights]) -> bool:
    """Return whether the text file is absent, already has `new_text`, or is just as an earlier export wrote it."""
    if not path.exists():
        return True
    digest = _digest(path.read_bytes())
    if digest == _digest(new_text.encode()):
        return True
    for export in earlier_exports:
        # The first release's exports list no files. Beside one of those, a file with one of our names is ours.
        if "files" not in export.notes or export.notes["files"].get(path.name) == digest:
            return True
    return False


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
