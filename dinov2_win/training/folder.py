"""A run's folder: one run at a time, and nothing in it is ever thrown away. Does not import torch."""

import contextlib
import itertools
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from dinov2_win.config import Config, dump_config
from dinov2_win.errors import UserError
from dinov2_win.runtime import files
from dinov2_win.weights import checkpoints
from dinov2_win.weights.locate import TEACHER_FILE

log = logging.getLogger(__name__)

CHECKPOINTS = "checkpoints"
METRICS = "training_metrics.json"
TENSORBOARD = "tensorboard"
BEST_TEACHER = "best_teacher_checkpoint.pth"
REPORT = "report.html"
PICTURES = ".pictures"  # hidden, so that a dataset which contains the run does not take them in

_CONFIG_HEADER = "# The settings of this run, written by dinov2_win at every start.\n"
_WORK = (CHECKPOINTS, TEACHER_FILE, BEST_TEACHER, "eval", METRICS, TENSORBOARD, REPORT, PICTURES, "logs")


@contextlib.contextmanager
def claimed(folder: Path, resume: bool, init: str) -> Iterator[None]:
    """Hold the folder for one run. The system releases it when this process ends, however it does."""
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=2)  # a run that was just killed needs a moment to let go
    except filelock.Timeout:
        raise UserError(f"Another run is using {folder}. Stop it, or choose another --output-dir.") from None
    try:
        # Weights without a checkpoint cannot be resumed, and a fresh start would overwrite them.
        orphaned = not checkpoints.saved_folders(folder / CHECKPOINTS)
        if not resume or (orphaned and any((folder / name).exists() for name in (TEACHER_FILE, "eval"))):
            _set_aside(folder, init)
        yield
    finally:
        lock.release()


def write_config(folder: Path, config: Config) -> None:
    path = folder / "config.yaml"
    with files.best_effort(f"write {path}"):
        if path.exists() and not path.read_bytes().startswith(_CONFIG_HEADER.encode()):  # it is the user's own
            path = folder / "config.resolved.yaml"
        files.write_atomically(path, _CONFIG_HEADER + dump_config(config))


def _set_aside(folder: Path, init: str) -> None:
    present = [folder / name for name in _WORK if (folder / name).exists()]
    if not present:
        return
    if init and ((source := files.full_path(init)) == folder or any(map(source.is_relative_to, present))):
        raise UserError(f"The initial weights belong to the run in {folder}. Choose another --output-dir.")
    target = next(path for n in itertools.count(1) if not (path := folder / f"earlier-{n}").exists())
    moved = []
    try:
        target.mkdir()
        for path in folder.glob("config*.yaml"):
            shutil.copy(path, target)
        for path in present:
            files.retry(lambda path=path: path.rename(target / path.name))  # type: ignore[misc]
            moved.append(path)
    except OSError as error:
        for path in moved:
            (target / path.name).rename(path)
        raise UserError(f"Cannot move the earlier run in {folder} aside: {files.describe(error)}") from error
    log.info("The earlier run's work is now in %s.", target)
