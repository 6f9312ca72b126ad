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

log = logging.getLogger(__name__)


def passes_filters(files: Dataset, include: Sequence[str], exclude: Sequence[str]) -> np.ndarray:
    """Return whether each file matches any of `include`, if there are such patterns, and none of `exclude`."""
    wanted = matching(files, include) if include else np.ones(len(files), bool)
    wanted &= ~matching(files, exclude)
    if not wanted.any():
        raise UserError(
            f"--include and --exclude leave none of the {len(files)} images in {files.description}. They are matched "
            f"against names such as {files.name(0)}."
        )
    return wanted


def matching(files: Dataset, patterns: Sequence[str], by_location: bool = False) -> np.ndarray:
    """Return whether any pattern matches each file, or a folder above it. Case is ignored, and `*` crosses folders."""
    matches = np.zeros(len(files), bool)
    for pattern in patterns:
        text = pattern.replace("\\", "/").removeprefix("./").strip("/").replace("**/", "*")
        spellings = (text, glob.escape(text))  # Brackets may be part of a name.
        expression = re.compile("|".join(fnmatch.translate(f"*/{own}/*") for own in spellings), re.IGNORECASE)
        names = files.plain_locations() if by_location or os.path.isabs(pattern) else files.names()
        own_matches = np.fromiter((expression.match(f"/{name}/") is not None for name in names), bool, len(files))
        if not own_matches.any():
            log.warning("%s matches no file of %s, such as %s.", pattern, files.description, files.name(0))
        matches |= own_matches
    return matches
