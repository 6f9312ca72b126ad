"""A job's own process: run the request, and end with an event that says how that went."""

import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil

from dinov2_win.commands import request_class
from dinov2_win.commands.base import run_guarded
from dinov2_win.errors import RunError
from dinov2_win.jobs import POLL_SECONDS, REQUEST_FILE, stop_file
from dinov2_win.system import events


def main() -> int:
    """Run the job that the environment names."""
    folder = Path(os.environ[events.FOLDER_VARIABLE])
    job = json.loads((folder / REQUEST_FILE).read_bytes())
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A caller in the background passes on that it ignores it.
    caller = psutil.Process(job["caller"]) if job["caller"] else None
    threading.Thread(target=_relay_stops, args=(folder, caller), daemon=True).start()
    try:
        end = run_guarded(lambda: request_class(job["command"]).of(job["values"]).start())
    except Exception:
        end = events.Failed(traceback.format_exc().strip(), RunError.exit_code)
    events.emit(end)
    return end.exit_code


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
