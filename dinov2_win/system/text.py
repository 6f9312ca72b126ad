"""Reading the text files that users write, in whichever of the usual encodings they were saved."""

import locale
import re
import sys
from pathlib import Path

import charset_normalizer

from dinov2_win.errors import UserError

# What Windows editors and shells write. Left to choose among all encodings, the library guesses wrong on short files.
_ANSI_CODE_PAGE = locale.getencoding() if sys.platform == "win32" else "cp1252"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", _ANSI_CODE_PAGE]
_LINE_BREAK = re.compile(r"\r\n?")


def read_text(path: Path, max_bytes: int, kind: str) -> str:
    """Return a file's text, with plain line breaks. `kind` says what it should be, such as "a table"."""
    try:
        if path.stat().st_size > max_bytes:
            limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
            raise UserError(f"{path} is larger than {limit}, which is the limit for {kind}.")
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error

    # The default threshold refuses text that looks unlike prose, as configs and tables do.
    decoded = charset_normalizer.from_bytes(raw, cp_isolation=_ENCODINGS, threshold=1.0).best()
    if decoded is None:
        raise UserError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return _LINE_BREAK.sub("\n", str(decoded))
