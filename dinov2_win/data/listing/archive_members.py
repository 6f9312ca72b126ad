"""Listing the files inside one tar or zip file, with the places at which they can be read."""

import contextlib
import functools
import tarfile
import zipfile
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from dinov2_win.data.datasets.cache import cached_scan
from dinov2_win.data.images.image_ref import ZipEntry
from dinov2_win.data.listing.file_types import extension, folder_order, kind_of, why_hidden
from dinov2_win.errors import UserError
from dinov2_win.system.progress import Ticker
from dinov2_win.system.text import decode_file_name

_MAX_LABEL_BYTES = 256
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ZIP_ENCRYPTED = 0x1
_ZIP_UTF8 = 0x800
_BLOCK_BYTES = 1 << 20


class Member(NamedTuple):
    """One file in an archive. The cache stores these fields in this order."""

    name: str
    kind: str  # as `kind_of` returns it
    offset: int
    size: int
    zip_entry: ZipEntry | None = None
    label: str = ""  # the text of a `.cls` file


class Contents(NamedTuple):
    """What can be read of an archive."""

    members: list[Member]
    damage: str = ""  # what hides the rest, if anything
    unread_bytes: int = 0


def read_contents(path: Path) -> Contents:
    """List an archive, or recall its listing."""
    scan = _list_zip if extension(path.name) == "zip" else _list_tar
    try:
        rows, damage, unread_bytes = cached_scan("archives", str(path), None, lambda: scan(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    members = [
        Member(name, kind, offset, size, packing and ZipEntry(*packing), label)
        for name, kind, offset, size, packing, label in rows
    ]
    return Contents(members, damage, unread_bytes)


def _list_zip(path: Path) -> Contents:
    members = []
    ticker = Ticker(f"Listing {path}", "files")
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                ticker.advance()
                name = _name_of(entry)
                if name.endswith("/"):
                    continue
                if why_hidden(name):
                    members.append(Member(name, "", 0, 0))
                    continue
                if entry.flag_bits & _ZIP_ENCRYPTED or entry.compress_type not in _ZIP_METHODS:
                    raise UserError(
                        f"{path} is encrypted, or compressed by a rare method such as Deflate64. Unpack it."
                    )
                kind = kind_of(name, functools.partial(_open_zipped, archive, entry))
                label = _read_label(_open_zipped(archive, entry)) if kind == "cls" else ""
                packing = ZipEntry(entry.compress_type, entry.file_size, entry.CRC)
                members.append(Member(name, kind, entry.header_offset, entry.compress_size, packing, label))
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as a zip file. It is damaged or incomplete: {error}.") from error
    return Contents(sorted(members, key=lambda member: folder_order(member.name)))


def _list_tar(path: Path) -> Contents:
    """Of a tar file that is damaged, return the members before the damage."""
    members = []
    file_size = path.stat().st_size
    ticker = Ticker(f"Listing {path}", "files")
    try:
        archive = tarfile.open(path, "r:", encoding="utf-8")  # noqa: SIM115
    except tarfile.TarError as error:
        raise UserError(f"Cannot read {path} as an uncompressed tar file: {error}.") from error

    # At a header that is damaged or cut, `tarfile` may raise, or may stop as if the archive had ended.
    with archive, contextlib.suppress(tarfile.TarError):
        for entry in archive:
            ticker.advance()
            name = entry.name.removeprefix("./")
            if not entry.isfile():
                continue
            open_member = functools.partial(_open_tarred, archive, entry)
            kind = kind_of(name, open_member)
            label = _read_label(open_member()) if kind == "cls" else ""
            size = min(entry.size, file_size - entry.offset_data)  # The file may be cut short.
            members.append(Member(name, kind, entry.offset_data, size, None, label))

    with path.open("rb") as file:
        file.seek(archive.offset)
        # An archive ends with zeros, in one block at least. Zeros with more behind them are a lost header.
        has_more = any(block.strip(b"\0") for block in iter(functools.partial(file.read, _BLOCK_BYTES), b""))
    if file_size - archive.offset < tarfile.BLOCKSIZE:
        return Contents(members, "it is cut short")
    if has_more:
        return Contents(members, f"the header at byte {archive.offset:,} is corrupt", file_size - archive.offset)
    return Contents(members)


def _name_of(entry: zipfile.ZipInfo) -> str:
    """Neither macOS nor Explorer marks how it encodes names, so `zipfile` takes them for code page 437."""
    name = entry.filename
    if not entry.flag_bits & _ZIP_UTF8 and not name.isascii():
        with contextlib.suppress(UnicodeEncodeError):  # A further field may have given the true name.
            name = decode_file_name(name.encode("cp437"))
    return name.replace("\\", "/").removeprefix("./")  # Windows PowerShell writes backslashes.


def _open_zipped(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> BinaryIO:
    return cast(BinaryIO, archive.open(entry))


def _open_tarred(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> BinaryIO:
    return cast(BinaryIO, archive.extractfile(entry))


def _read_label(file: BinaryIO) -> str:
    with file:
        return file.read(_MAX_LABEL_BYTES).decode("utf-8-sig", errors="replace").strip()
