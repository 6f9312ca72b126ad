"""Messages go to the console and, once there is an output folder, to one file for each rank."""

import collections
import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from dinov2_win.system import console, drives, events, files

_MOST_KEPT = 200  # warnings, of which each damaged image has its own

_logger = logging.getLogger("dinov2_win")


class _Console(logging.Handler):
    """Tells the user, with plain paths, and gives no warning twice."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = events.Message(files.plain(record.getMessage()), is_warning=record.levelno >= logging.WARNING)
        if message.is_warning:
            if message.text in self._warned:
                return
            self._warned.add(message.text)
        if events.in_a_job():
            events.emit(message)
            return
        try:
            # Looked up each time: a progress bar replaces sys.stdout, to keep itself below the messages.
            print(as_line(message), file=sys.stdout, flush=True)
        except OSError:
            self.handleError(record)


class _LogFile(logging.Handler):
    """Opens its file for each message, since one that stays open is dead once its drive has been away."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._path = path
        self._unwritten: collections.deque[bytes] = collections.deque(maxlen=1000)
        files.append_whole(path, b"")  # so that a file which cannot be written is reported

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{self.format(record)}\n".replace("\n", os.linesep)
        self._unwritten.append(line.encode(errors="backslashreplace"))
        if drives.is_away(self._path):
            return
        with contextlib.suppress(OSError, drives.OutputUnreachable):  # The next message tries again.
            files.append_whole(self._path, b"".join(self._unwritten))
            self._unwritten.clear()


class _Collector(logging.Handler):
    def __init__(self, prefixes: tuple[str, ...]) -> None:
        super().__init__(logging.WARNING)
        self.warnings: list[str] = []
        self._prefixes = prefixes

    def emit(self, record: logging.LogRecord) -> None:
        text = files.plain(record.getMessage())
        if record.name.startswith(self._prefixes) and text not in self.warnings and len(self.warnings) < _MOST_KEPT:
            self.warnings.append(text)


def start_logging(to_console: bool = True) -> None:
    """Close any log files, and send messages to the console, or nowhere if `to_console` is false."""
    console.tolerate_any_text()
    console.tolerate_lost_output()
    logging.raiseExceptions = False  # a full disk or a closed pipe must not fill the screen with tracebacks
    for handler in _logger.handlers:
        handler.close()
    _logger.handlers = [_Console(logging.INFO) if to_console else logging.NullHandler()]
    events.is_speaker = to_console
    _logger.setLevel(logging.DEBUG)  # for the files
    _logger.propagate = False


def log_to_folder(folder: Path, rank: int) -> None:
    """Also write every message, debug messages included, to this rank's file in `folder`/logs."""
    files.make_folder(folder / "logs")
    name = f"log.txt.rank{rank}" if rank else "log.txt"
    _logger.addHandler(_LogFile(folder / "logs" / name))


def as_line(message: events.Message) -> str:
    """Return a message as a console shows it."""
    return f"Warning: {message.text}" if message.is_warning else message.text


def duration(seconds: float) -> str:
    """Return a length of time in the largest unit of which it has at least two."""
    for unit, length in (("days", 86400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


@contextlib.contextmanager
def collecting_warnings(*packages: str) -> Iterator[list[str]]:
    """Yield a list that gets each warning of the block once, from the modules in these `packages` of ours."""
    handler = _Collector(tuple(f"{_logger.name}.{package}" for package in packages))
    _logger.addHandler(handler)
    try:
        yield handler.warnings
    finally:
        _logger.removeHandler(handler)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop the messages of a block, whose subject the user has not asked about."""
    level = _logger.level
    _logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        _logger.setLevel(level)
