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
from dinov2_win.runtime import files, waiting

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
                waiting.beat()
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
    found = [path for path in parent.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return sorted(found, key=_step)


def write(parent: Path, step: int, state: dict[str, Any], tensors: Iterable[tuple[str, Tensor]], keep: int) -> Path:
    """The checkpoint gets its name, and old ones go, only once it has been read back."""
    from safetensors.torch import save

    final = parent / f"step_{step:07d}"
    partial = final.with_suffix(".partial")
    checksums: dict[str, str] = {}
    try:
        files.retry(lambda: partial.mkdir(parents=True, exist_ok=True))
        for part, group in _grouped(tensors):
            name, content = f"{part}-{len(checksums)}.safetensors", save(group)
            checksums[name] = hashlib.sha256(content).hexdigest()
            files.write_atomically(partial / name, content)
        files.write_atomically(partial / MANIFEST, _manifest({"version": VERSION, "state": state, "files": checksums}))
        Checkpoint.open(partial)
        for folder in saved_folders(parent):
            if _step(folder) >= step:  # a run goes back only past damaged ones
                _rename_aside(folder, ".damaged")
        files.retry(lambda: partial.rename(final))
    except (OSError, UserError) as error:
        shutil.rmtree(partial, ignore_errors=True)
        reason = files.describe(error) if isinstance(error, OSError) else error
        raise UserError(
            f"Could not save step {step}. {reason} Earlier checkpoints are intact: the same command resumes."
        ) from error
    for folder in saved_folders(parent)[:-keep]:
        with files.best_effort(f"remove {folder}"):
            _rename_aside(folder, ".old", pauses=2)  # a half-deleted checkpoint must not look like one
    for folder in [*parent.glob("step_*.old"), *parent.glob("step_*.partial")]:
        with files.best_effort(f"remove {folder}"):
            shutil.rmtree(folder)
    return final


def _rename_aside(folder: Path, suffix: str, pauses: int | None = None) -> None:
    shutil.rmtree(folder.with_suffix(suffix), ignore_errors=True)
    files.retry(lambda: folder.rename(folder.with_suffix(suffix)), pauses)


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
    waiting.beat()
    with files.retry(lambda: path.open("rb")) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _step(folder: Path) -> int:
    return int(folder.name.removeprefix("step_"))
