"""Files of named tensors, read safely: no code in them runs, and damage is noticed.

Neither `torch.load` nor safetensors checks the bytes that it reads. A `torch.save` archive is a zip file, whose
checksums we test. To the safetensors files that we write, we add a checksum of our own.
"""

import json
import re
import zipfile
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import safetensors.torch
import torch
from safetensors import safe_open

from dinov2_win.errors import UserError
from dinov2_win.storage.backbone import METADATA_KEY, Tensors
from dinov2_win.system import files

CHECKSUM_KEY = "dinov2_win_crc32"
_WRAPPER_KEYS = ("teacher", "model", "state_dict", "backbone")  # under which training programs nest a state dict


class DamagedWeights(UserError):
    """A file is not what was saved, or never held weights."""


class TensorFile(NamedTuple):
    """The content of a file."""

    state_dict: dict[str, Any]  # Another program's file may hold values that are not tensors.
    metadata: dict[str, Any] | None  # our description of the tensors, if we wrote the file


def read_tensor_file(path: Path) -> TensorFile:
    """Read a safetensors or `torch.save` file, whatever its name."""
    try:
        file = files.retry(lambda: path.open("rb"))  # torch's own opening of non-ASCII paths is unreliable on Windows.
    except OSError as error:  # This says nothing about the content.
        raise UserError(f"Cannot read {path}: {files.describe(error)}") from error
    try:
        with file:
            if _is_safetensors(file):
                return read_safetensors(path)
            _check_zip_checksums(file)
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged archive can raise nearly anything.
        if refused_global := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise UserError(
                f"{path} contains {refused_global[1]}, and loading that would run code from the file. Give a file of "
                "plain tensors, such as a teacher_checkpoint.pth."
            ) from error
        raise DamagedWeights(f"{path} is damaged, or not a weights file ({type(error).__name__}).") from error

    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not named weights.")
    state_dict = _unwrap(content)
    return TensorFile(state_dict, metadata=getattr(state_dict, "_metadata", {}).get(METADATA_KEY))


def read_safetensors(path: Path) -> TensorFile:
    """Read a safetensors file. Raise ValueError if it has our checksum and its tensors do not match it."""
    with safe_open(path, framework="pt") as file:
        header = file.metadata() or {}
        names = file.keys()
        tensors = {name: file.get_tensor(name).clone() for name in names}  # Copies do not keep the file mapped.
    if CHECKSUM_KEY in header and header[CHECKSUM_KEY] != _checksum(tensors):
        raise ValueError("its checksum does not match")
    metadata = json.loads(header[METADATA_KEY]) if METADATA_KEY in header else None
    return TensorFile(tensors, metadata)


def write_safetensors(path: Path, tensors: Tensors, metadata: dict[str, Any]) -> None:
    """Write a safetensors file whose header has `metadata` and a checksum."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    header = {"format": "pt", METADATA_KEY: json.dumps(metadata), CHECKSUM_KEY: _checksum(tensors)}
    files.write_atomically(path, safetensors.torch.save(tensors, header))


def write_torch_file(path: Path, tensors: Tensors, metadata: dict[str, Any], wrapper_key: str | None = None) -> None:
    """Write a state dict with `torch.save`, nested under `wrapper_key` if one is given."""
    # The metadata goes where torch keeps its own, since a strict `load_state_dict` would refuse one more key.
    state_dict: Any = OrderedDict(tensors)
    state_dict._metadata = {METADATA_KEY: metadata}
    content = {wrapper_key: state_dict} if wrapper_key else state_dict
    files.write_atomically(path, lambda file: torch.save(content, file))


def _is_safetensors(file: BinaryIO) -> bool:
    # The format begins with the header's length in eight bytes, and the header is a JSON object.
    file.seek(8)
    return file.read(1) == b"{"


def _unwrap(content: dict[str, Any]) -> dict[str, Any]:
    for key in _WRAPPER_KEYS:
        if isinstance(content.get(key), dict):
            return content[key]
    return content


def _checksum(tensors: Tensors) -> str:
    crc = 0
    for name in sorted(tensors):
        raw_bytes = tensors[name].view(-1).view(torch.uint8).numpy().data
        crc = zlib.crc32(raw_bytes, crc)
    return f"{crc:08x}"


def _check_zip_checksums(file: BinaryIO) -> None:
    if not zipfile.is_zipfile(file):  # torch's older format has no checksums.
        return
    with zipfile.ZipFile(file) as archive:
        if not any(member.CRC for member in archive.infolist()):  # torch can be told to leave them out.
            return
        if damaged_member := archive.testzip():
            raise zipfile.BadZipFile(f"the checksum of {damaged_member} does not match")
