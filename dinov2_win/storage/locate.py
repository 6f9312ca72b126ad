"""Finding the file or checkpoint that a user means by `--weights`. This module does not import torch."""

import difflib
import hashlib
import logging
import re
import shutil
import urllib.request
import zipfile
from http.client import HTTPResponse
from pathlib import Path
from typing import BinaryIO

from dinov2_win.errors import UserError
from dinov2_win.models.families import FAMILIES
from dinov2_win.storage import checkpoints
from dinov2_win.storage.evaluation_folder import PREDICTORS, locate_predictor
from dinov2_win.system import files, outputs

log = logging.getLogger(__name__)

TEACHER_FILE = "teacher_checkpoint.pth"
HUB_FILE = "backbone.pth"
SAFETENSORS_FILE = "model.safetensors"
ONNX_FILE = "model.onnx"
SHARD_INDEX_FILE = "model.safetensors.index.json"
_OLD_HF_FILE = "pytorch_model.bin"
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
        return _download_file(name)

    path = files.full_path(name)
    if path.is_file():
        return path.parent if path.name == checkpoints.MANIFEST else path
    if path.is_dir():
        return _locate_in_folder(path)

    repository = RELEASED_MODELS.get(name, name)
    if repository in RELEASED_MODELS.values() or _looks_like_repository(name):
        return _locate_in_folder(_download_repository(repository))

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
    hf_file = next((name for name in (SAFETENSORS_FILE, SHARD_INDEX_FILE) if (folder / name).is_file()), _OLD_HF_FILE)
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


def _download_repository(repository: str) -> Path:
    """Return the folder of a Hugging Face repository. One that is already in the cache needs no network."""
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    cached = None
    try:
        config, processor = (try_to_load_from_cache(repository, f"{own}config.json") for own in ("", "preprocessor_"))
        weights = [try_to_load_from_cache(repository, name) for name in (SAFETENSORS_FILE, _OLD_HF_FILE)]
        if isinstance(config, str) and any(isinstance(path, str) for path in weights):
            cached = Path(config).parent
        if cached and processor is not None:  # Not None also means that the repository is known to have none.
            return cached
        folder = Path(snapshot_download(repository, allow_patterns=["*config.json", "model*.safetensors*"]))
        return folder if weights_files(folder) else Path(snapshot_download(repository, allow_patterns=_OLD_HF_FILE))
    except Exception as error:  # The hub's errors have no common base class.
        if cached:
            log.warning(
                "Could not fetch the preprocessing of %s, so the usual size and normalization apply.", repository
            )
            return cached
        first_line = str(error).partition("\n")[0]
        raise UserError(
            f"{repository} is not a path here, and downloading it from huggingface.co failed: {first_line}\n"
            "Check the name and the connection, or give a downloaded file."
        ) from error


def _download_file(url: str) -> Path:
    """Return the cached copy of `url`, after downloading it if there is none."""
    name = hashlib.sha256(url.encode()).hexdigest()[:16]
    path = files.writable_folder(files.cache_folder() / "weights") / name
    with outputs.locked(path, waits=True):
        if not (path.exists() and _looks_like_weights(path)):
            _download(url, path)
    return path


def _download(url: str, path: Path) -> None:
    log.info("Downloading %s.", url)
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            files.write_atomically(path, lambda file: _copy_whole_response(response, file))
    except OSError as error:
        raise UserError(f"Cannot download {url}: {error}.") from error
    if not _looks_like_weights(path):
        path.unlink()
        raise UserError(f"{url} did not serve a weights file. It may ask to sign in: download it in a browser.")


def _looks_like_weights(path: Path) -> bool:
    """Return whether a file is a whole zip archive, or starts as safetensors or as torch's older format does."""
    with path.open("rb") as file:
        start = file.read(9)
    header_fits = int.from_bytes(start[:8], "little") < path.stat().st_size
    return zipfile.is_zipfile(path) or (start[8:] == b"{" and header_fits) or start.startswith(b"\x80")


def _copy_whole_response(response: HTTPResponse, file: BinaryIO) -> None:
    shutil.copyfileobj(response, file)
    expected_bytes = response.headers.get("Content-Length")
    if expected_bytes is not None and file.tell() != int(expected_bytes):
        raise OSError("the download was cut short")
