"""The checkpoint format: a folder of safetensors files, and a JSON manifest with their checksums and its own.

A tensor named `part.rest` lies in one of the files `part-<n>.safetensors`.
"""

from __future__ import annotations

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dinov2_win.errors import UserError, check_format_version
from dinov2_win.system import files, waiting

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

VERSION = 1
MANIFEST = "checkpoint.json"
FILE_BYTES = 256 << 20  # bounds the memory that saving and loading need


class DamagedCheckpoint(UserError):
    pass


@dataclass
class Checkpoint:
    folder: Path
    state: dict[str, Any]
    checksums: dict[str, str]

    @classmethod
    def open(cls, folder: Path) -> Checkpoint:
        """Verify every byte."""
        name = MANIFEST
        try:
            text = files.retry((folder / MANIFEST).read_bytes)
            manifest = json.loads(text)
            content = manifest["content"]
            if text != _manifest(content):
                raise ValueError("its checksum does not match")
            check_format_version(folder, content["version"], VERSION)
            for name, checksum in content["files"].items():
                if _checksum(folder / name) != checksum:
                    raise ValueError("its checksum does not match")
        except PermissionError as error:  # says nothing about the content
            raise UserError(f"Cannot read {folder / name}: {files.describe(error)}") from error
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"The checkpoint {folder} is damaged ({name}: {error}).") from error
        return cls(folder, content["state"], content["files"])

    def tensors(self, part: str = "") -> Iterator[tuple[str, Tensor]]:
        from safetensors.torch import load

        for name in self.checksums:
            if name.startswith(part):
                waiting.heartbeat()
                yield from load(files.retry((self.folder / name).read_bytes)).items()


def newest(parent: Path) -> Checkpoint | None:
    """The newest intact one. If there are only damaged ones, that is an error, not a reason to start again."""
    folders = saved_folders(parent)
    for folder in reversed(folders):
        try:
            return Checkpoint.open(folder)
        except DamagedCheckpoint as error:
            log.warning("%s Trying the one before.", error)
    if folders:
        raise UserError(f"Every checkpoint in {parent} is damaged. Restore one, or start again with --no-resume.")
    return None


def saved_folders(parent: Path) -> list[Path]:
    """The checkpoints, oldest first. One that is complete counts even if it could not be given its final name."""
    named = [path for path in parent.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    unnamed = [manifest.parent for manifest in parent.glob(f"step_[0-9]*.partial/{MANIFEST}")]
    return sorted(named + unnamed, key=_step)


def write(parent: Path, step: int, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]], keep: int) -> Path:
    """Save a checkpoint and return its folder. Old ones go only once it has been read back and has its name."""
    final = parent / f"step_{step:07d}"
    partial = final.with_suffix(".partial")
    try:
        _write_files(partial, state, tensors)
    except (OSError, UserError) as error:
        raise _discard(partial, error) from error
    try:
        Checkpoint.open(partial)
        for folder in saved_folders(parent):
            if folder != partial and _step(folder) >= step:  # a run goes back only past damaged ones
                _rename_aside(folder, ".damaged", files.A_MINUTE)
        files.retry(lambda: partial.rename(final), files.A_MINUTE)
    except DamagedCheckpoint as error:
        raise _discard(partial, error) from error
    except (OSError, UserError) as error:
        log.warning("Another program holds %s, so it keeps that name. It resumes all the same. (%s)", partial, error)
        return partial
    _prune(parent, keep)
    return final


def _write_files(folder: Path, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]]) -> None:
    """The manifest comes last, and so marks the folder as complete."""
    from safetensors.torch import save

    shutil.rmtree(folder, ignore_errors=True)  # what a kill left of an earlier attempt
    files.retry(lambda: folder.mkdir(parents=True, exist_ok=True))
    checksums: dict[str, str] = {}
    for part, group in _grouped(tensors):
        name, content = f"{part}-{len(checksums)}.safetensors", save(group)
        checksums[name] = hashlib.sha256(content).hexdigest()
        files.write_atomically(folder / name, content, files.A_MINUTE)
    manifest = _manifest({"version": VERSION, "state": state, "files": checksums})
    files.write_atomically(folder / MANIFEST, manifest, files.A_MINUTE)


def _discard(partial: Path, error: Exception) -> UserError:
    shutil.rmtree(partial, ignore_errors=True)
    reason = files.describe(error) if isinstance(error, OSError) else error
    return UserError(
        f"Could not save step {_step(partial)}. {reason} Earlier checkpoints are intact: the same command resumes."
    )


def _prune(parent: Path, keep: int) -> None:
    for folder in saved_folders(parent)[:-keep]:
        with files.best_effort(f"remove {folder}"):
            _rename_aside(folder, ".old", files.BRIEFLY)  # a half-deleted checkpoint must not look like one
    leftovers = {*parent.glob("step_*.old"), *parent.glob("step_*.partial")} - set(saved_folders(parent))
    for folder in leftovers:
        with files.best_effort(f"remove {folder}"):
            shutil.rmtree(folder)


def _rename_aside(folder: Path, suffix: str, seconds: float) -> None:
    shutil.rmtree(folder.with_suffix(suffix), ignore_errors=True)
    files.retry(lambda: folder.rename(folder.with_suffix(suffix)), seconds)


def _grouped(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    current, size = "", 0
    group: dict[str, Tensor] = {}
    for name, tensor in tensors:
        part = name.partition(".")[0]
        if group and (part != current or size > FILE_BYTES):
            yield current, group
            group, size = {}, 0
        current, size, group[name] = part, size + tensor.nbytes, tensor.cpu().contiguous()
    yield current, group


def _manifest(content: dict[str, Any]) -> bytes:
    checksum = hashlib.sha256(json.dumps(content).encode()).hexdigest()
    return json.dumps({"sha256": checksum, "content": content}, indent=1).encode()


def _checksum(path: Path) -> str:
    waiting.heartbeat()
    with files.retry(lambda: path.open("rb")) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _step(folder: Path) -> int:
    return int(folder.stem.removeprefix("step_"))
