"""What can be told of runs without torch: where they are on this computer, their settings, and how far each has got."""

import contextlib
import functools
import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import yaml

from dinov2_win.config import Config, ResolvedConfig, build_config, read_settings, resolve, with_values
from dinov2_win.errors import UserError
from dinov2_win.storage import checkpoints, run_folder
from dinov2_win.storage.migrations import upgrade_metrics_row
from dinov2_win.system import files

Row = dict[str, float]

_IN_BRIEF = [("train", "dataset_path"), ("train", "steps"), ("train", "OFFICIAL_EPOCH_LENGTH"), ("optim", "epochs")]


class KnownRun(NamedTuple):
    """A run that `train` has started on this computer."""

    folder: Path
    started_in: Path  # from where its settings' paths are meant


@dataclass(frozen=True)
class RunStatus:
    """A run, as its folder shows it."""

    folder: Path
    config: ResolvedConfig

    @classmethod
    def of(cls, folder: Path, in_brief: bool = False) -> "RunStatus":
        """Read a run's settings, or `in_brief` only its data and its length, which is ten times as quick."""
        written = run_folder.written_config(folder)
        if not written:
            raise UserError(f"{folder} is not the folder of a run: it has no config.yaml that `train` wrote.")
        read = _read_in_brief if in_brief else _read_config
        return cls(folder, read(written, written.stat().st_mtime_ns))

    @functools.cached_property
    def rows(self) -> list[Row]:
        """Its metrics so far."""
        return read_rows(self.folder / run_folder.METRICS)

    @functools.cached_property
    def is_running(self) -> bool:
        """Whether a command is training it now."""
        return run_folder.is_claimed(self.folder)

    @functools.cached_property
    def step(self) -> int:
        """The steps that it has taken, or if it is not running, has saved."""
        if self.is_running and self.rows:
            return int(self.rows[-1]["iteration"]) + 1
        return max(map(checkpoints.step_of, checkpoints.saved_folders(self.folder / run_folder.CHECKPOINTS)), default=0)

    @property
    def name(self) -> str:
        """What to call it."""
        return name_of(self.folder)

    @property
    def is_complete(self) -> bool:
        """Whether it has no step left."""
        return self.step >= self.config.total_steps

    def located(self, text: str) -> str:
        """Return the paths in one of its settings as they were meant where it was started, if that is known."""
        start = next((run.started_in for run in known_runs().values() if run.folder == self.folder), Path.cwd())
        lines = text.split("\n")
        return "\n".join(files.plain(start / line) if line and os.path.exists(start / line) else line for line in lines)


def name_of(folder: Path) -> str:
    """Return what to call the run in a folder. The seeds of different recipes have folders of the same name."""
    return f"{folder.parent.name}/{folder.name}" if re.fullmatch(r"seed\d+", folder.name) else folder.name


def note_run(folder: Path) -> None:
    """Remember a run's place, so that the page finds it."""
    name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
    with contextlib.suppress(OSError, UserError):
        _notes_folder().mkdir(parents=True, exist_ok=True)
        files.write_atomically(_notes_folder() / f"{name}.json", json.dumps([str(folder), os.getcwd()]), files.BRIEFLY)


def known_runs() -> dict[str, KnownRun]:
    """Return the runs that are still there, the latest first, by names that are safe in a URL."""
    runs = {}
    for note in sorted(_notes_folder().glob("*.json"), key=os.path.getmtime, reverse=True):
        with contextlib.suppress(OSError, ValueError, TypeError):
            run = KnownRun(*map(Path, json.loads(note.read_bytes())))
            if run_folder.written_config(run.folder):
                runs[note.stem] = run
    return runs


def read_rows(path: Path) -> list[Row]:
    """Return the rows of a run's metrics, without the values that were not finite."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [row for row in map(parse_row, lines) if row]


def parse_row(line: bytes) -> Row | None:
    """Return None for a line that is not one of ours."""
    try:
        row = json.loads(line)
    except ValueError:
        return None
    if not isinstance(row, dict):
        return None
    numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
    is_ours = "iteration" in numbers and numbers.get("iter_time", 0) > 0
    return upgrade_metrics_row(numbers) if is_ours else None


@functools.lru_cache(maxsize=256)
def _read_config(path: Path, _time_of_change: int) -> ResolvedConfig:
    return resolve(build_config(read_settings(path)))


@functools.lru_cache(maxsize=256)
def _read_in_brief(path: Path, _time_of_change: int) -> ResolvedConfig:
    try:
        sections = yaml.load(path.read_bytes(), yaml.CSafeLoader)
        values = {f"{section}.{name}": sections[section][name] for section, name in _IN_BRIEF}
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(f"{path} is no longer as `train` wrote it.") from error
    return resolve(with_values(Config(), values))


def _notes_folder() -> Path:
    return files.cache_folder() / "runs"
