"""A run's folder: one run at a time, and nothing in it is ever thrown away. This module does not import torch."""

import contextlib
import logging
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from dinov2_win.config import Config, dump_config
from dinov2_win.errors import UserError
from dinov2_win.storage import checkpoints
from dinov2_win.storage.locate import TEACHER_FILE
from dinov2_win.system import files, outputs

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
METRICS = "training_metrics.json"
TENSORBOARD = "tensorboard"
BEST_TEACHER = "best_teacher_checkpoint.pth"
REPORT = "report.html"
PICTURES = ".pictures"  # hidden, so that a dataset which contains the run does not take them in
MEMORY = ".image*"  # of the files that the run has trained on
MANIFESTS = ("manifest.csv", "manifest.resolved.csv")
START_AFRESH = ".start_afresh"  # there from the submission of a job with --no-resume until that has taken effect

_LOCK = ".lock"
_MARKER_PREFIX = ".in-use-"
_CONFIG_FILES = ("config.yaml", "config.resolved.yaml")
_CONFIG_HEADER = "# The settings of this run, written by dinov2_win at every start.\n"
# By pattern, since the user may have an `eval` or `logs` of their own there.
_EXPORTS = f"eval/*/{TEACHER_FILE}"
_TEACHERS = (TEACHER_FILE, BEST_TEACHER.replace(".", "*."), _EXPORTS)
_WORK = (
    *_TEACHERS,
    f"{CHECKPOINTS}/step_*",
    METRICS,
    f"{TENSORBOARD}/events.*",
    REPORT,
    PICTURES,
    MEMORY,
    "logs/log.txt*",
)


@contextlib.contextmanager
def claimed(folder: Path, resume: bool, needed: Sequence[str]) -> Iterator[Path]:
    """Hold the folder for one run, after moving aside any earlier work that this run would overwrite.

    The system releases the lock when this process ends, however it does. `needed` names the weights that it reads.
    The block gets a marker: a file that tells this folder from whatever is at its path while its drive is away.
    """
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=2)  # a run that was just killed needs a moment to let go
    except filelock.Timeout:
        raise UserError(f"Another run is using {folder}. Stop it, or choose another --output-dir.") from None
    marker = folder / f"{_MARKER_PREFIX}{secrets.token_hex(4)}"
    try:
        # Weights without a checkpoint cannot be resumed, and a fresh start would overwrite them.
        has_checkpoint = bool(checkpoints.saved_folders(folder / CHECKPOINTS))
        if not resume or (not has_checkpoint and _matching(folder, _TEACHERS)):
            _set_aside(folder, needed)
        (folder / START_AFRESH).unlink(missing_ok=True)
        _remove_leftovers(folder)
        files.write_atomically(marker, "")
        yield marker
    finally:
        with contextlib.suppress(OSError):  # The drive may be gone.
            marker.unlink()
        with contextlib.suppress(OSError):
            lock.release()


def is_claimed(folder: Path) -> bool:
    """Return whether a run holds the folder now."""
    if not any(folder.glob(f"{_MARKER_PREFIX}*")):  # A killed run leaves its marker, but not its lock.
        return False
    try:
        with filelock.FileLock(folder / _LOCK, timeout=0):
            return False
    except OSError as error:
        return isinstance(error, filelock.Timeout)


def write_config(folder: Path, config: Config) -> None:
    """Write the resolved settings to config.yaml, or beside it if that is the user's own file."""
    usual, beside = (folder / name for name in _CONFIG_FILES)
    with files.best_effort(f"write {usual}"):
        path = usual if outputs.may_replace(usual, is_written_by_a_run) else beside
        files.write_atomically(path, _CONFIG_HEADER + dump_config(config))


def written_config(folder: Path) -> Path | None:
    """Return the file that `write_config` has written in a run's folder, if there is one."""
    return next(filter(is_written_by_a_run, (folder / name for name in _CONFIG_FILES)), None)


def is_written_by_a_run(config_file: Path) -> bool:
    """Return whether `write_config` has written this file."""
    return config_file.is_file() and config_file.read_bytes().startswith(_CONFIG_HEADER.encode())


def _remove_leftovers(folder: Path) -> None:
    """Remove what a kill has left and nothing else would replace: its marker, and half-written files."""
    written = (*_TEACHERS, *_CONFIG_FILES, METRICS, REPORT, MEMORY, *MANIFESTS, f"{PICTURES}/*")
    torn_files = (f"{pattern}.*.partial" for pattern in written)
    for path in _matching(folder, (f"{_MARKER_PREFIX}*", *torn_files)):
        with files.best_effort(f"remove {path}"):
            path.unlink()


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _set_aside(folder: Path, needed: Sequence[str]) -> None:
    present = _matching(folder, _WORK)
    if not present:
        return
    if any(_would_move(files.full_path(weights), folder, present) for weights in needed if weights):
        raise UserError(f"The initial weights belong to the run in {folder}. Choose another --output-dir.")
    target = files.set_aside(folder, present)
    for path in _matching(folder, ("config*.yaml", *MANIFESTS)):  # copied, since they may be the user's own
        shutil.copy(path, target)
    log.info("The earlier run's work is now in %s.", target)


def _would_move(weights: Path, folder: Path, moved: list[Path]) -> bool:
    if not weights.is_relative_to(folder):
        return False
    return any(path.is_relative_to(weights) or weights.is_relative_to(path) for path in moved)
