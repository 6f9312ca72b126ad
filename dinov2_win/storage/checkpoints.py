"""The checkpoint format: a folder of safetensors files, and a JSON manifest with their checksums and its own.

    step_0000100/
        teacher-0.safetensors    every tensor named "teacher.*", in as many files as their size needs
        student-1.safetensors
        ...
        checkpoint.json          the manifest, which also holds the state that is not a tensor

The first component of a tensor's name is its "part". Importing this module does not import torch.
"""

from __future__ import annotations

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from dinov2_win.errors import UserError
from dinov2_win.storage.migrations import CHECKPOINT_VERSION, upgrade_checkpoint
from dinov2_win.system import drives, files, waiting

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

MANIFEST = "checkpoint.json"
FILE_BYTES = 256 << 20  # A new file begins past this size, which bounds the memory for saving and loading.


class DamagedCheckpoint(UserError):
    """A checkpoint's files are not what was saved."""


@dataclass
class Checkpoint:
    """A checkpoint on disk that has passed its checks."""

    folder: Path
    state: dict[str, Any]  # everything that is not a tensor
    checksums: dict[str, str]  # the SHA-256 of each tensor file, by file name

    @classmethod
    def open(cls, folder: Path) -> Checkpoint:
        """Verify every byte of the checkpoint in `folder`, and return it."""
        file_name = MANIFEST  # the file being read, for the error message
        try:
            content = _read_manifest(folder)
            for file_name, checksum in content["files"].items():
                if _file_checksum(folder / file_name) != checksum:
                    raise ValueError("its checksum does not match")
        except PermissionError as error:  # This says nothing about the content.
            raise UserError(f"Cannot read {folder / file_name}: {files.describe(error)}") from error
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"The checkpoint {folder} is damaged ({file_name}: {error}).") from error
        return cls(folder, content["state"], content["files"])

    def tensors(self, part: str = "") -> Iterator[tuple[str, Tensor]]:
        """Yield the named tensors of `part`, or of every part, reading one whole file at a time."""
        from safetensors.torch import load

        for file_name in self.checksums:
            if file_name.startswith(part):
                waiting.heartbeat()
                content = files.retry((self.folder / file_name).read_bytes)
                yield from load(content).items()

    def load_tensors(self) -> Mapping[str, Tensor]:
        """Return all tensors by name. Each is read from disk, onto the CPU, whenever it is looked up."""
        return _LazyTensors(self.folder / file_name for file_name in self.checksums)


class _LazyTensors(Mapping[str, "Tensor"]):
    """The tensors of several safetensors files. No file stays open, since Windows could then not delete it."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._path_of_tensor: dict[str, Path] = {}
        for path in paths:
            with self._open(path) as file:
                self._path_of_tensor |= dict.fromkeys(file.keys(), path)

    def __getitem__(self, name: str) -> Tensor:
        with self._open(self._path_of_tensor[name]) as file:
            return file.get_tensor(name).clone()  # Without a copy, the tensor would keep the file mapped.

    def __contains__(self, name: object) -> bool:
        return name in self._path_of_tensor  # The inherited method would read the tensor.

    def __iter__(self) -> Iterator[str]:
        return iter(self._path_of_tensor)

    def __len__(self) -> int:
        return len(self._path_of_tensor)

    @staticmethod
    def _open(path: Path) -> safe_open:
        waiting.heartbeat()
        return files.retry(lambda: safe_open(path, framework="pt"))


def newest(parent: Path) -> Checkpoint | None:
    """Return the newest intact checkpoint in `parent`, or None if it holds no checkpoints.

    If it holds only damaged ones, that is an error, and not a reason to start the run again.
    """
    folders = saved_folders(parent)
    for folder in reversed(folders):
        try:
            return Checkpoint.open(folder)
        except DamagedCheckpoint as error:
            log.warning("%s Trying the one before.", error)
    if folders:
        raise UserError(f"Every checkpoint in {parent} is damaged. Restore one, or start again with --no-resume.")
    return None


def newest_state(parent: Path) -> dict[str, Any] | None:
    """Return the JSON part of the newest checkpoint, if it can be read. No tensor is read or checked."""
    try:
        return _read_manifest(saved_folders(parent)[-1])["state"]
    except (IndexError, OSError, ValueError, KeyError, TypeError):
        return None


def saved_folders(parent: Path) -> list[Path]:
    """List the checkpoints in `parent`, oldest first. A complete one counts even if it could not be renamed."""
    renamed = [path for path in parent.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    not_renamed = [manifest.parent for manifest in parent.glob(f"step_[0-9]*.partial/{MANIFEST}")]
    return sorted(renamed + not_renamed, key=step_of)


def write(parent: Path, step: int, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]], keep: int) -> Path:
    """Save a checkpoint in `parent`, delete all but the newest `keep`, and return the new one's folder.

    Nothing is deleted until the new checkpoint has been read back.
    """
    final = parent / f"step_{step:07d}"
    partial = final.with_suffix(".partial")
    try:
        _write_files(partial, state, tensors)
    except (OSError, UserError) as error:
        raise _discard(partial, error) from error

    try:
        drives.patiently(partial, lambda: Checkpoint.open(partial))
    except DamagedCheckpoint as error:
        raise _discard(partial, error) from error
    except UserError as error:
        log.warning("Could not check the new checkpoint, so all earlier ones are kept. (%s)", error)
        return partial

    def give_final_name() -> None:
        _set_aside_from(step, parent, spare=partial)
        files.retry(lambda: partial.rename(final), files.A_MINUTE)

    try:
        drives.patiently(partial, give_final_name)
    except OSError as error:
        log.warning("Another program holds %s, so it keeps that name. It resumes all the same. (%s)", partial, error)
        final = partial
    drives.patiently(parent, lambda: _delete_old(parent, step, keep))
    return final


def _write_files(folder: Path, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write the tensor files and then the manifest, which thus marks the folder as complete."""
    from safetensors.torch import save

    # A killed run may have left an earlier attempt.
    drives.patiently(folder, lambda: shutil.rmtree(folder, ignore_errors=True))
    files.retry(lambda: files.make_folder(folder))

    checksums = {}
    for number, (part, group) in enumerate(_group_into_files(tensors)):
        file_name = f"{part}-{number}.safetensors"
        content = save(group)
        checksums[file_name] = hashlib.sha256(content).hexdigest()
        files.write_atomically(folder / file_name, content, files.A_MINUTE)

    manifest = _encode_manifest({"version": CHECKPOINT_VERSION, "state": state, "files": checksums})
    files.write_atomically(folder / MANIFEST, manifest, files.A_MINUTE)


