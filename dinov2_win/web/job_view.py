"""What the page shows of a job."""

import functools
from pathlib import Path
from typing import NamedTuple

from dinov2_win import jobs
from dinov2_win.commands.base import Request
from dinov2_win.commands.spelling import as_typed
from dinov2_win.commands.startup import INTERRUPTED
from dinov2_win.system import files
from dinov2_win.system.events import Failed, Finished, Message, Progress

_TITLES = {
    "describe": "Reading the data",
    "audit": "Audit",
    "search": "Search",
    "train": "Training",
    "compare": "Comparison",
    "fit": "Model",
    "predict": "Predictions",
    "export": "Export",
}


class State(NamedTuple):
    """How a job stands."""

    word: str  # "waiting", "running", "done", "stopped" or "failed"
    messages: list[Message]
    progress: Progress | None = None
    end: Finished | None = None  # if it is done
    error: str = ""

    @property
    def is_busy(self) -> bool:
        """Whether it has yet to end."""
        return self.word in ("waiting", "running")


class JobView:
    """A job in a folder that has its `folder_name`."""

    def __init__(self, folder: Path) -> None:
        number, self.command, *project = folder.name.split(" ")
        self.number = int(number)
        self.project = "".join(project)  # its name, if the job has one
        self.job = jobs.Job(folder)
        self._final_state: State | None = None

    @staticmethod
    def folder_name(number: int, request: Request, project_name: str) -> str:
        """Return a name that tells enough to list jobs without opening them."""
        return f"{number} {request.name} {project_name}".strip()

    @functools.cached_property
    def request(self) -> Request:
        """What it was asked to do."""
        return self.job.request

    @functools.cached_property
    def output(self) -> Path | None:
        """The folder or the file that it writes."""
        values = self.request.values()
        path = values.get("output_dir") or values.get("output")
        return files.full_path(path) if path else None

    @property
    def title(self) -> str:
        """What to call it."""
        has_own_name = self.output and self.command in ("train", "fit", "export")
        return f"{_TITLES[self.command]}: {self.output.name}" if has_own_name and self.output else _TITLES[self.command]

    @property
    def command_line(self) -> str:
        """What would do the same in a terminal."""
        return as_typed(self.request)

    @property
    def state(self) -> State:
        """How it stands now."""
        state = self._final_state or self._read_state()
        self._final_state = None if state.is_busy else state
        return state

    def _read_state(self) -> State:
        is_running = self.job.is_running  # This comes first, or a job that ends now would seem to have been lost.
        events = self.job.latest_events()
        messages = [event for event in events if isinstance(event, Message)]
        end = next((event for event in events if isinstance(event, Finished | Failed)), None)
        if end and end.exit_code == INTERRUPTED:
            return State("stopped", messages)
        if isinstance(end, Finished):
            return State("done", messages, end=end)
        if end:
            return State("failed", messages, error=end.message)
        if not is_running:
            cause = "It ended without a result. The computer may have been switched off, or have run out of memory."
            return State("failed", messages, error=f"{cause}\n{self.job.stray_output[-2000:]}".strip())
        progress = next((event for event in reversed(events) if isinstance(event, Progress)), None)
        return State("waiting" if progress == jobs.WAITING else "running", messages, progress)
