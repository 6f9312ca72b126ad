"""Keeping an export from replacing the user's files.

Without `--overwrite`, an export may replace an earlier export of the same model or run, and nothing else. To be
recognized later, each export notes the run that it came from, and which text files it wrote.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from dinov2_win.errors import UserError
from dinov2_win.models.families.conversions import CONFIG_FILE, PROCESSOR_FILE
from dinov2_win.models.families.dinov2 import hf_layout
from dinov2_win.storage.backbone import LICENSES, RUN_ID, BackboneWeights
from dinov2_win.storage.downloads import SAFETENSORS_FILE
from dinov2_win.storage.locate import (
    EXAMPLE_FILE,
    HUB_FILE,
    HUB_SETTINGS_FILE,
    ONNX_FILE,
    ONNX_SETTINGS_FILE,
    weights_files,
)
from dinov2_win.storage.reading import read_weights
from dinov2_win.storage.tensor_files import read_tensor_file
from dinov2_win.system import outputs

MODEL_DIGEST = "model_digest"  # among the notes of an ONNX export

_ADVICE = "Choose another --output-dir, or pass --overwrite."


def export_notes(backbone: BackboneWeights, texts: dict[str, str]) -> dict[str, Any]:
    """Return what an export of `backbone` with the text files `texts` records about itself."""
    return {
        RUN_ID: backbone.notes.get(RUN_ID),
        "files": {name: _digest(text.encode()) for name, text in texts.items()},
    } | ({LICENSES: backbone.licenses} if backbone.licenses else {})


def check_nothing_is_lost(backbone: BackboneWeights, folder: Path, texts: dict[str, str]) -> None:
    """Refuse to export `backbone` and the text files `texts` to `folder`, unless that replaces only our own work."""
    our_texts: set[tuple[str, str]] = set()  # the name and digest of each text file that an earlier export wrote
    other_weights = []
    for path in weights_files(folder):
        earlier = _read_if_same_origin(path, backbone)
        if earlier is None:
            other_weights.append(path.name)
        elif path.name in (HUB_FILE, SAFETENSORS_FILE):
            our_texts.update(_texts_written_with(path, earlier).items())
    if (folder / ONNX_FILE).exists():
        onnx_texts = _texts_of_own_onnx(folder, backbone)
        our_texts.update(onnx_texts.items())
        other_weights += [] if onnx_texts else [ONNX_FILE]
    if other_weights:
        raise UserError(f"{folder} holds other weights: {', '.join(other_weights)}. {_ADVICE}")

    our_texts.update(export_notes(backbone, texts)["files"].items())  # Writing the same again loses nothing.

    def is_ours(path: Path) -> bool:
        return (path.name, _digest(path.read_bytes())) in our_texts

    users_files = [name for name in texts if not outputs.may_replace(folder / name, is_ours)]
    if users_files:
        raise UserError(f"{folder} has its own {' and '.join(users_files)}, which the export would replace. {_ADVICE}")


def _read_if_same_origin(path: Path, backbone: BackboneWeights) -> BackboneWeights | None:
    """Return the weights in `path` if they are the same model as `backbone`, or came from the same run."""
    try:
        earlier = read_weights(str(path), {"num_heads": backbone.arch.num_heads})
    except UserError:
        return None
    run_id = backbone.notes.get(RUN_ID)
    if run_id and earlier.notes.get(RUN_ID) == run_id:  # The run may have trained on since.
        return earlier
    return earlier if earlier.is_same_model(backbone) else None


def _texts_of_own_onnx(folder: Path, backbone: BackboneWeights) -> dict[str, str]:
    """Return the digests of the ONNX export's text files, or none if it is not of the same model or run."""
    try:
        settings = (folder / ONNX_SETTINGS_FILE).read_bytes()
        notes = json.loads(settings)["notes"]
        is_same_run = notes[RUN_ID] and notes[RUN_ID] == backbone.notes.get(RUN_ID)
        is_own = is_same_run or notes[MODEL_DIGEST] == backbone.model_digest()
        return notes["files"] | {ONNX_SETTINGS_FILE: _digest(settings)} if is_own else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def _texts_written_with(path: Path, export: BackboneWeights) -> dict[str, str]:
    """Return the digests of the text files that were exported with the weights in `path`, by name."""
    if "files" in export.notes:
        return export.notes["files"]

    # If an export lists no files, those with the names that we write are taken for ours.
    tensors, metadata = read_tensor_file(path)  # `export` shows neither the file's layout nor who wrote it.
    if metadata is None:  # Another program wrote the weights.
        return {}
    if path.name == HUB_FILE:
        names = [EXAMPLE_FILE, HUB_SETTINGS_FILE]
    elif hf_layout.matches(tensors):
        names = [EXAMPLE_FILE, CONFIG_FILE, PROCESSOR_FILE]
    else:
        names = [EXAMPLE_FILE, CONFIG_FILE]
    return {name: _digest(path.with_name(name).read_bytes()) for name in names if path.with_name(name).is_file()}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
