"""How the files of `embed` and `predict` are known from the user's own. This module does not import torch."""

import re
import zipfile
from pathlib import Path

from dinov2_win.system.outputs import Kind

PREDICTIONS_FILE = "predictions.csv"  # in a folder of predictions

_FIRST_COLUMNS = rb"\xef\xbb\xbffile,(frame,)?(x,y,)?"
_ANSWERS = rb'(label,(probability(,"?p\(.*\)"?)?|typical_error|anomaly_score)|mask)(,left_out)?'
_LONGEST_HEADER = 1 << 20
_ALWAYS_EMBEDDED = {"features.npy", "files.npy", "version.npy"}
_SOMETIMES_EMBEDDED = {"patches.npy", "frame.npy", "x.npy", "y.npy", "account.npy", "left_out.npy"}


def _has_columns(path: Path, columns: bytes) -> bool:
    with path.open("rb") as file:
        return re.fullmatch(_FIRST_COLUMNS + columns + rb"\r\n", file.readline(_LONGEST_HEADER)) is not None


def _holds_features(path: Path) -> bool:
    if path.suffix.lower() == ".csv":
        return _has_columns(path, rb"f0(,f\d+)*")
    try:
        with zipfile.ZipFile(path) as archive:
            return set(archive.namelist()) - _SOMETIMES_EMBEDDED == _ALWAYS_EMBEDDED
    except zipfile.BadZipFile:
        return False


FEATURES = Kind("a file of features", _holds_features)
PREDICTIONS = Kind("a table of predictions", lambda path: _has_columns(path, _ANSWERS))
LEFT_OUT = Kind("a table of files that were left out", lambda path: _has_columns(path, rb"left_out"))