def _group_into_files(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yield each file's part and tensors. A file ends where the part changes, or once it exceeds `FILE_BYTES`."""
    group: dict[str, Tensor] = {}
    group_part = ""
    group_bytes = 0
    for name, tensor in tensors:
        part = name.partition(".")[0]
        if group and (part != group_part or group_bytes > FILE_BYTES):
            yield group_part, group
            group = {}
            group_bytes = 0
        group[name] = tensor.cpu().contiguous()
        group_part = part
        group_bytes += tensor.nbytes
    yield group_part, group


def _discard(partial: Path, error: Exception) -> UserError:
    """Delete a checkpoint that could not be saved, and return the error to raise."""
    shutil.rmtree(partial, ignore_errors=True)
    reason = files.describe(error) if isinstance(error, OSError) else error
    return UserError(
        f"Could not save step {step_of(partial)}. {reason} Earlier checkpoints are intact: the same command resumes."
    )


def _set_aside_from(step: int, parent: Path, spare: Path) -> None:
    """A run repeats a step only if that step's checkpoint, and every later one, was damaged."""
    for folder in saved_folders(parent):
        if folder != spare and step_of(folder) >= step:
            _rename_aside(folder, ".damaged", files.A_MINUTE)


def _delete_old(parent: Path, step: int, keep: int) -> None:
    """Keep `keep` checkpoints, counting back from that of `step`."""
    newest_first = [folder for folder in reversed(saved_folders(parent)) if step_of(folder) < step]
    # Renaming comes first, so that a half-deleted checkpoint does not look like a checkpoint.
    for folder in newest_first[keep - 1 :]:
        with files.best_effort(f"remove {folder}"):
            _rename_aside(folder, ".old", files.BRIEFLY)

    leftovers = {*parent.glob("step_*.old"), *parent.glob("step_*.partial")}
    for folder in leftovers - set(saved_folders(parent)):
        with files.best_effort(f"remove {folder}"):
            shutil.rmtree(folder)


def _rename_aside(folder: Path, suffix: str, retry_seconds: float) -> None:
    target = folder.with_suffix(suffix)
    shutil.rmtree(target, ignore_errors=True)
    files.retry(lambda: folder.rename(target), retry_seconds)


def _encode_manifest(content: dict[str, Any]) -> bytes:
    checksum = hashlib.sha256(json.dumps(content).encode()).hexdigest()
    return json.dumps({"sha256": checksum, "content": content}, indent=1).encode()


def _read_manifest(folder: Path) -> dict[str, Any]:
    encoded = files.retry((folder / MANIFEST).read_bytes)
    content = json.loads(encoded)["content"]
    if encoded != _encode_manifest(content):
        raise ValueError("its checksum does not match")
    return content | {"state": upgrade_checkpoint(folder, content["version"], content["state"])}


def _file_checksum(path: Path) -> str:
    waiting.heartbeat()
    with files.retry(lambda: path.open("rb")) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def step_of(folder: Path) -> int:
    """Return the step of the checkpoint in `folder`."""
    return int(folder.stem.removeprefix("step_"))
