"""Turning the names of users' files, which may hold anything, into paths that every system can write."""

import itertools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from dinov2_win.errors import UserError

_SEPARATORS = re.compile(r"[/\\]")
_FORBIDDEN_ON_WINDOWS = re.compile(r'[<>"|?*\x00-\x1f]')
_WINDOWS_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\.|$)", re.IGNORECASE)
_MOST_BYTES = 225  # Of a name's 255, the rest is for a number and for the suffix of a partial file.
_LONGEST_SUFFIX = 8


def paths_inside(folder: Path, names: Sequence[str], reserved: Sequence[str] = ()) -> list[Path]:
    """Return a path of its own in `folder` for each of `names`, which may have subfolders.

    Of names that some system would take for one, the later get a number, as in `a (2).png`. None gets in the way of
    the files `reserved`.
    """
    reserved_keys = {_key(PurePosixPath(name)) for name in reserved}
    wanted = [_portable(name, reserved_keys) for name in names]
    subfolders = {parent for path in wanted for parent in path.parents}
    for subfolder in subfolders:
        _check_is_inside(folder, folder / subfolder)

    used = reserved_keys | set(map(_key, subfolders))
    spoken_for = used | set(map(_key, wanted))
    paths = []
    for path in wanted:
        own = path
        if _key(path) in used:
            numbered = (path.with_stem(f"{path.stem} ({number})") for number in itertools.count(2))
            own = next(other for other in numbered if _key(other) not in spoken_for)
        used.add(_key(own))
        spoken_for.add(_key(own))
        paths.append(folder / own)
    return paths


def real_path(path: str | Path) -> Path:
    """Return where `path` leads, through any links. It need not exist."""
    try:
        return Path(os.path.realpath(path))
    except OSError:  # Not every Windows file system can say.
        return Path(os.path.abspath(path))


def _portable(name: str, reserved_keys: set[str]) -> PurePosixPath:
    parts = [part for part in map(_portable_part, _SEPARATORS.split(name)) if part] or ["_"]
    if _key(PurePosixPath(parts[0])) in reserved_keys:
        parts[0] = f"_{parts[0]}"
    return PurePosixPath(*parts)


def _portable_part(part: str) -> str:
    """Return one level of a path as Windows can store it. Of `.` and `..`, however disguised, nothing is left."""
    part = _FORBIDDEN_ON_WINDOWS.sub("_", part.replace(":", ""))
    while len(part.encode(errors="surrogatepass")) > _MOST_BYTES:
        part = part[: -_LONGEST_SUFFIX - 1] + part[-_LONGEST_SUFFIX:]
    part = part.rstrip(". ")
    return f"_{part}" if _WINDOWS_DEVICE.match(part) else part


def _key(path: PurePosixPath) -> str:
    """Return a text that is equal for paths that Windows or macOS takes for one."""
    return unicodedata.normalize("NFC", str(path)).upper().casefold()


def _check_is_inside(folder: Path, subfolder: Path) -> None:
    if not real_path(subfolder).is_relative_to(real_path(folder)):
        raise UserError(f"{subfolder} leads out of the output folder, to {real_path(subfolder)}. Choose another.")
