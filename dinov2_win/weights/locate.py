"""From what a user calls some weights to a file or checkpoint on disk. Does not import torch."""

import difflib
import hashlib
import logging
import re
import shutil
import urllib.request
from pathlib import Path
from typing import BinaryIO

from dinov2_win.errors import UserError
from dinov2_win.system import files
from dinov2_win.weights import checkpoints

log = logging.getLogger(__name__)

TEACHER_FILE = "teacher_checkpoint.pth"
HUB_FILE = "backbone.pth"
SAFETENSORS_FILE = "model.safetensors"
# What tensors cannot show. For files that do not say it either, the user may.
ARCH_OVERRIDE_KEYS = ("num_heads", "interpolate_offset", "interpolate_antialias")
RELEASED = {
    f"dinov2_vit{letter}14{suffix}": f"facebook/dinov2-{family}{size}"
    for letter, size in zip("sblg", ("small", "base", "large", "giant"))
    for suffix, family in (("", ""), ("_reg", "with-registers-"))
}


def locate_weights(name: str) -> Path:
    """A weights file or a checkpoint's folder, downloaded if need be. An existing path wins over a model name."""
    if re.match(r"https?://", name):
        return _download_file(name)
    path = files.full_path(name)
    if path.is_file():
        return path.parent if path.name == checkpoints.MANIFEST else path
    if path.is_dir():
        return _within(path)
    repository = RELEASED.get(name, name)
    looks_remote = re.fullmatch(r"[\w-]+/[\w.-]+", repository) and not re.search(r"\.(pth?|bin|safetensors)$", name)
    if looks_remote and (name in RELEASED or repository in RELEASED.values() or not path.parent.is_dir()):
        return _within(_download_repository(repository))
    hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, RELEASED, 1))
    raise UserError(
        f"There are no weights at {name}.{hint} Give a run folder, a checkpoint, a weights file or a model name "
        "such as dinov2_vits14."
    )


def weights_files(folder: Path) -> list[Path]:
    """The files in `folder` that could each stand for it. A run's teacher comes first."""
    found = [folder / name for name in (TEACHER_FILE, HUB_FILE, SAFETENSORS_FILE) if (folder / name).is_file()]
    if not (folder / SAFETENSORS_FILE).is_file() and (folder / "pytorch_model.bin").is_file():  # often its twin
        found.append(folder / "pytorch_model.bin")
    return found


def _within(folder: Path) -> Path:
    if (folder / checkpoints.MANIFEST).is_file():
        return folder
    if found := weights_files(folder):
        return found[0]
    if saved := checkpoints.newest(folder / "checkpoints") or checkpoints.newest(folder):
        return saved.folder
    if exports := list(folder.glob(f"eval/*/{TEACHER_FILE}")):  # a run of the original
        return max(exports, key=lambda path: int(re.sub(r"\D", "", path.parent.name) or 0))
    raise UserError(f"The folder {folder} holds no weights. If it is a run, it has not saved yet.")


def _download_repository(repository: str) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    try:
        cached = [try_to_load_from_cache(repository, name) for name in ("config.json", "model.safetensors")]
        if all(isinstance(path, str) for path in cached):
            return Path(str(cached[0])).parent
        return Path(snapshot_download(repository, allow_patterns=["*config.json", "model.safetensors"]))
    except Exception as error:  # the hub's errors have no common base
        raise UserError(
            f"{repository} is not a path here, and downloading it from huggingface.co failed: "
            f"{str(error).partition(chr(10))[0]}\nCheck the name and the connection, or give a downloaded file."
        ) from error


def _download_file(url: str) -> Path:
    name = hashlib.sha256(url.encode()).hexdigest()[:16]
    path = files.writable_folder(files.cache_folder() / "weights") / name
    if not path.exists():
        log.info("Downloading %s.", url)
        try:
            with urllib.request.urlopen(url, timeout=60) as response:

                def copy(file: BinaryIO) -> None:
                    shutil.copyfileobj(response, file)
                    if file.tell() != int(response.headers.get("Content-Length", file.tell())):
                        raise OSError("the download was cut short")

                files.write_atomically(path, copy)
        except OSError as error:
            raise UserError(f"Cannot download {url}: {error}.") from error
    return path
