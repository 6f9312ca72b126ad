"""A job's own process: run the request, and end with an event that says how that went."""

import contextlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

from dinov2_win.commands.base import run_guarded
from dinov2_win.errors import RunError
from dinov2_win.jobs import POLL_SECONDS, REQUEST_FILE, WAITING, Job, stop_file
from dinov2_win.system import events

_TURN_SECONDS = 0.5


def main() -> int:
    """Run the job that the environment names."""
    folder = Path(os.environ[events.FOLDER_VARIABLE])
    job = json.loads((folder / REQUEST_FILE).read_bytes())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A caller in the background passes on that it ignores it.
    caller = psutil.Process(job["caller"]) if job["caller"] else None
    threading.Thread(target=_relay_stops, args=(folder, caller), daemon=True).start()

    def work() -> events.Finished:
        _wait_for([Job(Path(own)) for own in job["after"]])
        return Job(folder).request.start()

    try:
        end = run_guarded(work)
    except Exception:
        end = events.Failed(traceback.format_exc().strip(), RunError.exit_code)
    events.emit(end)
    return end.exit_code


def _wait_for(earlier: list[Job]) -> None:
    if not earlier:
        return
    events.emit(WAITING)
    for job in earlier:
        with contextlib.suppress(OSError):  # Its folder has been deleted.
            while job.is_running:
                time.sleep(_TURN_SECONDS)
    events.emit(events.Progress("Starting", 0, None))


def _relay_stops(folder: Path, caller: psutil.Process | None) -> None:
    """Raise an interrupt for each request to stop. If the caller ends, that counts as one, so that a run saves."""
    relayed = 0
    while caller is None or caller.is_running():
        time.sleep(POLL_SECONDS)
        if (folder / stop_file(relayed + 1)).exists():
            relayed += 1
            signal.raise_signal(signal.SIGINT)
    if not relayed:
        signal.raise_signal(signal.SIGINT)


if __name__ == "__main__":
    sys.exit(main())
