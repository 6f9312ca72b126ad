"""Reading the text that users write, in whichever of the usual encodings it was saved, and wording counts."""

import locale
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import SupportsIndex

from dinov2_win.errors import UserError

# What Windows writes where nobody has asked for Unicode: its editors the first, and Explorer the second in zip files.
_ANSI_CODE_PAGE = locale.getencoding() if sys.platform == "win32" else "cp1252"
OEM_CODE_PAGE = "oem" if sys.platform == "win32" else "cp437"
_LINE_BREAK = re.compile(r"\r\n?")


def read_text(path: Path, max_bytes: int, kind: str) -> str:
    """Return a file's text, with plain line breaks. `kind` says what it should be, such as "a table"."""
    return decode_text(read_bytes(path, max_bytes, kind))


def read_bytes(path: Path, max_bytes: int, kind: str) -> bytes:
    """Return the content of a file that is no larger than `max_bytes`."""
    try:
        if path.stat().st_size > max_bytes:
            limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
            raise UserError(f"{path} is larger than {limit}, which is the limit for {kind}.")
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def decode_text(content: bytes) -> str:
    """Return a file's content as text, with plain line breaks."""
    return _LINE_BREAK.sub("\n", _decode(content, _ANSI_CODE_PAGE))


def decode_file_name(name: bytes) -> str:
    """Return the name of a zip file's member."""
    return _decode(name, OEM_CODE_PAGE)


def counted(count: SupportsIndex, noun: str, plural: str = "") -> str:
    """Return a number with its noun, such as `1 image` or `2,000 images`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def first_few(names: Sequence[str], most: int) -> str:
    """Return up to `most` names with commas between them, and dots if there are more."""
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


def _decode(content: bytes, code_page: str) -> str:
    from bs4 import UnicodeDammit

    return UnicodeDammit(content, user_encodings=["utf-8", code_page]).unicode_markup or ""
