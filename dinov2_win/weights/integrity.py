"""Noticing damage in a weights file. Neither `torch.load` nor safetensors checks the bytes that it reads."""

import zipfile
import zlib
from collections.abc import Mapping
from typing import BinaryIO

import torch
from torch import Tensor

CHECKSUM_KEY = "dinov2_win_crc32"  # in the header of the safetensors files that we write


def checksum(tensors: Mapping[str, Tensor]) -> str:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].cpu().contiguous().view(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def check_tensors(tensors: Mapping[str, Tensor], header: Mapping[str, str]) -> None:
    """Raise ValueError if a safetensors `header` has our checksum, and the tensors do not match it."""
    if CHECKSUM_KEY in header and header[CHECKSUM_KEY] != checksum(tensors):
        raise ValueError("its checksum does not match")


def check_archive(file: BinaryIO) -> None:
    """Raise BadZipFile if a member of a `torch.save` archive does not match its CRC."""
    if not zipfile.is_zipfile(file):  # torch's older format has no checksums
        return
    with zipfile.ZipFile(file) as archive:
        has_checksums = any(member.CRC for member in archive.infolist())  # torch can be told to leave them out
        if has_checksums and (damaged := archive.testzip()):
            raise zipfile.BadZipFile(f"the checksum of {damaged} does not match")
