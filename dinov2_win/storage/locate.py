"""Finding the file or checkpoint that a user means by `--weights`. This module does not import torch."""

import difflib
import re
from pathlib import Path

from dinov2_win.errors import UserError
from dinov2_win.models.families import FAMILIES
from dinov2_win.storage import checkpoints
from dinov2_win.storage.downloads import OLD_HF_FILE, SAFETENSORS_FILE, download_file, download_repository
from dinov2_win.storage.evaluation_folder import PREDICTORS, locate_predictor
from dinov2_win.system import files

TEACHER_FILE = "teacher_checkpoint.pth"
HUB_FILE = "backbone.pth"
ONNX_FILE = "model.onnx"
SHARD_INDEX_FILE = "model.safetensors.index.json"
_ADAPTER_SETTINGS_FILE = "adapter_config.json"  # of Hugging Face's PEFT

# Text files that an export writes beside its weights.
EXAMPLE_FILE = "example.py"
HUB_SETTINGS_FILE = "backbone.json"
ONNX_SETTINGS_FILE = "model.json"

RELEASED_MODELS = {name: repository for family in FAMILIES.values() for name, repository in family.released.items()}


def locate_weights(name: str) -> Path:
    """Return a weights file or a checkpoint's folder, after downloading it if need be.

    `name` is a URL, a path, a released model or a Hugging Face repository. An existing path wins over the last two.
    """
    if re.match(r"https?://", name):
        return download_file(name)

    path = files.full_path(name)
    if path.is_file():
        return path.parent if path.name == checkpoints.MANIFEST else path
    if path.is_dir():
        return _locate_in_folder(path)

    repository = RELEASED_MODELS.get(name, name)
    family = next((own for own in FAMILIES.values() if own.claims(repository)), None)
    if repository in RELEASED_MODELS.values() or _looks_like_repository(name):
        return _locate_in_folder(download_repository(repository, family.license if family else None))

    similar = difflib.get_close_matches(name, RELEASED_MODELS, n=1)
    hint = f" Did you mean {similar[0]}?" if similar else ""
    if not name.isprintable():
        hint = ' In Python, write r"..." for a path with backslashes.'
    raise UserError(
        f"There are no weights at {name}.{hint} Give a run folder, a checkpoint, a weights file or a model name "
        "such as dinov2_vits14."
    )


def is_released(name: str) -> bool:
    """Return whether `name` is that of a released model, or of its repository."""
    return name in RELEASED_MODELS or name in RELEASED_MODELS.values()


def weights_files(folder: Path) -> list[Path]:
    """List the files in `folder` that could each stand for it. A run's teacher comes first."""
    # A repository that has several of these holds the same model more than once.
    hf_file = next((name for name in (SAFETENSORS_FILE, SHARD_INDEX_FILE) if (folder / name).is_file()), OLD_HF_FILE)
    candidates = [folder / TEACHER_FILE, folder / HUB_FILE, folder / hf_file]
    return [path for path in candidates if path.is_file()]


def _locate_in_folder(folder: Path) -> Path:
    if (folder / checkpoints.MANIFEST).is_file():
        return folder
    if candidates := weights_files(folder):
        return candidates[0]

    checkpoint = checkpoints.newest(folder / "checkpoints") or checkpoints.newest(folder)
    if checkpoint:
        return checkpoint.folder

    # A run of the original keeps its teachers in eval/training_<iteration>/.
    if teachers := list(folder.glob(f"eval/*/{TEACHER_FILE}")):
        return max(teachers, key=_iteration_of)
    if any(folder.glob(PREDICTORS)):
        return locate_predictor(str(folder))
    if (folder / _ADAPTER_SETTINGS_FILE).is_file():
        raise UserError(
            f"{folder} holds only an adapter, which needs its model. Merge the two, as with PEFT's merge_and_unload, "
            "and give the result."
        )
    raise UserError(f"The folder {folder} holds no weights. If it is a run, it has not saved yet.")


def _iteration_of(teacher_file: Path) -> int:
    digits = re.sub(r"\D", "", teacher_file.parent.name)
    return int(digits) if digits else 0


def _looks_like_repository(name: str) -> bool:
    """Return whether `name` has the form "owner/model", and is not more likely a mistyped path."""
    if not re.fullmatch(r"[\w-]+/[\w.-]+", name):
        return False
    if name.endswith((".pt", ".pth", ".bin", ".safetensors")):
        return False
    return not files.full_path(name).parent.is_dir()
