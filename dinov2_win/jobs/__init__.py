"""Running a request in a process of its own. Its folder has all that a client needs, so any process can be one.

The two talk through files. On Windows, a thread that waits on a pipe can block the loading of libraries, and cannot be
interrupted.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from dinov2_win.commands import request_class
from dinov2_win.commands.base import Request
from dinov2_win.errors import RunError, UserError
from dinov2_win.system import events, files
from dinov2_win.system.events import Event, Failed, Finished

REQUEST_FILE = "request.json"
POLL_SECONDS = 0.1
WAITING = events.Progress("Waiting for its turn", 0, None)

PROCESS_FILE = "process.json"
_OUTPUT_FILE = "output.txt"
_LATEST_BYTES = 1 << 18


class Job:
    """The job in `folder`, whoever has started it: follow its events, stop it, and take its result."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._bytes_read = 0
        self._end: Finished | Failed | None = None

    @property
    def is_running(self) -> bool:
        """Whether its process is still there."""
        pid, created = json.loads((self.folder / PROCESS_FILE).read_bytes())
        try:
            process = psutil.Process(pid)  # The number may have been given to another since.
            return abs(process.create_time() - created) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    @property
    def request(self) -> Request:
        """What it was asked to do."""
        content = json.loads((self.folder / REQUEST_FILE).read_bytes())
        return request_class(content["command"]).of(content["values"])

    @property
    def working_folder(self) -> Path:
        """The folder from which its request's paths are meant."""
        return Path(json.loads((self.folder / REQUEST_FILE).read_bytes())["folder"])

    @property
    def stops(self) -> int:
        """How often it has been told to stop."""
        return len(list(self.folder.glob(stop_file("*"))))

    @property
    def stray_output(self) -> str:
        """Whatever libraries and crashes have printed, besides the events."""
        return (self.folder / _OUTPUT_FILE).read_text("utf-8", errors="replace")

    def events(self) -> Iterator[Event]:
        """Yield the events that this object has not yet yielded, until the job's process has ended."""
        is_running = True
        while is_running:
            is_running = self.is_running
            with (self.folder / events.FILE).open("rb") as file:
                file.seek(self._bytes_read)
                lines = file.read().split(b"\n")[:-1]  # The last may be unfinished.
            for line in lines:
                self._bytes_read += len(line) + 1
                event = events.parse(line)
                if isinstance(event, Finished | Failed):
                    self._end = event
                yield event
            time.sleep(POLL_SECONDS if is_running else 0)

    def latest_events(self) -> list[Event]:
        """Return the most recent events without waiting, in a time that does not grow with the job's length."""
        with (self.folder / events.FILE).open("rb") as file:
            start = file.seek(max(file.seek(0, os.SEEK_END) - _LATEST_BYTES, 0))
            lines = file.read().split(b"\n")[bool(start) : -1]  # The first and the last may be cut.
        return list(map(events.parse, lines))

    def stop(self) -> None:
        """Do what Ctrl+C would: a run saves and ends, and at a second call ends at once."""
        (self.folder / stop_file(self.stops + 1)).touch()

    def result(self) -> Finished:
        """Wait for the end. Raise the job's error, if it has one."""
        for _ in self.events():
            pass
        end = self._end or Failed(f"The job ended without a result. {self.stray_output}".strip(), RunError.exit_code)
        if isinstance(end, Failed):
            raise UserError(end.message) if end.exit_code == UserError.exit_code else RunError(end.message)
        return end


def start(
    request: Request,
    folder: Path,
    ends_with_caller: bool = False,
    after: Sequence[Job] = (),
    working_folder: Path | None = None,
) -> Job:
    """Start a job in an empty `folder`. It outlives this process, or else is stopped when that ends.

    It waits until the jobs that it comes `after` have ended, so a queue needs no process to look after it.
    """
    content = {
        "command": request.name,
        "values": request.values(),
        "caller": os.getpid() if ends_with_caller else None,
        "after": [str(job.folder) for job in after],
        "folder": files.plain(working_folder or Path.cwd()),
    }
    files.write_atomically(folder / REQUEST_FILE, json.dumps(content))
    (folder / events.FILE).touch()

    search_path = os.pathsep.join([str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {"PYTHONPATH": search_path, "PYTHONIOENCODING": "utf-8", events.FOLDER_VARIABLE: str(folder)}
    # It gets a process group of its own, so that each interrupt reaches it once, through `stop`.
    group: dict[str, Any] = {"start_new_session": True}
    if sys.platform == "win32":
        group = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW}
    words = [sys.executable, "-P", "-m", "dinov2_win.jobs.worker"]  # -P keeps the caller's folder from hiding a module.
    with (folder / _OUTPUT_FILE).open("wb") as output:
        process = psutil.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=os.environ | variables,
            cwd=working_folder,
            **group,
        )
    files.write_atomically(folder / PROCESS_FILE, json.dumps([process.pid, process.create_time()]))
    return Job(folder)


def stop_file(number: object) -> str:
    """Return the name of the file that stands for one call of `stop`."""
    return f"stop {number}"
