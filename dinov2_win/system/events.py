"""What a job tells its clients, as lines of JSON in a file that any later process can follow."""

import contextlib
import dataclasses
import json
import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from dinov2_win.system import files

FOLDER_VARIABLE = "DINOV2_WIN_JOB"  # in the job's process and in its ranks
FILE = "events.jsonl"


@dataclass(frozen=True)
class Message:
    """A line that the command would print."""

    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Progress:
    """How far an activity has got."""

    activity: str
    done: int
    total: int | None


@dataclass(frozen=True)
class Metrics:
    """A run's losses and scores, as in its metrics file."""

    iteration: int
    values: dict[str, float]


@dataclass(frozen=True)
class Finished:
    """The last event of a job that has not failed."""

    output: str | None = None  # the file or folder that it has written
    exit_code: int = 0
    is_paused: bool = False  # whether the same request would go on with a run
    facts: dict[str, Any] = field(default_factory=dict)  # whatever else a client may want to know


@dataclass(frozen=True)
class Failed:
    """The last event of one that has."""

    message: str
    exit_code: int


Event = Message | Progress | Metrics | Finished | Failed

is_speaker = True  # Of a machine's ranks, only the first is.
_latest_time = 0.0


def in_a_job() -> bool:
    """Return whether this process belongs to a job."""
    return FOLDER_VARIABLE in os.environ


def emit(event: Event, at_most_every: float = 0) -> None:
    """Add an event to the job's file, if there is a job, and if the last of the frequent ones is old enough."""
    global _latest_time
    if not (is_speaker and in_a_job()) or time.monotonic() - _latest_time < at_most_every:
        return
    if at_most_every:
        _latest_time = time.monotonic()
    path = Path(os.environ[FOLDER_VARIABLE], FILE)
    line = json.dumps({"kind": type(event).__name__} | dataclasses.asdict(event))
    with contextlib.suppress(OSError), FileLock(path.with_suffix(".lock")):  # A full disk must not end the work.
        files.append_whole(path, f"{line}\n".encode())


def parse(line: bytes) -> Event:
    """Undo `emit`."""
    fields = json.loads(line)
    kinds = {kind.__name__: kind for kind in Event.__args__}
    return kinds[fields.pop("kind")](**fields)
