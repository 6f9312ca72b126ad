"""What an export may replace without being told to: an earlier export of the same model or run, and nothing else."""

import hashlib
import os
from pathlib import Path
from typing import Any

from dinov2_win.errors import UserError
from dinov2_win.weights.backbone import BackboneWeights
from dinov2_win.weights.locate import HUB_FILE, SAFETENSORS_FILE, weights_files
from dinov2_win.weights.reading import read_weights


def export_notes(source: str, texts: dict[str, str]) -> dict[str, Any]:
    """What an export records about itself. The source is a digest, since a path is nothing to publish."""
    return {
        "source": source and _digest(os.fsencode(source)),
        "files": {name: _digest(text.encode()) for name, text in texts.items()},
    }


def check_nothing_is_lost(backbone: BackboneWeights, path: Path, texts: dict[str, str]) -> None:
    """Refuse to write `backbone` to `path`, and `texts` beside it, unless that only repeats an export of ours."""
    folder = path.parent
    earlier = {file.name: _read_if_same_origin(file, backbone) for file in weights_files(folder)}
    if others := [name for name, found in earlier.items() if found is None]:
        raise UserError(
            f"{folder} holds other weights: {', '.join(others)}. Choose another --output-dir, or pass --overwrite."
        )
    exports = [found for name, found in earlier.items() if found and name in (HUB_FILE, SAFETENSORS_FILE)]
    present = [folder / name for name in texts if (folder / name).exists()]
    foreign = [file.name for file in present if not _is_ours(file, texts[file.name], exports)]
    if foreign:
        raise UserError(
            f"{folder} has its own {' and '.join(foreign)}, which the export would replace. "
            "Choose another --output-dir, or pass --overwrite."
        )


def _read_if_same_origin(file: Path, backbone: BackboneWeights) -> BackboneWeights | None:
    try:
        found = read_weights(str(file), {"num_heads": backbone.arch.num_heads})
    except UserError:
        return None
    source = backbone.notes["source"]
    same_source = source and found.notes.get("source") == source  # the run may have gone on since
    return found if same_source or found.is_same_model(backbone) else None


def _is_ours(file: Path, new_text: str, exports: list[BackboneWeights]) -> bool:
    digest = _digest(file.read_bytes())
    if digest == _digest(new_text.encode()):
        return True
    # The first release's exports list no files. Beside one of those, a file with one of our names is ours.
    return any("files" not in found.notes or found.notes["files"].get(file.name) == digest for found in exports)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
