"""`--include` and `--exclude`: patterns on the names of files."""

import fnmatch
import glob
import logging
import os
import re
from collections.abc import Sequence

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.errors import UserError
from dinov2_win.system.files import plain

log = logging.getLogger(__name__)


def filtered(files: Dataset, include: Sequence[str], exclude: Sequence[str]) -> Dataset:
    """Return the files that match any of `include`, if there are such patterns, and none of `exclude`."""
    if not include and not exclude:
        return files
    wanted = _matching(files, include) if include else np.ones(len(files), bool)
    wanted &= ~_matching(files, exclude)
    if not wanted.any():
        raise UserError(
            f"--include and --exclude leave none of the {len(files)} images in {files.description}. They are matched "
            f"against names such as {files.name(0)}."
        )
    selection = files.select(wanted)
    selection.left_out["filtered images"] += len(files) - len(selection)
    return selection


def _matching(files: Dataset, patterns: Sequence[str]) -> np.ndarray:
    """A pattern may match a file or any folder above it. Case does not matter, and `*` crosses folders."""
    matches = np.zeros(len(files), bool)
    for pattern in patterns:
        text = pattern.replace("\\", "/").removeprefix("./").strip("/").replace("**/", "*")
        spellings = (text, glob.escape(text))  # Brackets may be part of a name.
        expression = re.compile("|".join(fnmatch.translate(f"*/{own}/*") for own in spellings), re.IGNORECASE)
        names = files.names()
        if os.path.isabs(pattern):
            names = (plain(files.source(index).path).replace("\\", "/") for index in range(len(files)))
        own_matches = np.fromiter((expression.match(f"/{name}/") is not None for name in names), bool, len(files))
        if not own_matches.any():
            log.warning("%s matches no file of %s, such as %s.", pattern, files.description, files.name(0))
        matches |= own_matches
    return matches
