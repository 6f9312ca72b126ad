"""Messages go to the console and, once there is an output folder, to one file for each rank."""

import logging
import sys
from pathlib import Path

from dinov2_win.system import console
from dinov2_win.system.files import plain

_logger = logging.getLogger("dinov2_win")


class _Console(logging.Handler):
    """Prints messages for the user, with plain paths."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        try:
            # Looked up each time: a progress bar replaces sys.stdout, to keep itself below the messages.
            print(prefix + plain(record.getMessage()), file=sys.stdout, flush=True)
        except OSError:
            self.handleError(record)


def start_logging(to_console: bool = True) -> None:
    """Close any log files, and send messages to the console, or nowhere if `to_console` is false."""
    console.tolerate_any_text()
    console.tolerate_lost_output()
    logging.raiseExceptions = False  # a full disk or a closed pipe must not fill the screen with tracebacks
    for handler in _logger.handlers:
        handler.close()
    _logger.handlers = [_Console(logging.INFO) if to_console else logging.NullHandler()]
    _logger.setLevel(logging.DEBUG)  # for the files
    _logger.propagate = False


def log_to_folder(folder: Path, rank: int) -> None:
    """Also write every message, debug messages included, to this rank's file in `folder`/logs."""
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    name = f"log.txt.rank{rank}" if rank else "log.txt"
    handler = logging.FileHandler(folder / "logs" / name, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    _logger.addHandler(handler)


def duration(seconds: float) -> str:
    """Return a length of time in the largest unit of which it has at least two."""
    for unit, length in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"
