"""A run's numbers, as JSON lines and TensorBoard events. A failed write does not stop a run."""

import contextlib
import io
import json
import logging
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from dinov2_win.config import Config
from dinov2_win.storage.run_folder import METRICS, TENSORBOARD
from dinov2_win.storage.run_status import parse_row
from dinov2_win.system import drives, events, files
from dinov2_win.training.trackers import MlflowSink, WandbSink

log = logging.getLogger(__name__)


class MetricsSink(Protocol):
    """A destination for a run's numbers."""

    def log(self, iteration: int, values: dict[str, float]) -> None:
        """Record the values of one step. `iteration` counts from 0."""

    def close(self, has_failed: bool) -> None:
        """Finish, at the end of a run."""


def build_sinks(config: Config, folder: Path, run_id: str, steps_done: int) -> list[MetricsSink]:
    """Return the sinks of a run that starts after `steps_done` steps. Only the main rank calls this."""
    sinks: list[MetricsSink] = [
        JsonLinesSink(folder / METRICS, steps_done),
        TensorBoardSink(folder / TENSORBOARD, steps_done),
    ]
    trackers: dict[str, Callable[[Config, Path, str], MetricsSink]] = {
        "wandb_project": WandbSink,
        "mlflow_experiment": MlflowSink,
    }
    for setting, tracker in trackers.items():
        if getattr(config.train, setting):
            try:
                sinks.append(tracker(config, folder, run_id))
            except Exception as error:  # Each library has errors of its own.
                log.warning("Could not start logging to train.%s, carrying on: %s", setting, error)
    return sinks


class MetricsLogger(contextlib.AbstractContextManager["MetricsLogger"]):
    """Hands each step's numbers to every sink. One that fails is reported once, and tried again at the next step."""

    def __init__(self, sinks: list[MetricsSink]) -> None:
        self._sinks = sinks
        self._failing: set[int] = set()  # by position, since a sink need not be hashable

    def log(self, iteration: int, values: dict[str, float]) -> None:
        """Record the values of one step."""
        events.emit(events.Metrics(iteration, values))
        for position, sink in enumerate(self._sinks):
            try:
                sink.log(iteration, values)
            except drives.OutputUnreachable:
                raise
            except Exception as error:
                if position not in self._failing:
                    reason = files.describe(error) if isinstance(error, OSError) else error
                    log.warning("Could not log to %s, carrying on: %s", sink, reason)
                self._failing.add(position)
            else:
                self._failing.discard(position)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        for sink in self._sinks:
            try:
                sink.close(has_failed=error_type is not None)
            except Exception as error:
                log.warning("Could not close %s, carrying on: %s", sink, error)


class JsonLinesSink:
    """Writes one JSON object on each line. Lines that somebody else has put in the file are left alone."""

    def __init__(self, path: Path, steps_done: int) -> None:
        self._path = path
        with files.best_effort(f"tidy {path}"):
            drives.patiently(path, lambda: self._drop_steps_from(steps_done))

    def __str__(self) -> str:
        return str(self._path)

    def log(self, iteration: int, values: dict[str, float]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in values.items()}  # JSON has no NaN
        row = {"iteration": iteration} | finite
        files.append_whole(self._path, json.dumps(row).encode() + b"\n")

    def close(self, has_failed: bool) -> None:
        """Do nothing, since the file is open only while a line is added."""

    def _drop_steps_from(self, first: int) -> None:
        """Drop the steps that will be taken again, and a last line that a crash has cut short."""
        content = self._path.read_bytes() if self._path.exists() else b""
        kept = bytearray()
        for line in content.splitlines(keepends=True):
            row = parse_row(line)
            is_torn = row is None and line.startswith(b'{"i') and not line.endswith(b"\n")
            if not is_torn and (row is None or row["iteration"] < first):
                kept += line.rstrip(b"\r\n") + b"\n"
        if kept != content or not self._path.exists():
            files.write_atomically(self._path, bytes(kept))


class TensorBoardSink:
    """Appends events itself. `SummaryWriter` does that on a thread, which one full disk ends for good."""

    def __init__(self, folder: Path, steps_done: int) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}.{steps_done}"
        # The second event tells TensorBoard to forget the steps that will be taken again.
        self._header = [
            Event(wall_time=time.time(), file_version="brain.Event:2"),
            Event(wall_time=time.time(), step=steps_done, session_log=SessionLog(status=SessionLog.START)),
        ]

    def __str__(self) -> str:
        return str(self._path.parent)

    def log(self, iteration: int, values: dict[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in values.items()])
        records = io.BytesIO()
        for event in (*self._header, Event(wall_time=time.time(), step=iteration, summary=summary)):
            RecordWriter(records).write(event.SerializeToString())
        files.make_folder(self._path.parent)
        files.append_whole(self._path, records.getvalue())
        self._header = []

    def close(self, has_failed: bool) -> None:
        """Do nothing, since the file is open only while an event is added."""
