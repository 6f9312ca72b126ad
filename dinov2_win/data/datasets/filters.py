"""`--include` and `--exclude`: patterns on the names of files."""

import fnmatch
import logging
import re
from collections.abc import Sequence

import numpy as np

from dinov2_win.data.datasets.dataset import Dataset
from dinov2_win.errors import UserError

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
    if not patterns:
        return np.zeros(len(files), bool)
    globs = [pattern.replace("\\", "/").removeprefix("./").strip("/").replace("**/", "*") for pattern in patterns]
    expression = re.compile("|".join(fnmatch.translate(f"*/{glob}/*") for glob in globs), re.IGNORECASE)
    return np.fromiter((expression.match(f"/{name}/") is not None for name in files.names()), bool, len(files))
